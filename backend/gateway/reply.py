"""A reply as it grows, in the same shape whatever the protocol."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

ANSWER = "answer"
REASONING = "reasoning"


@dataclass
class ToolCall:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class Reply:
    def __init__(self) -> None:
        self._texts: dict[str, list[str]] = {ANSWER: [], REASONING: []}
        self.calls: dict[int, ToolCall] = {}
        self.finish_reason: str | None = None
        self.prompt_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.completion_tokens: int | None = None
        self.first_output_at: float | None = None
        # Hears each piece with its channel: the answer, the reasoning, or `tool N`.
        self.on_text: Callable[[str, str], None] = lambda channel, text: None

    def add(self, channel: str, text: str | None) -> None:
        if text:
            self._texts[channel].append(text)
            self._heard(channel, text)

    def add_call(self, index: int, call_id: str | None, name: str | None, text: str | None) -> None:
        call = self.calls.setdefault(index, ToolCall())
        call.id, call.name = call_id or call.id, name or call.name
        call.arguments.append(text or "")
        self._heard(f"tool {list(self.calls).index(index) + 1}", text or "")

    def _heard(self, channel: str, text: str) -> None:
        self.first_output_at = self.first_output_at or time.perf_counter()
        self.on_text(channel, text)

    def take_usage(self, usage: dict[str, Any] | None) -> None:
        """From either of OpenAI's two shapes; old engines use the second one for chat too."""
        if usage:
            details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
            self.prompt_tokens = usage.get("prompt_tokens", usage.get("input_tokens"))
            self.completion_tokens = usage.get("completion_tokens", usage.get("output_tokens"))
            self.cached_tokens = details.get("cached_tokens", self.cached_tokens)

    def text(self, channel: str = ANSWER) -> str:
        return "".join(self._texts[channel])

    def as_stored(self) -> dict[str, Any]:
        calls = [
            {"id": call.id, "name": call.name, "arguments": "".join(call.arguments)}
            for call in list(self.calls.values())
        ]
        return {ANSWER: self.text(), REASONING: self.text(REASONING), "tool_calls": calls}
