"""What differs from one family of models to the next."""

from dataclasses import dataclass, field

from ..calls.formats import CallFormat
from ..turns import Json


@dataclass(frozen=True, kw_only=True)
class Reasoning:
    open: str
    close: str
    # What the model writes after `open`, before its first word.
    after_open: str = "\n"
    # The markers are control tokens, which mean the same anywhere in a reply. Tags such as
    # <think> are also ordinary text, and open reasoning only at the start.
    in_channels: bool = False
    # The model reasons even with thinking off.
    always: bool = False
    # A pattern for other control text, which is no part of the answer, and one for its beginning.
    headers: str | None = None
    unfinished_header: str | None = None
    # What comes between `close` and the next message, and the ways to begin an answer.
    after_close: str = ""
    answer_headers: tuple[str, ...] = ("",)


THINK_TAGS = Reasoning(open="<think>", close="</think>")


@dataclass(frozen=True, kw_only=True, eq=False)
class Family:
    name: str
    # Patterns that its chat templates all match. Of the families that match, the highest rank wins.
    marks: tuple[str, ...]
    rank: int = 2
    # The engine's name for its call format, which identifies a model that has no template.
    engine_parser: str | None = None
    # The format that it was trained on, then any that it is known to slip into.
    calls: tuple[CallFormat, ...]
    reasoning: Reasoning = THINK_TAGS
    # A control token that its template refuses to find in an earlier reply.
    reserved: str | None = None
    # The values of `reasoning_effort` that it knows, if its template prints any value unchecked.
    efforts: tuple[str, ...] = ()
    # The template's variables that turn thinking on, besides `enable_thinking`.
    thinking_variables: Json = field(default_factory=dict)


# A model that calls no tools, and may reason between tags.
PLAIN = Family(name="plain", marks=(), calls=())
