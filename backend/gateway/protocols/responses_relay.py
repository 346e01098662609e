"""Replies to /v1/responses."""

import itertools
import time
import uuid

from ...errors import ConsoleError, WorkerFailed
from ...messages import Message
from ...supervisor.worker import error_text
from ..reply import ANSWER, REASONING, Reply
from .base import Call, Json, Relay

TEXT_DELTAS = {
    "response.output_text.delta": ANSWER,
    "response.reasoning_text.delta": REASONING,
    "response.reasoning_summary_text.delta": REASONING,
}


class ResponsesRelay(Relay):
    def __init__(self, call: Call, reply: Reply) -> None:
        super().__init__(call, reply)
        self._numbers = itertools.count()
        self._ended = False
        # By their place in the output.
        self._open_calls: dict[int, Json] = {}
        self._response: Json = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": call.model,
            "output": [],
        }

    def _numbered(self, event: Json) -> Json:
        return event | {"sequence_number": next(self._numbers)}

    def feed(self, event: Json) -> list[Json]:
        kind = event.get("type")
        if kind in (None, "error", "response.failed"):
            raise WorkerFailed(
                Message(
                    "The engine failed: {reason}", reason=error_text(event.get("response") or event)
                )
            )
        if "response" in event:
            self._response = event["response"] = event["response"] | {"model": self.call.model}
        if kind in TEXT_DELTAS:
            self.reply.add(TEXT_DELTAS[kind], event["delta"])
        elif kind == "response.output_item.added" and event["item"]["type"] == "function_call":
            item = self._open_calls[event["output_index"]] = event["item"]
            self.reply.add_call(event["output_index"], item["call_id"], item["name"], "")
        elif kind == "response.function_call_arguments.delta":
            self.reply.add_call(event["output_index"], None, None, event["delta"])
        elif kind == "response.output_item.done":
            self._open_calls.pop(event["output_index"], None)
        elif kind in ("response.completed", "response.incomplete"):
            self._ended = True
            self.reply.take_usage(self._response.get("usage"))
            details = self._response.get("incomplete_details") or {}
            self.reply.finish_reason = details.get("reason") or "completed"
            return []
        return [self._numbered(event)]

    def finish(self) -> list[Json]:
        if not self._ended:
            self._response = self._response | self._cut_short()
        events = self._close_calls()
        events.append({"type": f"response.{self._response['status']}", "response": self._response})
        return list(map(self._numbered, events))

    def _close_calls(self) -> list[Json]:
        """The engine announces a call as it begins, and forgets one that is cut off."""
        events = []
        for index, begun in self._open_calls.items():
            arguments = "".join(self.reply.calls[index].arguments)
            item = begun | {"arguments": arguments, "status": "incomplete"}
            self._response["output"].insert(index, item)
            events.append(
                {"type": "response.output_item.done", "output_index": index, "item": item}
            )
        return events

    def _cut_short(self) -> Json:
        reply = self.reply
        text = {"type": "output_text", "text": reply.text(), "annotations": []}
        message = {
            "type": "message",
            "role": "assistant",
            "status": "incomplete",
            "content": [text],
        }
        output = [{"id": f"msg_{uuid.uuid4().hex}", **message}]
        if reasoning := reply.text(REASONING):
            summary = [{"type": "summary_text", "text": reasoning}]
            output.insert(
                0, {"id": f"rs_{uuid.uuid4().hex}", "type": "reasoning", "summary": summary}
            )
        read, written = reply.prompt_tokens or 0, reply.completion_tokens or 0
        return {
            "status": "incomplete",
            "incomplete_details": {"reason": reply.finish_reason},
            "output": output,
            "usage": {
                "input_tokens": read,
                "output_tokens": written,
                "total_tokens": read + written,
            },
        }

    def whole(self) -> Json:
        return self._response

    def failure(self, error: ConsoleError) -> list[Json]:
        """Codex reads the first; the SDKs raise on the `error` key of the second."""
        details = self.call.protocol.error_body(error)["error"]
        details["code"] = details["code"] or details["type"]
        response = self._response | {"status": "failed", "error": details}
        return [
            self._numbered({"type": "response.failed", "response": response}),
            self._numbered({**details, "type": "error", "error": details}),
        ]
