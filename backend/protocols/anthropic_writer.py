"""Write replies to /v1/messages and /v1/messages/count_tokens."""

import json
import uuid

from ..conversation.reply import ANSWER, AT_LIMIT, REASONING, CallPiece, Event, Passage, Reply, Said
from ..conversation.turns import Json, ToolCall
from .base import Call, Writer

# Each is the type of a channel's block, and the key of its text.
BLOCKS = {ANSWER: "text", REASONING: "thinking"}
STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", AT_LIMIT: "max_tokens"}


class MessagesWriter(Writer):
    """A call that is not whole has no block, since `input` is always an object.

    If it was streamed, its block is never stopped, as on Anthropic's own API. Clients run a call
    when its block stops.
    """

    def __init__(self, call: Call, reply: Reply) -> None:
        super().__init__(call, reply)
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
        self._head["model"] = call.model
        self._index = -1
        self._open_channel: str | None = None
        self._left_a_call_open = False

    def begin(self) -> list[Json]:
        unfinished = {"stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        return [{"type": "message_start", "message": {**self._head, "content": [], **unfinished}}]

    def write(self, event: Event) -> list[Json]:
        events = []
        if isinstance(event, Said):
            if event.channel != self._open_channel:
                events = self._start(_text_block(event.channel, ""))
                self._open_channel = event.channel
            key = BLOCKS[event.channel]
            events.append(self._delta({"type": f"{key}_delta", key: event.text}))
        elif isinstance(event, CallPiece):
            events = self._call_events(event)
        return events

    def _call_events(self, piece: CallPiece) -> list[Json]:
        is_broken_off = piece.is_last and not piece.call.whole
        if piece.is_first and is_broken_off:
            return self._stop_text()
        self._left_a_call_open |= is_broken_off
        events = self._start(_call_block(piece.call, {})) if piece.is_first else []
        events.append(self._delta({"type": "input_json_delta", "partial_json": piece.text}))
        if piece.is_last and piece.call.whole:
            events.append({"type": "content_block_stop", "index": self._index})
        return events

    def keep_alive(self) -> list[Json]:
        return [{"type": "ping"}]

    def _start(self, block: Json) -> list[Json]:
        events = self._stop_text()
        self._index += 1
        events.append({"type": "content_block_start", "index": self._index, "content_block": block})
        return events

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _stop_text(self) -> list[Json]:
        events = []
        if self._open_channel == REASONING:
            events.append(self._delta({"type": "signature_delta", "signature": ""}))
        if self._open_channel:
            events.append({"type": "content_block_stop", "index": self._index})
        self._open_channel = None
        return events

    def finish(self) -> list[Json]:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return [*self._stop_text(), ending, {"type": "message_stop"}]

    def whole(self) -> Json:
        content = []
        for part in self.reply.parts:
            if isinstance(part, Passage):
                content.append(_text_block(part.channel, part.text))
            elif part.whole:
                content.append(_call_block(part, json.loads(part.arguments)))
        return {**self._head, "content": content, **self._ending(), "usage": self._usage()}

    def finish_reason(self) -> str | None:
        reason = self.reply.finish_reason
        if reason == "stop" and self.reply.stop_sequence is not None:
            return "stop_sequence"
        if reason in ("stop", "tool_calls") and self._left_a_call_open:
            reason = AT_LIMIT  # the only reason that warns of an incomplete block
        return STOP_REASONS.get(reason or "", reason)

    def _ending(self) -> Json:
        return {"stop_reason": self.finish_reason(), "stop_sequence": self.reply.stop_sequence}

    def _usage(self) -> Json:
        reply = self.reply
        cached = reply.cached_tokens or 0
        written = reply.completion_tokens or 0
        return {
            "input_tokens": (reply.prompt_tokens or 0) - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": written,
            "output_tokens_details": {"thinking_tokens": min(reply.reasoning_tokens, written)},
        }


def _text_block(channel: str, text: str) -> Json:
    block = {"type": BLOCKS[channel], BLOCKS[channel]: text}
    if channel == REASONING:
        block["signature"] = ""
    return block


def _call_block(call: ToolCall, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


class CountWriter(Writer):
    def whole(self) -> Json:
        return {"input_tokens": self.reply.prompt_tokens}
