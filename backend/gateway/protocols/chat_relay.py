"""Replies to /v1/chat/completions and /v1/completions."""

import time
import uuid

from ...errors import WorkerFailed
from ...messages import Message
from ...supervisor.worker import error_text
from ..reply import ANSWER, REASONING, Reply
from ..stops import Stops
from .base import Call, Json, Relay


class ChatRelay(Relay):
    id_prefix = "chatcmpl"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, call: Call, reply: Reply) -> None:
        super().__init__(call, reply)
        stop = call.body.get("stop", [])
        self._stops = Stops([stop] if isinstance(stop, str) else stop)
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": call.model,
        }
        self._role = {"role": "assistant"}
        self.logprobs: list[Json] = []
        self.timings: Json = {}

    def feed(self, event: Json) -> list[Json]:
        if event.get("error"):
            raise WorkerFailed(Message("The engine failed: {reason}", reason=error_text(event)))
        self.reply.take_usage(event.get("usage"))
        if event.get("usage") and event.get("timings"):
            self.timings = {"timings": event["timings"]}
        if not event.get("choices"):
            return []
        choice = event["choices"][0]
        delta = self._read(choice.get("delta") or {"content": choice.get("text")})
        if self._stops.matched:
            self.satisfied, self.reply.finish_reason = True, "stop"
        elif choice.get("finish_reason"):
            self.reply.finish_reason = choice["finish_reason"]
        if logprobs := choice.get("logprobs"):
            self.logprobs += logprobs.get("content") or []
        return [self._chunk(delta, logprobs)] if delta or logprobs else []

    def _read(self, source: Json) -> Json:
        delta: Json = {}
        if reasoning := source.get("reasoning_content") or source.get("reasoning"):
            delta["reasoning_content"] = delta["reasoning"] = (
                reasoning  # clients know one or the other
            )
            self.reply.add(REASONING, reasoning)
        if content := self._stops.feed(source.get("content") or ""):
            delta["content"] = content
            self.reply.add(ANSWER, content)
        for position, call in enumerate(source.get("tool_calls") or []):
            function = call.get("function") or {}
            index = call.setdefault("index", position)
            self.reply.add_call(
                index, call.get("id"), function.get("name"), function.get("arguments")
            )
            delta.setdefault("tool_calls", []).append(call)
        return delta

    def _chunk(self, delta: Json, logprobs: Json | None = None, finish: str | None = None) -> Json:
        delta, self._role = self._role | delta, {}
        choice = {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish}
        return {**self._head, "choices": [choice]}

    def finish(self) -> list[Json]:
        held = self._stops.flush()
        self.reply.add(ANSWER, held)
        events = [self._chunk({"content": held})] if held else []
        events.append(self._chunk({}, finish=self.reply.finish_reason))
        if self.call.body.get("stream_options", {}).get("include_usage"):
            events.append({**self._head, "choices": [], **self._usage()})
        return events

    def _usage(self) -> Json:
        reply = self.reply
        if reply.prompt_tokens is None or reply.completion_tokens is None:
            return {"usage": None}
        usage = {
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": reply.completion_tokens,
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        }
        return {"usage": usage, **self.timings}

    def whole(self) -> Json:
        logprobs = {"content": self.logprobs} if self.call.body.get("logprobs") else None
        choice = {"index": 0, "logprobs": logprobs, "finish_reason": self.reply.finish_reason}
        choices = [choice | self._whole_text()]
        return {**self._head, "object": self.whole_object, "choices": choices, **self._usage()}

    def _whole_text(self) -> Json:
        stored = self.reply.as_stored()
        message: Json = {"role": "assistant", "content": stored[ANSWER]}
        if stored[REASONING]:
            message["reasoning_content"] = message["reasoning"] = stored[REASONING]
        if stored["tool_calls"]:
            message["content"] = stored[ANSWER] or None
            message["tool_calls"] = [
                {"id": call.pop("id"), "type": "function", "function": call}
                for call in stored["tool_calls"]
            ]
        return {"message": message}


class CompletionRelay(ChatRelay):
    id_prefix = "cmpl"
    chunk_object = whole_object = "text_completion"

    def _chunk(self, delta: Json, logprobs: Json | None = None, finish: str | None = None) -> Json:
        text = delta.get("content", "")
        choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": finish}
        return {**self._head, "choices": [choice]}

    def _whole_text(self) -> Json:
        return {"text": self.reply.text()}
