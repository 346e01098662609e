"""What the jobs that talk to the Hugging Face Hub answer. A size is None where the Hub does not say."""

from dataclasses import dataclass

from .messages import Message


class HubAnswer:
    """Each job ends with one."""


@dataclass(frozen=True)
class ModelFiles(HubAnswer):
    total_bytes: int


@dataclass(frozen=True)
class Outlined(HubAnswer):
    total_bytes: int | None = None
    weights_bytes: int = 0
    # What doubles when the model runs in float32.
    half_precision_bytes: int | None = None
    is_gated: bool = False
    # Why it cannot be downloaded. No outline has been written then.
    problem: Message | None = None


@dataclass(frozen=True)
class Match:
    id: str
    downloads: int | None
    is_mlx: bool
    has_weights: bool
    total_bytes: int | None
    half_precision_bytes: int | None


@dataclass(frozen=True)
class Matches(HubAnswer):
    models: list[Match]


@dataclass(frozen=True)
class HubFailed(HubAnswer):
    message: Message
    is_unknown_model: bool = False
