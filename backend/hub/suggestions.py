"""A few models for this machine and a purpose, from the list in suggestions.toml. It needs no network."""

import datetime
import functools
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..catalog.checkpoint import Kind, Model
from ..catalog.files import read_json
from ..planning import memory
from ..settings.saved import DEFAULTS
from ..wire.messages import Message
from . import sizing

Purpose = Literal["agent", "chat", "vision", "embedding"]

FOLDER = Path(__file__).parent
# An agent's instructions and tools alone can take 20,000 tokens.
LEAST_CONTEXT: dict[Purpose, int] = {
    "agent": 40_000,
    "chat": 8_000,
    "vision": 8_000,
    "embedding": 1,
}
MOST_SUGGESTIONS = 5
NONE_FITS = Message(
    "None of the suggested models fits the memory limit for this purpose. "
    "Raise memory_limit_gb, or search for a smaller model."
)


@dataclass(frozen=True)
class Entry:
    """The top of suggestions.toml explains the fields."""

    id: str
    config: str
    page: str
    kind: Kind
    purposes: list[Purpose]
    size_bytes: int
    why: str
    half_precision_bytes: int = 0
    needs_gpu: bool = False
    max_tokens: int | None = None

    def as_model(self) -> Model:
        return Model(
            self.id,
            Path(self.id),
            "",
            kind=self.kind,
            size_bytes=self.size_bytes,
            half_precision_bytes=self.half_precision_bytes,
            config=read_json(FOLDER / "configs" / f"{self.config}.json"),
        )


@dataclass(frozen=True)
class Suggestion:
    id: str
    size_bytes: int
    context_tokens: int
    why: Message
    # The publisher's page.
    page: str


@functools.cache
def _list() -> dict[str, Any]:
    return tomllib.loads((FOLDER / "suggestions.toml").read_text("utf-8"))


def entries() -> list[Entry]:
    return [Entry(**values) for values in _list()["models"]]


def checked_on() -> datetime.date:
    date: datetime.date = _list()["checked"]
    return date


@functools.lru_cache(maxsize=16)
def suggest(purpose: Purpose, limit: int) -> tuple[Suggestion, ...]:
    """The first few that fit under the limit, and always the last, which is the smallest."""
    fitting = []
    for entry in entries():
        if purpose not in entry.purposes or (entry.needs_gpu and not memory.ON_MACOS):
            continue
        tokens = sizing.context_that_fits(entry.as_model(), DEFAULTS, limit) or 0
        tokens = min(tokens, entry.max_tokens or tokens)
        if tokens >= LEAST_CONTEXT[purpose]:
            why = Message.term(entry.why)
            fitting.append(Suggestion(entry.id, entry.size_bytes, tokens, why, entry.page))
    del fitting[MOST_SUGGESTIONS - 1 : -1]
    return tuple(fitting)
