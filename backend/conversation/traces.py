"""Digests by which a request is traced to the one that it continues.

They leave out what agents change between two turns of one conversation: the instructions, the
tools, reasoning, reminders, and the text of old tool results.
"""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import xxhash

from .history import BILLING_LINE
from .turns import INSTRUCTION_ROLES, REMINDER, Json, Turn

# A request is looked for under its shortest and its longest beginnings.
SHORTEST_BEGINNINGS = 16
LONGEST_BEGINNINGS = 256
# An argument this long may be the task of a sub-agent.
TASK_CHARACTERS = 12
MOST_TASKS = 32
# A reply this long may be a summary, which its last long lines stand for.
SUMMARY_CHARACTERS = 400
SUMMARY_LINES = 2
LINE_CHARACTERS = 40
MOST_LOOKUPS = 500
# Of a file, whose data differs throughout if it differs at all.
FILE_END_CHARACTERS = 4096


@dataclass(frozen=True)
class Beginning:
    """An earlier request may have been just this much of the history."""

    history: int
    # Of the assistant's turn that follows, if one does.
    reply: int | None


@dataclass(frozen=True)
class Traces:
    history: int | None = None
    instructions: int | None = None
    # Longest first.
    beginnings: list[Beginning] = field(default_factory=list)
    # The last reply with what it answered, which outlast the trimming of a history.
    last_exchange: int | None = None
    # For a request with no reply in its history: what an earlier call may have handed it.
    tasks: list[int] = field(default_factory=list)
    # What its opening may have taken from an earlier reply.
    quotes: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class ReplyTraces:
    reply: int
    marks: list[int]


class Tracer:
    def __init__(self, turns: list[Turn], owner: str) -> None:
        """Requests of different owners share no digest."""
        self._seed = xxhash.xxh3_64_intdigest(owner.encode())
        self._all_turns = turns

    @cached_property
    def _turns(self) -> list[Turn]:
        return [turn for turn in self._all_turns if _is_said(turn)]

    def _digest(self, *texts: str) -> int:
        """Signed, as SQLite's integers are."""
        data = "\0".join(texts).encode(errors="replace")
        return int.from_bytes(xxhash.xxh3_64_digest(data, self._seed), signed=True)

    def of_request(self) -> Traces:
        turns = self._turns
        if not turns:
            return Traces()
        histories = [0]
        for turn in turns:
            histories.append(self._digest(str(histories[-1]), turn.role, *_identity(turn)))
        lengths = list(range(len(turns) - 1, 0, -1))
        del lengths[LONGEST_BEGINNINGS:-SHORTEST_BEGINNINGS]
        beginnings = [Beginning(histories[n], self._reply_at(n)) for n in lengths]
        first = next((turn.text for turn in self._all_turns if turn.role in INSTRUCTION_ROLES), "")
        instructions = self._digest(BILLING_LINE.sub("", first))
        answered = [n for n in range(1, len(turns)) if _begins_reply(turns, n)]
        opening = turns[: answered[0] + 1] if answered else turns
        parts = [_words(part) for turn in opening for part in turn.parts if isinstance(part, str)]
        lines = [line for part in parts for line in _long_lines(part)][-MOST_LOOKUPS:]
        quotes = [self._digest("line", line) for line in lines]
        if answered:
            exchange = self._exchange(turns[answered[-1] - 1], self._reply_at(answered[-1]))
            return Traces(histories[-1], instructions, beginnings, exchange, quotes=quotes)
        # A transcript that is sent to be summarised shows each call's arguments on a line.
        objects = [line[line.index("{") : line.rfind("}") + 1] for line in lines if "{" in line]
        quotes += map(self._call, objects)
        tasks = [self._digest("task", part) for part in parts[-MOST_LOOKUPS:]]
        return Traces(histories[-1], instructions, beginnings, None, tasks, quotes)

    def of_reply(self, answer: str, calls: list[Json]) -> ReplyTraces:
        reply = self._reply(answer, [call["name"] for call in calls])
        if not self._turns or not (answer or calls):
            return ReplyTraces(reply, [])
        marks = [self._exchange(self._turns[-1], reply)]
        tasks = [text.strip() for call in calls for text in _texts_of(call["arguments"])]
        tasks = [task for task in tasks if len(task) >= TASK_CHARACTERS]
        marks += [self._digest("task", task) for task in tasks[:MOST_TASKS]]
        marks += [
            self._call(c["arguments"]) for c in calls[:1] if len(c["arguments"]) >= TASK_CHARACTERS
        ]
        if not calls and len(answer) >= SUMMARY_CHARACTERS:
            for line in _long_lines(answer)[-SUMMARY_LINES:]:
                # A line that the reply only copied can reach another request by itself.
                if not any(line in turn.text for turn in self._turns):
                    marks.append(self._digest("line", line))
        return ReplyTraces(reply, marks)

    def _call(self, arguments: str) -> int:
        return self._digest("call", "".join(arguments.split()))

    def _reply(self, text: str, call_names: list[str]) -> int:
        return self._digest("".join(text.split()), *call_names)

    def _reply_at(self, start: int) -> int | None:
        """Some protocols give one reply as several turns."""
        if not _begins_reply(self._turns, start):
            return None
        end = start
        while end < len(self._turns) and self._turns[end].role == "assistant":
            end += 1
        turns = self._turns[start:end]
        names = [call.name for turn in turns for call in turn.calls]
        return self._reply("".join(turn.text for turn in turns), names)

    def _exchange(self, asked: Turn, reply: int | None) -> int:
        return self._digest("exchange", _words(asked.text), asked.call_id, str(reply))


def _words(text: str) -> str:
    return REMINDER.sub("", text).strip()


def _is_said(turn: Turn) -> bool:
    if turn.role == "user":
        return turn.has_attachments or bool(_words(turn.text))
    return turn.role not in INSTRUCTION_ROLES


def _begins_reply(turns: list[Turn], index: int) -> bool:
    return turns[index].role == "assistant" and turns[index - 1].role != "assistant"


def _identity(turn: Turn) -> list[str]:
    if turn.role == "tool":
        return [turn.call_id]
    files = [file.url[-FILE_END_CHARACTERS:] for file in turn.attachments]
    return [_words(turn.text), *files, *(call.name for call in turn.calls)]


def _long_lines(text: str) -> list[str]:
    lines = (line.strip() for line in text.splitlines())
    return [line for line in lines if len(line) >= LINE_CHARACTERS]


def _texts_of(arguments: str) -> Iterator[str]:
    """At any depth, since one call can start several sub-agents."""
    waiting = []
    with contextlib.suppress(ValueError, RecursionError):
        waiting.append(json.loads(arguments))
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, list):
            waiting += value
        elif isinstance(value, dict):
            waiting += value.values()
