"""Read the step loop's events, or a server's chat completion chunks, into a `Reply`."""

import json
import time
from dataclasses import dataclass, field

from .. import wire
from ..conversation.dialect import Dialect
from ..conversation.logprobs import ScoredToken, WaitingLogprobs
from ..conversation.parser import ReplyParser
from ..conversation.reply import ANSWER, AT_LIMIT, LOOP_STOPPED, REASONING, Reply
from ..conversation.turns import Json
from ..errors import WorkerFailed
from ..protocols.base import Call
from ..supervisor.engine_http import error_text
from ..watch.reply_watch import ReplyWatch
from ..wire.messages import Message


@dataclass
class EngineCall:
    """A call that the engine has parsed, and may send in pieces."""

    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class ReplyReader:
    def __init__(self, call: Call, dialect: Dialect, reply: Reply, watch: ReplyWatch) -> None:
        conversation = call.conversation
        self.reply = reply
        self._call = call
        self._family = dialect.for_reply_to(conversation).family
        self._watch = watch
        self._is_plain_text = call.protocol.task == "complete"
        # A server writes a token even so.
        self._wants_nothing = call.protocol.generates and conversation.options.max_tokens == 0
        self._engine_calls: dict[int, EngineCall] = {}
        self._unread_calls: str | None = None
        self._can_be_cut = bool(conversation.options.stop) or not conversation.parallel_calls
        # The pieces of text so far. Nearly every token is one.
        self.pieces = 0
        self.is_stopped = False
        # The worker is left, and the reply will go on.
        self.is_paused = False
        self._prefill_seconds = 0.0
        self._was_reasoning = False
        self._has_reasoning_count = False
        self._begin()

    def _begin(self) -> None:
        conversation = self._call.conversation
        self._parser = ReplyParser(
            self._family,
            conversation.callable_tools,
            self.reply,
            conversation.continues,
            self._call.stream,
        )
        self._logprobs = WaitingLogprobs()
        self.reply.limit_as(conversation)
        if not self._is_plain_text:
            self._watch.expect_markers(self._family.reasoning)

    @property
    def satisfied(self) -> bool:
        """The worker may be left, even if it would go on."""
        return self.reply.complete or self.is_stopped or self.is_paused

    @property
    def in_reasoning(self) -> bool:
        return self._was_reasoning or self._parser.has_open_reasoning

    @property
    def is_empty_turn(self) -> bool:
        """The model has ended it with reasoning, and neither an answer nor a call."""
        reply = self.reply
        if not (reply.ended_by_model and reply.text(REASONING).strip()):
            return False
        has_call = reply.calls or self._engine_calls or self._unread_calls
        return not (has_call or reply.text().strip() or reply.withheld or self._parser.holds_a_call)

    def pause(self) -> None:
        self.is_paused = True

    def go_on(self) -> None:
        self.is_paused = False
        self.reply.finish_reason = None

    def read_again(self, events: list[wire.Decoded]) -> None:
        """The reply, of which nothing has been sent, becomes what these tokens say."""
        self.reply.forget_text()
        self._begin()
        self._watch.feed_unread_call("".join(event.unread_call for event in events))
        self._say(
            "".join(event.reasoning for event in events), "".join(event.text for event in events)
        )
        self._read_logprobs([_scored(event.logprobs) for event in events if event.logprobs])

    def stop(self, finish_reason: str) -> None:
        self.reply.finish_reason, self.is_stopped = finish_reason, True

    def follow(self, event: wire.RequestEvent) -> None:
        reply = self.reply
        match event:
            case wire.Accepted():
                reply.prompt_tokens = event.prompt_tokens
            case wire.Prefilled():
                reply.cached_tokens = event.cached_tokens
            case wire.Tokenized():
                reply.tokenized = event
            case wire.Detokenized():
                reply.prompt_text = event.text
            case wire.PromptScored():
                reply.add_prompt_logprobs(event.start, _of_prompt(event))
            case wire.Decoded():
                reply.completion_tokens = (reply.completion_tokens or 0) + 1
                if event.unread_call:
                    self._watch.feed_unread_call(event.unread_call)
                self._read_token(event)
                if event.logprobs:
                    self._read_logprobs([_scored(event.logprobs)])
            case wire.Ended():
                self._prefill_seconds += event.summary.stages.get("prefill", 0)
                if not (self.satisfied or event.summary.failure):
                    self._read_summary(event.summary)

    def _read_token(self, event: wire.Decoded) -> None:
        """The reasoning's tokens include its markers, and those that have only part of a character."""
        reply = self.reply
        was_reasoning = self._parser.in_reasoning
        is_first_output = not (reply.parts or reply.unread_call or reply.reasoning_tokens)
        self._read_text(event.reasoning, event.text)
        is_parsed_reasoning = event.reasoning or (self._was_reasoning and not event.unread_call)
        if was_reasoning or self._parser.in_reasoning or is_parsed_reasoning:
            # An opening marker can be several tokens, of which only the last shows what they were.
            reply.reasoning_tokens += (reply.completion_tokens or 1) if is_first_output else 1

    def _read_summary(self, summary: wire.RequestSummary) -> None:
        reply = self.reply
        reply.finish_reason = summary.finish_reason
        for index, call in enumerate(summary.calls):
            self._engine_calls[index] = EngineCall(call.id, call.name, [call.arguments])
        self._unread_calls = summary.unread_calls
        if summary.finish_reason:
            reply.completion_tokens = reply.completion_tokens or 0
            reply.timings = _timings(reply, summary, self._prefill_seconds)

    def feed(self, chunk: Json) -> None:
        if chunk.get("error"):
            raise WorkerFailed(Message("The engine failed: {reason}", reason=error_text(chunk)))
        try:
            self._read(chunk)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise WorkerFailed(
                Message(
                    "The engine sent an event of an unknown shape: {event}", event=repr(chunk)[:200]
                )
            ) from error

    def _read(self, chunk: Json) -> None:
        reply = self.reply
        if chunk.get("usage"):
            read_usage(reply, chunk["usage"])
            reply.timings = chunk.get("timings")
            details = chunk["usage"].get("completion_tokens_details") or {}
            if count := _count(details.get("reasoning_tokens")):
                reply.reasoning_tokens = count
                self._has_reasoning_count = True
        timings = chunk.get("timings")
        if reply.cached_tokens is None and isinstance(timings, dict):
            reply.cached_tokens = _count(timings.get("cache_n"))  # as older llama-servers tell it
        if self._wants_nothing:
            reply.completion_tokens = reply.reasoning_tokens = 0
            if any(choice.get("finish_reason") for choice in chunk.get("choices") or []):
                reply.finish_reason = AT_LIMIT
            return
        if not chunk.get("choices"):
            return
        choice = chunk["choices"][0]
        delta = choice.get("delta") or {"content": choice.get("text")}
        calls = delta.get("tool_calls") or []
        if calls and reply.first_output_at is None:
            reply.first_output_at = time.perf_counter()
        reasoning = _text(delta.get("reasoning_content") or delta.get("reasoning"))
        content = _text(delta.get("content"))
        self._read_text(reasoning, content)
        # A server's pieces stand for its tokens, unless its usage has their count.
        if (reasoning or (content and self._parser.in_reasoning)) and not self._has_reasoning_count:
            reply.reasoning_tokens += 1
        for position, piece in enumerate(calls):
            self._read_call(piece.get("index", position), piece)
        if choice.get("logprobs"):
            self._read_logprobs(
                choice["logprobs"].get("content") or _of_columns(choice["logprobs"])
            )
        if choice.get("finish_reason") and not self.satisfied:
            reply.finish_reason = _text(choice["finish_reason"])

    def _read_text(self, reasoning: str, content: str) -> None:
        reply = self.reply
        if not (reasoning or content):
            return
        reply.first_output_at = reply.first_output_at or time.perf_counter()
        self.pieces += 1
        self._say(reasoning, content)

    def _say(self, reasoning: str, content: str) -> None:
        """Only an engine's own parser gives the reasoning apart."""
        self._was_reasoning = bool(reasoning) and not content
        self.reply.say(REASONING, reasoning)
        if self._is_plain_text:
            self.reply.say(ANSWER, content)
        elif content:
            self._parser.feed(content)

    def _read_logprobs(self, tokens: list[Json]) -> None:
        for token in tokens:
            self._logprobs.add(token)
        self.reply.add_logprobs(self._logprobs.release(self._withheld()))

    def _withheld(self) -> int:
        return self._parser.withheld + self.reply.withheld if self._can_be_cut else 0

    def _read_call(self, index: int, piece: Json) -> None:
        call = self._engine_calls.setdefault(index, EngineCall())
        function = piece.get("function") or {}
        call.id = _text(piece.get("id")) or call.id
        call.name = _text(function.get("name")) or call.name
        arguments = function.get("arguments")
        if isinstance(arguments, dict):  # as some versions of llama-server send them
            arguments = json.dumps(arguments)
        call.arguments.append(_text(arguments))
        self._watch.feed_unread_call(call.arguments[-1])

    def finish(self) -> None:
        """Also after a failure, so that the log has all that was written."""
        reply, calls = self.reply, self._parser.calls
        cut_off = reply.finish_reason in (None, AT_LIMIT, LOOP_STOPPED)
        self._parser.finish(cut_off)
        for number, call in enumerate(self._engine_calls.values(), 1):
            is_last = number == len(self._engine_calls)
            calls.deliver_parsed(call.name, "".join(call.arguments), call.id, cut_off and is_last)
        if self._unread_calls:
            if self._unread_calls.strip() not in reply.text():
                reply.say_unread_call(self._unread_calls)
            calls.complain_of_unreadable(self._unread_calls)
        reply.add_logprobs(self._logprobs.finish(self._withheld() if reply.complete else None))
        reply.finish()
        if self.is_empty_turn:
            self._watch.notice_empty_turn()


def _scored(logprobs: list[wire.Logprob]) -> Json:
    chosen, *others = map(_logprob, logprobs)
    return chosen | {"top_logprobs": others}


def _logprob(token: wire.Logprob) -> Json:
    text = bytes(token.bytes).decode(errors="replace")
    return {"token": text, "logprob": token.logprob, "bytes": token.bytes}


def _of_prompt(event: wire.PromptScored) -> list[ScoredToken]:
    tokens = [
        ScoredToken.among([(bytes(one.bytes), one.logprob) for one in scores])
        for scores in event.logprobs
    ]
    if event.start == 0:
        tokens[0] = ScoredToken(tokens[0].spelled)
    return tokens


def _of_columns(logprobs: Json) -> list[Json]:
    """A server's logprobs on /v1/completions, in the form of chat completions."""
    tokens = []
    for index, name in enumerate(logprobs.get("tokens") or []):
        likeliest = logprobs["top_logprobs"][index] if logprobs.get("top_logprobs") else None
        others = [{"token": text, "logprob": value} for text, value in (likeliest or {}).items()]
        own = {"token": name, "logprob": logprobs["token_logprobs"][index]}
        tokens.append(own | {"top_logprobs": others})
    return tokens


def _timings(reply: Reply, summary: wire.RequestSummary, prefill_seconds: float) -> Json:
    """Under llama.cpp's names, which some clients show."""
    cached = reply.cached_tokens or 0
    now = time.perf_counter()
    stages = {
        "prompt": ((reply.prompt_tokens or 0) - cached, prefill_seconds),
        "predicted": (reply.completion_tokens or 0, now - (reply.first_output_at or now)),
    }
    timings: Json = {"cache_n": cached}
    for name, (tokens, seconds) in stages.items():
        timings[f"{name}_n"] = tokens
        timings[f"{name}_ms"] = 1000 * seconds
        timings[f"{name}_per_token_ms"] = 1000 * seconds / max(1, tokens)
        timings[f"{name}_per_second"] = tokens / seconds if seconds else 0
    return timings | {"draft_n": summary.drafted, "draft_n_accepted": summary.accepted}


def read_usage(reply: Reply, usage: Json) -> None:
    """From either of OpenAI's two shapes; old engines use the second one for chat too."""
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    reply.prompt_tokens = _count(usage.get("prompt_tokens", usage.get("input_tokens")))
    reply.completion_tokens = _count(usage.get("completion_tokens", usage.get("output_tokens")))
    reply.cached_tokens = _count(details.get("cached_tokens", reply.cached_tokens))


def _text(value: object) -> str:
    if isinstance(value, str | None):
        return value or ""
    raise TypeError


def _count(value: object) -> int | None:
    if isinstance(value, int | None):
        return value
    raise TypeError
