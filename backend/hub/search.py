"""Search the Hub by words, and say whether each model that is found fits."""

from dataclasses import dataclass
from pathlib import Path

from ..catalog import downloads
from ..catalog.checkpoint import Model
from ..errors import BadRequest
from ..planning import memory
from ..settings.saved import DEFAULTS
from ..settings.schema import ConsoleSettings
from ..wire.hub import Match, Matches
from ..wire.messages import Message
from . import sizing

MOST_CHARACTERS = 200


@dataclass(frozen=True)
class Found:
    id: str
    # None if the Hub does not say, or if the model has no weights that MLX reads.
    size_bytes: int | None
    # Whether its weights load under the memory limit. None if their size is unknown.
    fits: bool | None
    downloads: int | None
    is_mlx: bool
    has_weights: bool


async def search(text: str, settings: ConsoleSettings) -> list[Found]:
    """MLX conversions come first, then other models that MLX reads, each by its downloads."""
    words = " ".join(text.split())
    if not words or len(words) > MOST_CHARACTERS or not words.isprintable():
        raise BadRequest(
            Message(
                "Search by words of a model's name, in up to {count} printable characters.",
                count=MOST_CHARACTERS,
            ),
            "words",
        )
    answer = await downloads.ask_hub(["search", words], Matches, settings.stall_seconds)
    found = [_judge(match, memory.limit(settings)) for match in answer.models]
    return sorted(
        found, key=lambda one: (not one.has_weights, not one.is_mlx, -(one.downloads or 0))
    )


def _judge(match: Match, limit: int) -> Found:
    fits = None
    if not match.has_weights:
        fits = False
    elif match.total_bytes is not None:
        model = Model(
            match.id,
            Path(match.id),
            "",
            size_bytes=match.total_bytes,
            half_precision_bytes=match.half_precision_bytes or 0,
        )
        fits = sizing.loaded_bytes(model, DEFAULTS) <= limit
    return Found(
        match.id, match.total_bytes, fits, match.downloads, match.is_mlx, match.has_weights
    )
