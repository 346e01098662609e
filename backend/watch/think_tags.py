"""Reasoning tags that are extra or unmatched."""

import re
from typing import Any

from ..messages import Message

OPEN, CLOSE = "<think>", "</think>"
MARKS = re.compile(r"</?think>|`+|\n")
# The end of a piece that the next one may turn into a mark.
UNFINISHED = re.compile(r"(?:`{1,8}|<(?:/?(?:t(?:h(?:i(?:nk?)?)?)?)?))\Z")


class ThinkTags:
    """One block of reasoning, at the start, is in order. Tags quoted as code are only text."""

    def __init__(self, thinking: bool = False) -> None:
        self.finding: dict[str, Any] | None = None
        self._open = thinking
        self._may_open = not thinking
        self._in_fence = False
        self._in_span = False
        self._held = ""
        self._position = 0

    def feed(self, text: str) -> None:
        text = self._held + text
        unfinished = UNFINISHED.search(text, max(0, len(text) - len(CLOSE)))
        end = unfinished.start() if unfinished else len(text)
        self._held, read = text[end:], 0
        for mark in MARKS.finditer(text, 0, end):
            if text[read : mark.start()].strip():
                self._may_open = False
            self._take(mark.group(), self._position + mark.start())
            read = mark.end()
        if text[read:end].strip():
            self._may_open = False
        self._position += end

    def _take(self, mark: str, position: int) -> None:
        if mark == "\n":
            self._in_span = False
        elif mark.startswith("```"):
            self._in_fence = not self._in_fence
        elif mark.startswith("`"):
            self._in_span = not self._in_span
        elif mark == CLOSE and self._open and not self._in_span:
            self._open = self._in_fence = False
        elif not (self._in_fence or self._in_span):
            if mark == OPEN and self._may_open:
                self._open, self._may_open = True, False
            elif mark == CLOSE:
                detail = Message(
                    "A {tag} tag closes nothing, at character {at:,}.", tag=mark, at=position
                )
                self._report(detail, position)
            else:
                detail = Message(
                    "A {tag} tag comes after the reply has begun, at character {at:,}.",
                    tag=mark,
                    at=position,
                )
                self._report(detail, position)

    def finish(self, ended: bool) -> None:
        """`ended`: the model ended the reply itself. One that was cut off may well be open."""
        if ended and self._open:
            self._report(
                Message("The reply ended without its {tag} tag.", tag=CLOSE), self._position
            )

    def _report(self, detail: Message, position: int) -> None:
        if self.finding is None:
            self.finding = {
                "kind": "stray_think_tag",
                "channel": "raw",
                "detail": detail,
                "at": position,
            }
