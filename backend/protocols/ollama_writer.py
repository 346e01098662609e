"""Write replies in Ollama's shapes. A stream has one JSON object on each line."""

import json
import math
import time

from ..common.units import timestamp
from ..conversation.reply import ANSWER, REASONING, CallPiece, Event, Logprobs, Reply, Said
from ..conversation.turns import Json, ToolCall
from .base import Call, Writer
from .embeddings import EmbeddingWriter as OpenAiEmbeddingWriter

NANOSECONDS = 1e9


def without_reply(model: str, reason: str) -> Json:
    """For a load or an unload, with the keys that the clients of each route expect."""
    return {
        "model": model,
        "created_at": timestamp(time.time()),
        "message": {"role": "assistant", "content": ""},
        "response": "",
        "embedding": [],
        "embeddings": [],
        "done": True,
        "done_reason": reason,
    }


class LoadWriter(Writer):
    def finish(self) -> list[Json]:
        return [self.whole()]

    def whole(self) -> Json:
        return without_reply(self.call.model, "load")


class ChatWriter(Writer):
    """A call is sent whole, and one that the reply broke off is not sent."""

    def __init__(self, call: Call, reply: Reply) -> None:
        super().__init__(call, reply)
        self._began = time.perf_counter()
        self._calls_sent = 0

    def write(self, event: Event) -> list[Json]:
        if isinstance(event, Said):
            if event.channel == ANSWER:
                return [self._line(answer=event.text)]
            return [self._line(reasoning=event.text)]
        if isinstance(event, CallPiece):
            if not (event.is_last and event.call.whole):
                return []
            self._calls_sent += 1
            return [self._line(calls=[_call(event.call, self._calls_sent - 1)])]
        if isinstance(event, Logprobs):
            return [self._line() | {"logprobs": event.tokens}]
        return []

    def keep_alive(self) -> list[Json]:
        return [self._line()]

    def finish(self) -> list[Json]:
        return [self._line() | self._ending()]

    def whole(self) -> Json:
        reply = self.reply
        whole_calls = [call for call in reply.calls if call.whole]
        calls = [_call(call, index) for index, call in enumerate(whole_calls)]
        answer = self._line(reply.text(), reply.text(REASONING), calls) | self._ending()
        if reply.logprobs:
            answer["logprobs"] = reply.logprobs
        return answer

    def finish_reason(self) -> str | None:
        reason = self.reply.finish_reason
        return "stop" if reason == "tool_calls" else reason

    def _line(self, answer: str = "", reasoning: str = "", calls: list[Json] | None = None) -> Json:
        head = {"model": self.call.model, "created_at": timestamp(time.time()), "done": False}
        return head | self._said(answer, reasoning, calls or [])

    def _said(self, answer: str, reasoning: str, calls: list[Json]) -> Json:
        message: Json = {"role": "assistant", "content": answer}
        if reasoning:
            message["thinking"] = reasoning
        if calls:
            message["tool_calls"] = calls
        return {"message": message}

    def _ending(self) -> Json:
        """As in Ollama, `load_duration` is all the time before the model began on the prompt."""
        reply = self.reply
        now = time.perf_counter()
        total = now - self._began
        decode = now - (reply.first_output_at or now)
        prefill = total - decode
        if reply.timings and "prompt_ms" in reply.timings:
            prefill = min(prefill, reply.timings["prompt_ms"] / 1000)
        seconds = {
            "total_duration": total,
            "load_duration": total - decode - prefill,
            "prompt_eval_duration": prefill,
            "eval_duration": decode,
        }
        # Never 0, since clients divide by them.
        durations = {name: max(1, int(value * NANOSECONDS)) for name, value in seconds.items()}
        counts = {"prompt_eval_count": reply.prompt_tokens, "eval_count": reply.completion_tokens}
        known = {name: count for name, count in counts.items() if count is not None}
        return {"done": True, "done_reason": self.finish_reason(), **durations, **known}


def _call(call: ToolCall, index: int) -> Json:
    function = {"index": index, "name": call.name, "arguments": json.loads(call.arguments)}
    return {"id": call.id, "function": function}


class GenerateWriter(ChatWriter):
    def _said(self, answer: str, reasoning: str, calls: list[Json]) -> Json:
        if reasoning:
            return {"response": answer, "thinking": reasoning}
        return {"response": answer}


class EmbedWriter(OpenAiEmbeddingWriter):
    def __init__(self, call: Call, reply: Reply) -> None:
        super().__init__(call, reply)
        self._began = time.perf_counter()

    def vectors(self) -> list[list[float]]:
        entries = sorted(super().whole()["data"], key=lambda entry: entry["index"])
        return [entry["embedding"] for entry in entries]

    def whole(self) -> Json:
        return {
            "model": self.call.model,
            "embeddings": [_of_length_one(vector) for vector in self.vectors()],
            "total_duration": int((time.perf_counter() - self._began) * NANOSECONDS),
            "prompt_eval_count": self.reply.prompt_tokens,
        }


def _of_length_one(vector: list[float]) -> list[float]:
    """Ollama promises this, whatever the model's own last step is."""
    length = math.hypot(*vector) or 1
    return [value / length for value in vector]


class EmbeddingWriter(EmbedWriter):
    def whole(self) -> Json:
        return {"embedding": self.vectors()[0]}
