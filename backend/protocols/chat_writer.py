"""Write replies to /v1/chat/completions, and what those to /v1/completions have in common with them."""

import time
import uuid
from dataclasses import dataclass
from typing import ClassVar

from ..conversation import chat_form
from ..conversation.reply import ANSWER, REASONING, CallPiece, Event, Logprobs, Reply, Said
from ..conversation.turns import Json
from .base import Call, Writer


@dataclass
class Usage:
    """Of all of a request's choices. A prompt counts once, however many it has."""

    prompt: int = 0
    cached: int | None = None
    completion: int = 0
    reasoning: int = 0
    # Some servers give no counts.
    is_known: bool = True

    def add(self, writer: Writer) -> None:
        reply, choice = writer.reply, writer.call.choice
        if reply.prompt_tokens is None or reply.completion_tokens is None:
            self.is_known = False
            return
        self.completion += reply.completion_tokens
        self.reasoning += min(reply.reasoning_tokens, reply.completion_tokens)
        if not (choice and choice.repeats_prompt):
            self.prompt += reply.prompt_tokens
            if reply.cached_tokens is not None:
                self.cached = (self.cached or 0) + reply.cached_tokens

    def as_json(self) -> Json | None:
        if not self.is_known:
            return None
        return {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.prompt + self.completion,
            "prompt_tokens_details": {"cached_tokens": self.cached},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning},
        }


class ChoiceWriter(Writer):
    """Writes one choice. If the request has others, the usage of all is left to the caller."""

    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    whole_object: ClassVar[str]

    def __init__(self, call: Call, reply: Reply) -> None:
        super().__init__(call, reply)
        choice = call.choice
        self.index = choice.index if choice else 0
        self.head = {
            "id": f"{self.id_prefix}-{choice.reply_id if choice else uuid.uuid4().hex}",
            "object": self.chunk_object,
            "created": choice.created if choice else int(time.time()),
            "model": call.model,
        }

    def finish(self) -> list[Json]:
        if self.call.choice:
            return [self._last_chunk()]
        return [self._last_chunk(), *self.usage_chunks(self._own_usage())]

    def usage_chunks(self, usage: Usage) -> list[Json]:
        if self.call.body.get("stream_options", {}).get("include_usage"):
            return [{**self.head, "choices": [], **self._figures(usage)}]
        return []

    def whole(self) -> Json:
        return self.with_choices([self.choice()], self._own_usage())

    def with_choices(self, choices: list[Json], usage: Usage) -> Json:
        figures = self._figures(usage)
        return {**self.head, "object": self.whole_object, "choices": choices, **figures}

    def choice(self) -> Json:
        finish = self.reply.finish_reason
        return {"index": self.index, "finish_reason": finish, **self._whole_choice()}

    def _own_usage(self) -> Usage:
        usage = Usage()
        usage.add(self)
        return usage

    def _figures(self, usage: Usage) -> Json:
        if usage.is_known and self.reply.timings and not self.call.choice:
            return {"usage": usage.as_json(), "timings": self.reply.timings}
        return {"usage": usage.as_json()}

    def _last_chunk(self) -> Json:
        raise NotImplementedError

    def _whole_choice(self) -> Json:
        raise NotImplementedError


class ChatWriter(ChoiceWriter):
    id_prefix = "chatcmpl"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, call: Call, reply: Reply) -> None:
        super().__init__(call, reply)
        self._role = {"role": "assistant"}
        self._calls_sent = 0
        wishes = call.body.get("reasoning")
        is_excluded = isinstance(wishes, dict) and wishes.get("exclude")
        self._shows_reasoning = call.body.get("include_reasoning", True) and not is_excluded

    def write(self, event: Event) -> list[Json]:
        if isinstance(event, Said):
            if event.channel == ANSWER:
                return [self._chunk({"content": event.text})]
            return [self._chunk(_reasoning(event.text))] if self._shows_reasoning else []
        if isinstance(event, CallPiece):
            return [self._chunk({"tool_calls": [self._call_delta(event)]})]
        if isinstance(event, Logprobs):
            return [self._chunk({}, {"content": event.tokens})]
        return []

    def _call_delta(self, piece: CallPiece) -> Json:
        delta = chat_form.tool_call(piece.call) if piece.is_first else {"function": {}}
        delta["function"]["arguments"] = piece.text
        delta["index"] = self._calls_sent
        self._calls_sent += piece.is_last
        return delta

    def keep_alive(self) -> list[Json]:
        return [self._chunk({})]

    def _chunk(self, delta: Json, logprobs: Json | None = None, finish: str | None = None) -> Json:
        delta, self._role = self._role | delta, {}
        choice = {
            "index": self.index,
            "delta": delta,
            "logprobs": logprobs,
            "finish_reason": finish,
        }
        return {**self.head, "choices": [choice]}

    def _last_chunk(self) -> Json:
        return self._chunk({}, finish=self.reply.finish_reason)

    def _whole_choice(self) -> Json:
        reply = self.reply
        message: Json = {"role": "assistant", "content": reply.text()}
        reasoning = reply.text(REASONING)
        if reasoning and self._shows_reasoning:
            message |= _reasoning(reasoning)
        if reply.calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [chat_form.tool_call(call) for call in reply.calls]
        logprobs = {"content": reply.logprobs} if self.call.body.get("logprobs") else None
        return {"message": message, "logprobs": logprobs}


def _reasoning(text: str) -> Json:
    """Clients know one name or the other."""
    return {"reasoning_content": text, "reasoning": text}
