"""A reply as it grows, in the model's order, whatever the protocol and the engine."""

import uuid
from dataclasses import dataclass, field
from typing import Protocol

from ..wire.messages import Message
from ..wire.requests import Tokenized
from .logprobs import ScoredToken
from .stops import Stops
from .turns import Conversation, Json, ToolCall

ANSWER = "answer"
REASONING = "reasoning"
# The finish reasons of a reply that the model did not end by itself.
AT_LIMIT = "length"
LOOP_STOPPED = "repetition"


@dataclass(slots=True)
class Said:
    """The next piece of the answer or of the reasoning."""

    channel: str
    text: str


@dataclass(slots=True)
class CallPiece:
    """The next piece of a call's arguments. The call is filled in with its last piece."""

    call: ToolCall
    text: str
    is_first: bool
    is_last: bool


@dataclass(slots=True)
class Logprobs:
    tokens: list[Json]


@dataclass(slots=True)
class PromptLogprobs:
    tokens: list[ScoredToken]


Event = Said | CallPiece | Logprobs | PromptLogprobs


@dataclass(slots=True)
class Passage:
    """All that was said in one channel before something else came."""

    channel: str
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Listener(Protocol):
    def feed(self, channel: str, text: str) -> None:
        """The channel is the answer, the reasoning, or `tool N`."""

    def feed_raw(self, text: str) -> None:
        """The text outside calls as the model wrote it, with its reasoning markers."""

    def feed_unread_call(self, text: str) -> None:
        """The text of a call that is still being written."""

    def bad_call(self, detail: Message, sample: str) -> None:
        """A call had to be repaired, or could not be read."""


class Reply:
    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.parts: list[Passage | ToolCall] = []
        # `stop`, `tool_calls`, `AT_LIMIT` or `LOOP_STOPPED`, or another engine's own word.
        self.finish_reason: str | None = None
        # It has all that it will get, even if the model would go on.
        self.complete = False
        self.notes: list[Message] = []
        self.logprobs: list[Json] = []
        # What the worker has told of the prompt: the text of its token ids, its tokens, their logprobs.
        self.prompt_text = ""
        self.tokenized: Tokenized | None = None
        self.prompt_logprobs: list[ScoredToken] = []
        self.prompt_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.completion_tokens: int | None = None
        self.reasoning_tokens = 0
        self.timings: Json | None = None
        self.first_output_at: float | None = None
        # The text of a call that is still being written, which only the request's page shows.
        self.unread_call: list[str] = []
        # The call that is being streamed. It joins the parts when it ends.
        self.open_call: ToolCall | None = None
        self._arguments: list[str] = []
        self._events: list[Event] = []
        self._stops = Stops([])
        self._one_call_only = False

    def limit_as(self, conversation: Conversation) -> None:
        self._stops = Stops(conversation.options.stop)
        self._one_call_only = not conversation.parallel_calls

    def forget_text(self) -> None:
        """None of it has been sent. Its figures stay, and `limit_as` must be called again."""
        self.parts = []
        self.logprobs = []
        self.unread_call = []
        self._events = []

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def stop_sequence(self) -> str | None:
        return self._stops.matched

    @property
    def withheld(self) -> int:
        """How many of the last characters that were said are held back, or were cut off."""
        return self._stops.withheld

    @property
    def ended_by_model(self) -> bool:
        return self.finish_reason in ("stop", "tool_calls") and not self.complete

    def text(self, channel: str = ANSWER) -> str:
        passages = [part for part in self.parts if isinstance(part, Passage)]
        return "".join(passage.text for passage in passages if passage.channel == channel)

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def say(self, channel: str, text: str) -> None:
        if self.complete or not text:
            return
        if channel == ANSWER:
            text = self._stops.feed(text)
        else:
            self._release_answer()
        self._append(channel, text)
        self.listener.feed(channel, text)
        if self._stops.matched is not None:
            self.complete, self.finish_reason = True, "stop"

    def say_unread_call(self, text: str) -> None:
        """As part of the answer. The listener has heard it already, and no stop sequence cuts it."""
        if not self.complete:
            self._release_answer()
            self._append(ANSWER, text)

    def add_call(self, name: str, arguments: str, whole: bool = True, call_id: str = "") -> None:
        if self.admits_call():
            self.begin_call(name, call_id)
            self.end_call(arguments, whole)

    def begin_call(self, name: str, call_id: str = "") -> None:
        self._release_answer()
        self.open_call = ToolCall(call_id or f"call_{uuid.uuid4().hex[:24]}", name, "", whole=False)
        self._arguments = []

    def add_arguments(self, text: str, is_last: bool = False) -> None:
        assert self.open_call
        if not (text or is_last):
            return
        latest = self._events[-1] if self._events else None
        if isinstance(latest, CallPiece) and latest.call is self.open_call and not is_last:
            latest.text += text
        else:
            self._events.append(CallPiece(self.open_call, text, not self._arguments, is_last))
        self._arguments.append(text)

    def arguments_so_far(self) -> str:
        return "".join(self._arguments)

    def end_call(self, last_piece: str, whole: bool) -> None:
        assert self.open_call
        self.add_arguments(last_piece, is_last=True)
        call = self.open_call
        self.open_call = None
        call.arguments = self.arguments_so_far()
        call.whole = whole
        self.parts.append(call)
        self.listener.feed(f"tool {len(self.calls)}", call.arguments)

    def admits_call(self) -> bool:
        """A second call ends a reply that may have only one."""
        if self._one_call_only and self.calls and not self.complete:
            self.complete, self.finish_reason = True, "stop"
            self.notes.append(
                Message("The model began a second call, and the request allows only one.")
            )
        return not self.complete

    def add_logprobs(self, tokens: list[Json]) -> None:
        if tokens:
            self.logprobs += tokens
            self._events.append(Logprobs(tokens))

    def add_prompt_logprobs(self, start: int, tokens: list[ScoredToken]) -> None:
        """A request that is sent to another worker has its prompt scored again from the beginning."""
        new = tokens[len(self.prompt_logprobs) - start :]
        if new:
            self.prompt_logprobs += new
            self._events.append(PromptLogprobs(new))

    def finish(self) -> None:
        self._release_answer()
        if self.finish_reason in ("stop", "tool_calls"):
            has_call = any(call.whole for call in self.calls)
            self.finish_reason = "tool_calls" if has_call else "stop"
        if not all(call.whole for call in self.calls):
            self.notes.append(Message("The reply ended in the middle of a tool call."))

    def _release_answer(self) -> None:
        """What was held back in case it began a stop sequence."""
        self._append(ANSWER, self._stops.flush())

    def _append(self, channel: str, text: str) -> None:
        if not text:
            return
        last = self.parts[-1] if self.parts else None
        if not (isinstance(last, Passage) and last.channel == channel):
            last = Passage(channel)
            self.parts.append(last)
        last.pieces.append(text)
        self._events.append(Said(channel, text))

    def as_stored(self) -> Json:
        calls = [
            {"id": call.id, "name": call.name, "arguments": call.arguments} for call in self.calls
        ]
        answer = self.text() + "".join(self.unread_call)
        return {ANSWER: answer, REASONING: self.text(REASONING), "tool_calls": calls}
