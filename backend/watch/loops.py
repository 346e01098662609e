"""Repeated text, noticed as it streams, in constant time per character.

The text is read as units: words, numbers, line ends, and single characters of any other kind.
A unit is stale when it and the two before it have been seen together before. A loop is a run
of mostly stale units that goes round several times without bringing anything new. A refrain
does not go round; a table or a list of similar lines brings a new value each time.
"""

import re
from dataclasses import dataclass
from typing import Any

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
UNIT = re.compile(rf"[^\W\d_{UNSPACED}]{{1,16}}|\d{{1,16}}|\n|\S")
ENUMERATOR = re.compile(r"\d{1,4}[.)、] ")
# Enough to hold a whole unit, and a list number with its full stop.
LOOKAHEAD = 18
# Repeats further apart than this are not looked for.
MEMORY_UNITS = 6000

# A run ends when this many units in a row, or this share of its recent ones, are not stale.
NOVEL_COST = 2
MOST_CREDIT = 24
NEW_PER_ROUND = 0.4
MIN_BLANK_CHARACTERS = 600


@dataclass
class Run:
    start: int
    end: int = 0
    credit: int = 0
    stale: int = 0
    distance: int = 0
    # How often the text has gone round: each stale unit adds its share of one round.
    rounds: float = 0
    letters: int = 0
    digits: int = 0
    lines: int = 0
    new: int = 0
    structured: int = 0


class LoopDetector:
    def __init__(self, structured: bool = False) -> None:
        """`structured`: the text is data throughout, as a tool's arguments are."""
        self.finding: dict[str, Any] | None = None
        self._always_structured = structured
        self._pending = ""
        self._offset = 0
        self._count = 0
        self._last_end = 0
        self._previous: tuple[str, str] = ("", "\n")
        # Two generations of each memory, so that the older can be dropped whole.
        self._seen: list[dict[object, tuple[int, int]]] = [{}, {}]
        self._line: list[str] = []
        self._in_fence = False
        self._run: Run | None = None
        self._found_in: Run | None = None

    def feed(self, text: str, last: bool = False) -> None:
        self._pending += text
        if len(self._pending) < 2 * LOOKAHEAD and not last:
            return
        pending = self._pending
        safe = len(pending) if last else len(pending) - LOOKAHEAD
        read = 0
        while (unit := UNIT.search(pending, read)) and unit.start() < safe:
            read = unit.end()
            if self._previous[1] == "\n":
                if unit.group() == "\n":
                    continue
                if ENUMERATOR.match(pending, unit.start()):
                    self._take("0", self._offset + unit.start(), self._offset + read)
                    continue
            self._take(unit.group(), self._offset + unit.start(), self._offset + read)
        read = max(read, safe)
        self._pending, self._offset = pending[read:], self._offset + read
        if self._offset - self._last_end >= MIN_BLANK_CHARACTERS and self.finding is None:
            self.finding = _finding(self._last_end, self._offset, "Whitespace runs on and on.")

    def _recall(self, key: object, position: int) -> tuple[int, int] | None:
        """When the key was last seen, in units and in characters."""
        recent, older = self._seen
        earlier = recent.get(key) or older.get(key)
        recent[key] = self._count, position
        return earlier

    def _take(self, unit: str, start: int, end: int) -> None:
        self._count += 1
        self._last_end = end
        if self._count % MEMORY_UNITS == 0:
            self._seen = [{}, self._seen[0]]
        earlier = self._recall((*self._previous, unit), start)
        self._previous = self._previous[1], unit
        is_new = self._recall(unit, start) is None and unit.isalnum()
        structured = self._is_structured()
        if unit == "\n":
            is_new = self._end_line(start) and structured
        elif len(self._line) < 200:
            self._line.append(unit)
        run = self._run
        if earlier is None:
            if run:
                run.new += is_new
                run.credit -= NOVEL_COST
                self._run = run if run.credit > 0 else None
            return
        run = self._run = run or Run(start=earlier[1])
        distance = self._count - earlier[0]
        run.end = end
        run.credit = min(run.credit + 1, MOST_CREDIT)
        run.stale += 1
        run.distance += distance
        run.new += is_new
        run.letters += len(unit) * unit.isalpha() * (1 if unit.isascii() else 2)
        run.digits += unit.isdigit()
        run.lines += unit == "\n"
        run.structured += structured
        if run is self._found_in and self.finding:
            self.finding["end"] = end
        elif self.finding is None and _is_loop(run):
            self._found_in = run
            self.finding = _finding(run.start, end, "The same text comes round again and again.")

    def _is_structured(self) -> bool:
        return self._always_structured or self._in_fence or self._line[:1] in (["|"], ["["], ["{"])

    def _end_line(self, position: int) -> bool:
        """Returns whether the line is a new one."""
        line, self._line = self._line, []
        if line[:3] == ["`", "`", "`"]:
            self._in_fence = not self._in_fence
        return self._recall(hash(tuple(line)), position) is None


def _finding(start: int, end: int, detail: str) -> dict[str, Any]:
    return {"kind": "loop", "start": start, "end": end, "detail": detail}


def _is_loop(run: Run) -> bool:
    period = run.distance / run.stale
    rounds = run.stale / period
    if run.new > NEW_PER_ROUND * rounds:
        return False
    data = run.structured > run.stale / 2
    if run.letters >= run.stale / 3:
        if data:
            return (rounds >= 8 and run.letters >= 400) or (rounds >= 3 and run.letters >= 600)
        return (
            (rounds >= 2.8 and run.letters >= 110)
            or (rounds >= 1.8 and run.letters >= 400)
            or (rounds >= 10 and run.lines >= 16)
        )
    if run.digits > run.stale / 8 or data:
        return run.stale >= 4000 and rounds >= 8
    return rounds >= 8 and ((run.lines >= 20 and period <= 4) or run.stale - 200 * run.lines >= 300)
