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
from .reply import ANSWER
from .turns import INSTRUCTION_ROLES, REMINDER, Conversation, Json, ToolCall, Turn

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
# A shorter text can be the same in unrelated conversations, and so can a shorter id of a call.
DISTINCT_CHARACTERS = 30
DISTINCT_ID_CHARACTERS = 12
MOST_LOOKUPS = 500
# Of a file, whose data differs throughout if it differs at all.
FILE_END_CHARACTERS = 4096


@dataclass(frozen=True)
class Beginning:
    """An earlier request may have been just this much of the history."""

    history: int
    # Of the assistant's turn that follows.
    reply: int
    # It is a greeting or the like, with which unrelated conversations begin.
    is_common: bool


@dataclass(frozen=True)
class Traces:
    history: int | None = None
    instructions: int | None = None
    # Longest first.
    beginnings: list[Beginning] = field(default_factory=list)
    # Of the last reply in its history, which outlasts the trimming or rewriting of the rest.
    last_reply: list[int] = field(default_factory=list)
    # For a request with no reply in its history: what an earlier call may have handed it.
    tasks: list[int] = field(default_factory=list)
    # What its opening may have taken from an earlier reply.
    quotes: list[int] = field(default_factory=list)
    # With no tools and no reply in its history, as a request for a title is.
    is_one_off: bool = False


@dataclass(frozen=True)
class ReplyTraces:
    reply: int
    marks: list[int]


class Tracer:
    def __init__(self, conversation: Conversation, owner: str) -> None:
        """Requests of different owners share no digest."""
        self._seed = xxhash.xxh3_64_intdigest(owner.encode())
        self._has_tools = bool(conversation.tools)
        # A reply that the client has begun is whole in the next request.
        self._all_turns = conversation.turns[:-1] if conversation.continues else conversation.turns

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
        is_greeting = len(_words(turns[0].text)) < DISTINCT_CHARACTERS
        beginnings = [
            Beginning(histories[n], self._reply(*_reply_at(turns, n)), is_greeting and n == 1)
            for n in lengths
        ]
        first = next((turn.text for turn in self._all_turns if turn.role in INSTRUCTION_ROLES), "")
        instructions = self._digest(BILLING_LINE.sub("", first))
        answered = [n for n in range(1, len(turns)) if _begins_reply(turns, n)]
        opening = turns[: answered[0] + 1] if answered else turns
        parts = [_words(part) for turn in opening for part in turn.parts if isinstance(part, str)]
        lines = [line for part in parts for line in _long_lines(part)][-MOST_LOOKUPS:]
        quotes = [self._digest("line", line) for line in lines]
        if answered:
            marks = self._reply_marks(turns[answered[-1] - 1], *_reply_at(turns, answered[-1]))
            return Traces(histories[-1], instructions, beginnings, marks, quotes=quotes)
        # A transcript that is sent to be summarised shows each call's arguments on a line.
        objects = [line[line.index("{") : line.rfind("}") + 1] for line in lines if "{" in line]
        quotes += map(self._call, objects)
        tasks = [self._digest("task", part) for part in parts[-MOST_LOOKUPS:]]
        return Traces(
            histories[-1], instructions, beginnings, [], tasks, quotes, not self._has_tools
        )

    def of_reply(self, stored: Json) -> ReplyTraces:
        """`stored` is the reply as the log keeps it."""
        answer = stored[ANSWER]
        calls = [ToolCall(one["id"], one["name"], one["arguments"]) for one in stored["tool_calls"]]
        reply = self._reply(answer, calls)
        if not self._turns or not (answer or calls):
            return ReplyTraces(reply, [])
        marks = self._reply_marks(self._turns[-1], answer, calls)
        tasks = [text.strip() for call in calls for text in _texts_of(call.arguments)]
        tasks = [task for task in tasks if len(task) >= TASK_CHARACTERS]
        marks += [self._digest("task", task) for task in tasks[:MOST_TASKS]]
        if calls and len(calls[0].arguments) >= TASK_CHARACTERS:
            marks.append(self._call(calls[0].arguments))
        if not calls and len(answer) >= SUMMARY_CHARACTERS:
            for line in _long_lines(answer)[-SUMMARY_LINES:]:
                # A line that the reply only copied can reach another request by itself.
                if not any(line in turn.text for turn in self._turns):
                    marks.append(self._digest("line", line))
        return ReplyTraces(reply, marks)

    def _call(self, arguments: str) -> int:
        return self._digest("call", "".join(arguments.split()))

    def _reply(self, text: str, calls: list[ToolCall]) -> int:
        return self._digest("".join(text.split()), *(call.name for call in calls))

    def _reply_marks(self, asked: Turn, text: str, calls: list[ToolCall]) -> list[int]:
        """A distinct reply also stands alone, since a client may rewrite what it answered."""
        reply = str(self._reply(text, calls))
        marks = [self._digest("exchange", _words(asked.text), asked.call_id, reply)]
        if calls and len(calls[0].id) >= DISTINCT_ID_CHARACTERS:
            marks.append(self._digest("id", calls[0].id))
        elif len(text.strip()) >= DISTINCT_CHARACTERS:
            marks.append(self._digest("reply", reply))
        return marks


def _reply_at(turns: list[Turn], start: int) -> tuple[str, list[ToolCall]]:
    """Empty if none begins there. Some protocols give one reply as several turns."""
    end = start
    if _begins_reply(turns, start):
        while end < len(turns) and turns[end].role == "assistant":
            end += 1
    reply = turns[start:end]
    return "".join(turn.text for turn in reply), [call for turn in reply for call in turn.calls]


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
