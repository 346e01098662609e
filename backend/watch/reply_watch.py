"""Checks one reply: its reasoning, its answer and each tool call's arguments, apart."""

from collections.abc import Callable
from typing import Any

from .loops import LoopDetector
from .think_tags import CLOSE, OPEN, ThinkTags

Finding = dict[str, Any]

UNPARSED = "tool call being written"


class ReplyWatch:
    def __init__(self, on_finding: Callable[[Finding], None] = lambda finding: None) -> None:
        self.findings: list[Finding] = []
        self.looping = False
        self._on_finding = on_finding
        self._detectors: dict[str, LoopDetector] = {}
        self._tags = ThinkTags()
        self._has_raw_text = False
        # Where the engine holds a tool call back until it is complete: the text that opens one.
        self.withheld_after: str | None = None
        self._raw_end = ""

    def expect_raw_text(self, thinking: bool) -> None:
        """The worker will send the text as generated, with the tags that its parser swallows."""
        self._tags, self._has_raw_text = ThinkTags(thinking), True

    def feed_raw(self, text: str) -> None:
        self._tags.feed(text)
        self._notice(self._tags.finding)
        if self.withheld_after and UNPARSED not in self._detectors:
            self._raw_end += text
            _, begun, text = self._raw_end.partition(self.withheld_after)
            self._raw_end = self._raw_end[-len(self.withheld_after) :]
            if not begun:
                return
        if self.withheld_after:
            self.feed(UNPARSED, text)

    def feed(self, channel: str, text: str, last: bool = False) -> None:
        if channel not in self._detectors:
            self._detectors[channel] = LoopDetector(structured=channel.startswith("tool"))
        detector = self._detectors[channel]
        detector.feed(text, last)
        if detector.finding and "channel" not in detector.finding:
            detector.finding["channel"] = channel
            is_known = self.looping and self.withheld_after and channel.startswith("tool")
            self.looping = True
            if not is_known:  # it was found in the raw text, before the engine released the call
                self._notice(detector.finding)
        if channel == "answer" and not self._has_raw_text:
            self.feed_raw(text)

    def finish(self, ended: bool) -> None:
        for channel in self._detectors:
            self.feed(channel, "", last=True)
        self._tags.finish(ended)
        self._notice(self._tags.finding)

    def _notice(self, finding: Finding | None) -> None:
        if finding and not any(finding is known for known in self.findings):
            self.findings.append(finding)
            self._on_finding(finding)


def inspect_text(text: str, thinking: bool = False) -> list[Finding]:
    """Check a saved reply, with its reasoning still in its tags. Positions are in `text`."""
    watch = ReplyWatch()
    watch.expect_raw_text(thinking)
    watch.feed_raw(text)
    reasoning = ""
    if thinking or text.lstrip().startswith(OPEN):
        reasoning = text.partition(CLOSE)[0]
    watch.feed("reasoning", reasoning)
    watch.feed("answer", text[len(reasoning) :])
    watch.finish(ended=True)
    for finding in watch.findings:
        if finding["kind"] == "loop":
            if finding["channel"] == "answer":
                finding["start"] += len(reasoning)
                finding["end"] += len(reasoning)
            finding["sample"] = text[finding["start"] : finding["end"]][:200]
    return watch.findings
