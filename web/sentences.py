"""Translate sentences that the backend has already composed, by matching them with patterns.

They are stored and sent to clients in English, and only a page knows its reader's language.
In a pattern, `{a}` to `{d}` take any text, `{k}` to `{o}` a figure and `{w}` one word. In its
translation, `{a}` is kept as it came, and `{a!t}` is translated in its turn. A pattern that
encloses another comes before it.
"""

import functools
import re
from collections.abc import Callable
from string import ascii_letters

SLOT = re.compile(r"\{([a-z])(!t)?\}")
TEXT_SLOT = re.compile(r"\{([a-d])\}")
FIGURE = r"[+-]?\d+(?:[.,]\d+)*(?:%| [kMGT]?B| tok/s)?"
WORD = r"[\w.+-]+"
# Errors can quote a client's text, so the work on one is bounded.
LONGEST = 800
DEEPEST = 10
REMEMBERED = 512


class Sentences:
    def __init__(self, patterns: dict[str, str], fixed: Callable[[str], str]) -> None:
        """`fixed` translates a text that has no slots, and returns any other as it is."""
        self._fixed = fixed
        self._patterns = [(_compile(english), other) for english, other in patterns.items()]
        self._best = functools.lru_cache(REMEMBERED)(self._find_best)
        # Apart, so that the pieces of one long text do not push out a page's whole ones.
        self._whole = functools.lru_cache(REMEMBERED)(lambda text: self._best(text, DEEPEST))

    def translate(self, text: str) -> str:
        return self._whole(text) if len(text) <= LONGEST else text

    def _find_best(self, text: str, depth: int) -> str:
        """Of the ways to read it, the first that leaves the least English."""
        if (known := self._fixed(text)) != text or not depth:
            return known
        readings = [text]
        for end in sorted({text.find(". "), text.rfind(". ")} - {-1}):
            first, rest = (self._best(s, depth - 1) for s in (text[: end + 1], text[end + 2 :]))
            readings.append(first + " " * first.endswith(".") + rest)
        readings += [
            self._fill(translation, found, depth - 1)
            for pattern, translation in self._patterns
            if (found := pattern.match(text))
        ]
        return min(readings, key=lambda reading: sum(map(reading.count, ascii_letters)))

    def _fill(self, translation: str, found: re.Match[str], depth: int) -> str:
        def fill(slot: re.Match[str]) -> str:
            value = found[slot[1]]
            return self._best(value, depth) if slot[2] and value else value

        return SLOT.sub(fill, translation)


def _compile(pattern: str) -> re.Pattern[str]:
    """A text slot ends where what follows first fits, and is not tried again: no backtracking."""
    first, *rest = TEXT_SLOT.split(pattern)
    stretches = [_stretch(text) for text in (first, *rest[1::2])]
    stretches[-1] += r"\Z"
    slots = zip(rest[::2], stretches[1:], strict=True)
    return re.compile(
        stretches[0] + "".join(f"(?>(?P<{name}>.*?){after})" for name, after in slots), re.DOTALL
    )


def _stretch(text: str) -> str:
    first, *rest = SLOT.split(text)
    return re.escape(first) + "".join(
        f"(?P<{name}>{WORD if name == 'w' else FIGURE}){re.escape(after)}"
        for name, after in zip(rest[::3], rest[2::3], strict=True)
    )
