"""Write replies to /v1/responses."""

import itertools
import json
import time
from functools import cached_property

from ..conversation.reply import (
    ANSWER,
    AT_LIMIT,
    REASONING,
    CallPiece,
    Event,
    Passage,
    Reply,
    Said,
)
from ..conversation.turns import Json, ToolCall
from ..errors import ConsoleError
from .base import Call, Writer
from .responses_schema import flat_name, functions_of

PART_TYPES = {ANSWER: "output_text", REASONING: "reasoning_text"}
FINISH_REASONS = {"stop": "completed", "tool_calls": "completed", AT_LIMIT: "max_output_tokens"}
ECHOED = ("instructions", "max_output_tokens", "previous_response_id", "temperature", "top_p")
TOKEN_LENGTH = 32


def token_in(item_id: str) -> str:
    """That of the call whose output has the item."""
    return item_id.partition("_")[2][:TOKEN_LENGTH]


class ResponsesWriter(Writer):
    """An item's place in the output is that of its part in the reply."""

    def __init__(self, call: Call, reply: Reply) -> None:
        super().__init__(call, reply)
        self._created_at = int(time.time())
        self._numbers = itertools.count()
        self._index = -1
        self._open_channel: str | None = None
        self._call_is_open = False
        self._has_begun = False

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, kind: str, item: Json) -> Json:
        return self._event(f"output_item.{kind}", output_index=self._index, item=item)

    def _text_event(self, kind: str, channel: str, **fields: object) -> Json:
        item_id = self._item_id(channel, self._index)
        if kind.startswith("output_text"):
            fields.setdefault("logprobs", [])
        return self._event(
            kind, item_id=item_id, output_index=self._index, content_index=0, **fields
        )

    def begin(self) -> list[Json]:
        if self._has_begun:
            return []
        self._has_begun = True
        response = self._response("in_progress")
        return [self._event(kind, response=response) for kind in ("created", "in_progress")]

    def keep_alive(self) -> list[Json]:
        """A client may take the output of `in_progress` for its own, so an open item gets a delta."""
        if not self._has_begun:
            return self.begin()
        if self._open_channel:
            return self.write(Said(self._open_channel, ""))
        if self._call_is_open:
            return [self._call_event("delta", delta="")]
        response = self._response("in_progress") | {"output": self.output()}
        return [self._event("in_progress", response=response)]

    def write(self, event: Event) -> list[Json]:
        if isinstance(event, CallPiece):
            return [*self._close_text(), *self._call_events(event)]
        if not isinstance(event, Said):
            return []
        channel, events = event.channel, []
        if channel != self._open_channel:
            events = [*self._close_text(), *self._open_text(channel)]
        events.append(self._text_event(f"{PART_TYPES[channel]}.delta", channel, delta=event.text))
        return events

    def _open_text(self, channel: str) -> list[Json]:
        self._index += 1
        self._open_channel = channel
        item = self._text_item(Passage(channel), self._index)
        return [
            self._item_event("added", item | {"status": "in_progress", "content": []}),
            self._text_event("content_part.added", channel, part=item["content"][0]),
        ]

    def _close_text(self) -> list[Json]:
        channel, self._open_channel = self._open_channel, None
        if channel is None:
            return []
        item = self._item(self._index)
        part = item["content"][0]
        said = {name: part[name] for name in ("text", "logprobs") if name in part}
        return [
            self._text_event(f"{PART_TYPES[channel]}.done", channel, **said),
            self._text_event("content_part.done", channel, part=part),
            self._item_event("done", item),
        ]

    def _call_events(self, piece: CallPiece) -> list[Json]:
        call = piece.call
        if piece.is_first:
            self._index += 1
        if self._is_search(call):  # the protocol has no pieces for it
            if not piece.is_last:
                return []
            item = self._item(self._index)
            return [self._item_event("added", item), self._item_event("done", item)]
        events = []
        if piece.is_first:
            empty = {"status": "in_progress", "arguments": ""}
            events.append(self._item_event("added", self._call_item(call, self._index) | empty))
        events.append(self._call_event("delta", delta=piece.text))
        self._call_is_open = not piece.is_last
        if piece.is_last:
            item = self._item(self._index)
            if call.whole:
                events.append(self._call_event("done", name=item["name"], arguments=call.arguments))
            events.append(self._item_event("done", item))
        return events

    def _call_event(self, kind: str, **fields: object) -> Json:
        place = {"item_id": self._call_id(self._index), "output_index": self._index}
        return self._event(f"function_call_arguments.{kind}", **place, **fields)

    def finish(self) -> list[Json]:
        events, response = self._close_text(), self.whole()
        return [*events, self._event(response["status"], response=response)]

    def failure(self, error: ConsoleError) -> list[Json]:
        """Codex reads the first; the SDKs raise on the `error` key of the second."""
        details = self.call.protocol.error_body(error)["error"]
        details["code"] = details["code"] or details["type"]
        for_codex = details
        if error.is_final and details["code"] != "context_length_exceeded":
            # Of the codes on which Codex does not try again, the one whose message it shows.
            for_codex = details | {"code": "invalid_prompt"}
        failed = self._event("failed", response=self._response("failed") | {"error": for_codex})
        number = next(self._numbers)
        return [failed, {**details, "type": "error", "error": details, "sequence_number": number}]

    def finish_reason(self) -> str | None:
        reason = self.reply.finish_reason
        return FINISH_REASONS.get(reason or "", reason)

    def output(self) -> list[Json]:
        return [self._item(index) for index in range(len(self.reply.parts))]

    def whole(self) -> Json:
        reply, reason = self.reply, self.finish_reason()
        response = self._response("completed")
        if reason != "completed":
            response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        read, written = reply.prompt_tokens or 0, reply.completion_tokens or 0
        usage = {
            "input_tokens": read,
            "input_tokens_details": {
                "cached_tokens": reply.cached_tokens or 0,
                "cache_write_tokens": 0,
            },
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": min(reply.reasoning_tokens, written)},
            "total_tokens": read + written,
        }
        texts = {"output": self.output(), "output_text": reply.text()}
        return response | texts | {"usage": usage, "timings": reply.timings}

    def _response(self, status: str) -> Json:
        body = self.call.body
        return {
            "id": f"resp_{self.call.token}",
            "object": "response",
            "created_at": self._created_at,
            "model": self.call.model,
            "status": status,
            "output": [],
            "output_text": "",
            **dict.fromkeys(("error", "incomplete_details", "usage", "user")),
            **{name: body.get(name) for name in ECHOED},
            "metadata": body.get("metadata", {}),
            "store": body.get("store", True),
            "truncation": "disabled",
            "tools": [_echoed(tool) for tool in body.get("tools", [])],
            "tool_choice": body.get("tool_choice", "auto"),
            "parallel_tool_calls": body.get("parallel_tool_calls", True),
        }

    def _item_id(self, channel: str, index: int) -> str:
        return f"{'msg' if channel == ANSWER else 'rs'}_{self.call.token}{index}"

    def _item(self, index: int) -> Json:
        part = self.reply.parts[index]
        if isinstance(part, ToolCall):
            return self._call_item(part, index)
        item = self._text_item(part, index)
        is_last = index == len(self.reply.parts) - 1 and not self.reply.open_call
        if is_last and self.finish_reason() != "completed":
            item["status"] = "incomplete"
        before = self.reply.parts[index - 1] if index else None
        if isinstance(before, Passage) and before.channel == REASONING:
            item["reasoning"] = before.text  # not in the protocol, but programs may read it
        return item

    def _text_item(self, passage: Passage, index: int) -> Json:
        text = passage.text
        part = {"type": PART_TYPES[passage.channel], "text": text}
        item = {"id": self._item_id(passage.channel, index), "status": "completed"}
        if passage.channel == ANSWER:
            content: list[Json] = [{**part, "annotations": []}]
            if self.reply.logprobs:
                content[0]["logprobs"] = self._logprobs_of(text, index)
            return {**item, "type": "message", "role": "assistant", "content": content}
        summary = [{"type": "summary_text", "text": text}] if text else []
        return {**item, "type": "reasoning", "summary": summary, "content": [part]}

    def _logprobs_of(self, text: str, index: int) -> list[Json]:
        """The reply's cover its reasoning, markers and calls too, and their bytes join to all that."""
        tokens = self.reply.logprobs
        spellings = [bytes(token.get("bytes") or token["token"].encode()) for token in tokens]
        written = b"".join(spellings)
        start = 0
        for part in self.reply.parts[:index]:
            if isinstance(part, Passage):
                earlier = part.text.encode()
                start = max(start, written.find(earlier, start) + len(earlier))
        own = text.encode()
        # A short answer can also be a part of a marker before it, so the last is found from the end.
        is_last = index == len(self.reply.parts) - 1
        start = written.rfind(own, start) if is_last else written.find(own, start)
        if start < 0 or not own:
            return []
        ends = itertools.accumulate(map(len, spellings))
        return [
            token
            for token, spelling, end in zip(tokens, spellings, ends, strict=True)
            if start < end and end - len(spelling) < start + len(own)
        ]

    def _call_item(self, call: ToolCall, index: int) -> Json:
        item: Json = {
            "id": self._call_id(index),
            "type": "function_call",
            "status": "completed" if call.whole else "incomplete",
            "call_id": call.id,
            "name": call.name,
            "arguments": call.arguments,
        }
        namespace, function = self._functions.get(call.name, (None, {}))
        if namespace:
            return item | {"namespace": namespace, "name": function["name"]}
        if self._is_search(call) and call.whole:
            del item["name"]
            search = {"type": "tool_search_call", "execution": "client"}
            return item | search | {"arguments": json.loads(call.arguments)}
        return item

    def _call_id(self, index: int) -> str:
        """By its place among the calls, as the log has them."""
        earlier_calls = sum(isinstance(part, ToolCall) for part in self.reply.parts[:index])
        return f"fc_{self.call.token}{earlier_calls}"

    def _is_search(self, call: ToolCall) -> bool:
        _, function = self._functions.get(call.name, (None, {}))
        return function.get("type") == "tool_search"

    @cached_property
    def _functions(self) -> dict[str, tuple[str | None, Json]]:
        """Each with its namespace, by the name that the model is given."""
        return {
            flat_name(namespace, function["name"]): (namespace, function)
            for namespace, function in functions_of(self.call.body)
        }


class InputTokensWriter(Writer):
    def whole(self) -> Json:
        return {"object": "response.input_tokens", "input_tokens": self.reply.prompt_tokens}


def _echoed(tool: Json) -> Json:
    """In a response, a namespace must have a description."""
    if tool["type"] == "namespace":
        return {"description": "", **tool}
    return tool
