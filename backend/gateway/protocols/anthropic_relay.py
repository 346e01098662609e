"""Replies to /v1/messages."""

import json

from ...errors import WorkerFailed
from ...messages import Message
from ...supervisor.worker import error_text
from ..reply import ANSWER, REASONING, Reply
from .base import Call, Json, Relay

# the delta's key: its channel
TEXT_DELTAS = {"text": ANSWER, "thinking": REASONING}


class MessagesRelay(Relay):
    def __init__(self, call: Call, reply: Reply) -> None:
        super().__init__(call, reply)
        self._message: Json = {"usage": {}}
        self._blocks: dict[int, tuple[Json, list[str]]] = {}
        self._open: int | None = None
        self._stop_sequence = None

    def feed(self, event: Json) -> list[Json]:
        match event.get("type"):
            case "message_start":
                event["message"]["model"] = self.call.model
                self._message = {**event["message"], "usage": dict(event["message"]["usage"])}
            case "content_block_start":
                self._open, block = event["index"], event["content_block"]
                self._blocks[event["index"]] = dict(block), []
                if block["type"] == "tool_use":
                    self.reply.add_call(event["index"], block["id"], block["name"], "")
            case "content_block_delta":
                self._read(event["index"], event["delta"])
            case "content_block_stop":
                self._open = None
            case "message_delta":
                self.reply.finish_reason = event["delta"]["stop_reason"]
                self._stop_sequence = event["delta"].get("stop_sequence")
                self._read_usage(event.get("usage") or {})
                return []
            case "message_stop":
                return []
            case "error" | None:
                raise WorkerFailed(Message("The engine failed: {reason}", reason=error_text(event)))
        return [event]

    def _read(self, index: int, delta: Json) -> None:
        pieces = self._blocks[index][1]
        for key, channel in TEXT_DELTAS.items():
            if key in delta:
                pieces.append(delta[key])
                self.reply.add(channel, delta[key])
        if "partial_json" in delta:
            pieces.append(delta["partial_json"])
            self.reply.add_call(index, None, None, delta["partial_json"])

    def _read_usage(self, update: Json) -> None:
        usage = self._message["usage"]
        usage |= {name: value for name, value in update.items() if value is not None}
        self.reply.cached_tokens = usage.get("cache_read_input_tokens") or 0
        fresh = (usage.get("input_tokens") or 0) + (usage.get("cache_creation_input_tokens") or 0)
        self.reply.prompt_tokens = fresh + self.reply.cached_tokens
        self.reply.completion_tokens = usage.get("output_tokens")

    def _ending(self) -> Json:
        self._message["usage"]["output_tokens"] = self.reply.completion_tokens or 0
        return {"stop_reason": self.reply.finish_reason, "stop_sequence": self._stop_sequence}

    def finish(self) -> list[Json]:
        unclosed = (
            [] if self._open is None else [{"type": "content_block_stop", "index": self._open}]
        )
        return [
            *unclosed,
            {"type": "message_delta", "delta": self._ending(), "usage": self._message["usage"]},
            {"type": "message_stop"},
        ]

    def whole(self) -> Json:
        content = [_filled(block, "".join(pieces)) for block, pieces in self._blocks.values()]
        return {**self._message, **self._ending(), "content": content}


def _filled(block: Json, text: str) -> Json:
    if block["type"] != "tool_use":
        return {**block, block["type"]: text}
    try:
        return {**block, "input": json.loads(text)}
    except ValueError:  # cut short by the output limit, as the stop reason says
        return block
