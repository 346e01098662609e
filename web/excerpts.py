"""As much of a conversation as a page shows, which does not grow with the conversation."""

import json
from dataclasses import dataclass, field

from ..backend.conversation.turns import INSTRUCTION_ROLES, REMINDER, Conversation, Tool, Turn
from ..backend.gateway import images

TURNS = 40
NEW_TURNS = 12
TEXT_CHARACTERS = 5000
SUMMARY_CHARACTERS = 160
# Of each turn, and of thumbnails in all.
CALLS = 32
FILES = 8
THUMBNAILS = 12
TOOLS = 200
# Shared among the tools' descriptions and parameters.
TOOLS_CHARACTERS = 100_000


@dataclass
class ShownCall:
    id: str
    text: str
    result: "ShownTurn | None" = None


@dataclass(frozen=True)
class ShownTurn:
    number: int
    role: str
    summary: str
    reasoning: str
    text: str
    calls: list[ShownCall]
    thumbnails: list[str]
    unshown_images: int
    documents: list[str]
    is_cut: bool
    call_id: str = ""


@dataclass(frozen=True)
class ShownTool:
    name: str
    description: str
    parameters: str


@dataclass(frozen=True)
class Excerpt:
    tools: list[ShownTool]
    tool_count: int
    # What the request adds, with the calls that it answers.
    new: list[ShownTurn]
    total: int
    earlier_count: int
    # The earlier turns from `first` to `last`.
    earlier: list[ShownTurn] = field(default_factory=list)
    first: int = 0
    last: int = 0
    page: int = TURNS
    suffix: str = ""
    is_suffix_cut: bool = False


def of(conversation: Conversation, last: int) -> Excerpt:
    """With the earlier turns up to the one numbered `last`; 0 is the latest of them."""
    turns = conversation.turns
    count = _earlier_count(conversation)
    last = min(last or count, count)
    first = max(1, last - TURNS + 1)
    while 1 < first < last and turns[first - 1].role == "tool" and last - first < TURNS + CALLS:
        first -= 1  # so that no result is parted from its call
    budget = _Thumbnails()
    new = _shown_range(turns, count + 1, len(turns), budget)
    tools = conversation.tools[:TOOLS]
    characters = min(TEXT_CHARACTERS, TOOLS_CHARACTERS // max(1, 2 * len(tools)))
    suffix = conversation.suffix or ""
    return Excerpt(
        tools=[_tool(tool, characters) for tool in tools],
        tool_count=len(conversation.tools),
        new=new,
        total=len(turns),
        earlier_count=count,
        earlier=_shown_range(turns, first, last, budget),
        first=first,
        last=last,
        suffix=suffix[:TEXT_CHARACTERS],
        is_suffix_cut=len(suffix) > TEXT_CHARACTERS,
    )


def _earlier_count(conversation: Conversation) -> int:
    turns = conversation.turns
    count = min(len(turns) - len(conversation.latest()), len(turns) - 1)
    while count > 0 and turns[count - 1].calls:
        count -= 1
    while count < len(turns) - 1 and turns[count].role in INSTRUCTION_ROLES:
        count += 1
    results = min(CALLS, sum(len(turn.calls) for turn in turns[max(0, count) :]))
    return max(0, count, len(turns) - NEW_TURNS - results)


class _Thumbnails:
    def __init__(self) -> None:
        self._left = THUMBNAILS

    def of(self, turn: Turn) -> list[str]:
        chosen = turn.images[: self._left]
        self._left -= len(chosen)
        return list(filter(None, (images.thumbnail(image.url) for image in chosen)))


def _shown_range(turns: list[Turn], first: int, last: int, budget: _Thumbnails) -> list[ShownTurn]:
    """The newest get the thumbnails. Each result goes under its call."""
    every = [_shown(n, turns[n - 1], budget) for n in range(last, first - 1, -1)][::-1]
    shown: list[ShownTurn] = []
    waiting: list[ShownCall] = []
    for turn in every:
        waiting += turn.calls
        call = next((one for one in reversed(waiting) if one.id and one.id == turn.call_id), None)
        if turn.role == "tool" and not turn.call_id and waiting:
            call = waiting[0]
        if call:
            call.result = turn
            waiting.remove(call)
        else:
            shown.append(turn)
    return shown


def _shown(number: int, turn: Turn, budget: _Thumbnails) -> ShownTurn:
    text, calls, pictures = turn.text, _calls(turn), budget.of(turn)
    call_characters = TEXT_CHARACTERS // max(1, min(len(calls), CALLS))
    said = REMINDER.sub("", text).strip() or text
    return ShownTurn(
        number=number,
        role=turn.role,
        summary=(said or ", ".join(calls[:CALLS]))[:SUMMARY_CHARACTERS],
        reasoning=_cut(turn.reasoning, TEXT_CHARACTERS),
        text=_cut(text, TEXT_CHARACTERS),
        calls=[
            ShownCall(call.id, _cut(written, call_characters))
            for call, written in zip(turn.calls[:CALLS], calls, strict=False)
        ],
        thumbnails=pictures,
        unshown_images=len(turn.images) - len(pictures),
        documents=[_cut(file.name, SUMMARY_CHARACTERS) for file in turn.documents[:FILES]],
        is_cut=max(len(text), len(turn.reasoning)) > TEXT_CHARACTERS
        or len(calls) > CALLS
        or any(len(call) > call_characters for call in calls),
        call_id=turn.call_id,
    )


def _tool(tool: Tool, characters: int) -> ShownTool:
    parameters = json.dumps(tool.parameters, ensure_ascii=False) if tool.parameters else ""
    return ShownTool(
        _cut(tool.name, SUMMARY_CHARACTERS),
        _cut(tool.description or "", characters),
        _cut(parameters, characters),
    )


def _calls(turn: Turn) -> list[str]:
    return [f"{call.name}({call.arguments})" for call in turn.calls]


def _cut(text: str, most: int) -> str:
    """Both ends are kept: a question often follows a long quotation."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} […] {text[-(most // 2) :]}"


def whole_text(turn: Turn) -> str:
    return "\n\n".join(filter(None, [turn.reasoning, turn.text, *_calls(turn)]))
