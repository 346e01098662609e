"""As much of a conversation as a page shows, which does not grow with the conversation."""

from dataclasses import dataclass

from ..backend.conversation.turns import Conversation, Turn
from ..backend.gateway import images

TURNS = 40
TEXT_CHARACTERS = 5000
SUMMARY_CHARACTERS = 160
# Of each turn, and of thumbnails in all.
CALLS = 8
FILES = 8
THUMBNAILS = 12
TOOL_NAMES_CHARACTERS = 4000


@dataclass(frozen=True)
class ShownTurn:
    number: int
    role: str
    summary: str
    reasoning: str
    text: str
    calls: list[str]
    thumbnails: list[str]
    unshown_images: int
    documents: list[str]
    is_cut: bool


@dataclass(frozen=True)
class Excerpt:
    tools: str
    total: int
    turns: list[ShownTurn]
    page: int = TURNS


def of(conversation: Conversation, last: int) -> Excerpt:
    """The turns up to the one numbered `last`. The newest of them get the thumbnails."""
    shown: list[ShownTurn] = []
    thumbnails = THUMBNAILS
    for number in range(last, max(0, last - TURNS), -1):
        turn = conversation.turns[number - 1]
        shown.insert(0, _shown(number, turn, thumbnails))
        thumbnails = max(0, thumbnails - len(turn.images))
    tools = ", ".join(tool.name for tool in conversation.tools)
    return Excerpt(_cut(tools, TOOL_NAMES_CHARACTERS), len(conversation.turns), shown)


def _shown(number: int, turn: Turn, thumbnails: int) -> ShownTurn:
    text, calls = turn.text, _calls(turn)
    call_characters = TEXT_CHARACTERS // max(1, min(len(calls), CALLS))
    pictures = [images.thumbnail(image.url) for image in turn.images[:thumbnails]]
    return ShownTurn(
        number=number,
        role=turn.role,
        summary=(text or ", ".join(call.name for call in turn.calls))[:SUMMARY_CHARACTERS],
        reasoning=_cut(turn.reasoning, TEXT_CHARACTERS),
        text=_cut(text, TEXT_CHARACTERS),
        calls=[_cut(call, call_characters) for call in calls[:CALLS]],
        thumbnails=[picture for picture in pictures if picture],
        unshown_images=len(turn.images) - len(pictures) + pictures.count(None),
        documents=[_cut(file.name, SUMMARY_CHARACTERS) for file in turn.documents[:FILES]],
        is_cut=max(len(text), len(turn.reasoning)) > TEXT_CHARACTERS
        or len(calls) > CALLS
        or any(len(call) > call_characters for call in calls),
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
