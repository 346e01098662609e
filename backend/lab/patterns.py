"""The regular expressions of a workload, within a bound on their time."""

import re

import regex

from ..errors import BadRequest
from ..messages import Message

SEARCH_SECONDS = 1
MAX_CHARACTERS = 100_000
# The library writes a counted repeat out as it compiles, and its timeout does not cover that.
MAX_WRITTEN_OUT = 200_000
PIECE = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\{(?P<count>\d+)(?:,\d*)?\}|.", re.DOTALL)


def check(pattern: str) -> None:
    if len(pattern) > MAX_CHARACTERS or _written_out(pattern) > MAX_WRITTEN_OUT:
        raise BadRequest(
            Message(
                "expect.regex is too large: it may have {characters:,} characters, or {limit:,} "
                "with its counted repeats written out.",
                characters=MAX_CHARACTERS,
                limit=MAX_WRITTEN_OUT,
            )
        )
    try:
        regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        raise BadRequest(
            Message("expect.regex is not a regular expression: {error}.", error=error)
        ) from error


def is_found(pattern: str, text: str, item: str) -> bool:
    try:
        return regex.search(pattern, text, timeout=SEARCH_SECONDS, concurrent=True) is not None
    except (TimeoutError, MemoryError) as error:
        raise BadRequest(
            Message(
                "{item}: expect.regex took more than {seconds} s on a reply, and was stopped. "
                "Simplify it: a repeat inside a repeat, such as (a|aa)*, can take for ever.",
                item=item,
                seconds=SEARCH_SECONDS,
            ),
            "workload",
        ) from error


def _written_out(pattern: str) -> int:
    # The size so far of each group that is open, and of the last thing that a repeat can apply to.
    groups, last = [0], 0
    for piece in PIECE.finditer(pattern):
        if piece["count"]:
            count = int(piece["count"][:10])
            groups[-1] += last * max(0, count - 1)
            last = min(last * max(1, count), MAX_WRITTEN_OUT + 1)
        elif piece[0] == "(":
            groups.append(0)
        else:
            last = groups.pop() if piece[0] == ")" and len(groups) > 1 else 1
            groups[-1] += last
    return sum(groups)
