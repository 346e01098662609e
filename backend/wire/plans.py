"""What one step of the loop does. In a group, rank 0 sends it to the others."""

from dataclasses import dataclass, field

from .requests import Detour, ReasoningMarkers, Sampling, Scoring


@dataclass(frozen=True)
class Drop:
    """Free what these sequences hold, since they have ended."""

    ids: list[int]


@dataclass(frozen=True)
class Admit:
    """Encode the prompt's images, and restore what the cache has of it."""

    id: int
    # Memory is short, so the cache allocates no rows for a long reply or for later turns.
    is_slim: bool = False


@dataclass(frozen=True)
class Prefill:
    id: int
    # The most tokens to compute.
    size: int
    # With its first token, the sequence joins the batch of this number, or else begins a new one.
    batch: int | None = None
    # Where a prompt that waits for this one parts from it, and needs a checkpoint.
    fork: int | None = None


@dataclass(frozen=True)
class Decode:
    """Advance the sequences of one batch."""

    ids: list[int]
    # Memory has run out, so each gets one more token and ends.
    is_last: bool = False
    # The longest draft that there is memory to verify. None is no limit.
    most_drafted: int | None = None


@dataclass(frozen=True)
class Preempt:
    """Free what this sequence holds. It waits to be admitted again, and goes on where it was."""

    id: int


@dataclass(frozen=True)
class Pool:
    """Embed or rerank some of a request's texts."""

    id: int


@dataclass(frozen=True)
class Rest:
    """Nothing can go on now."""


Plan = Drop | Admit | Prefill | Decode | Preempt | Pool | Rest


@dataclass(frozen=True)
class Reasoning:
    markers: ReasoningMarkers
    # The tokens of each of the markers' closings.
    closings: list[list[int]]
    # The prompt has opened it.
    is_open: bool


@dataclass(frozen=True)
class Prompt:
    """A request that is ready for the model: all that a rank needs of it."""

    ids: list[int]
    key_id: str = ""
    max_tokens: int = 1
    sampling: Sampling = field(default_factory=Sampling)
    reasoning: Reasoning | None = None
    thinking_budget: int | None = None
    detour: Detour | None = None
    has_grammar: bool = False
    # Its last tokens that the next prompt will not repeat, before which a checkpoint is taken.
    passing_tokens: int = 0
    ends_with_user: bool = False
    # With images: the text and the data URIs that the processor is given.
    text: str = ""
    images: list[str] = field(default_factory=list)
    # The reply so far, if it was preempted. These tokens are prefilled too.
    written: list[int] = field(default_factory=list)
    # It is the start of a prompt that has yet to come, and gets no reply.
    is_ahead: bool = False
    scoring: Scoring | None = None
    # If its own tokens get logprobs: how many, after the first, have had them.
    scored_tokens: int | None = None
    # They end its reply, beside the model's own.
    end_tokens: list[int] = field(default_factory=list)

    @property
    def all_ids(self) -> list[int]:
        return self.ids + self.written


@dataclass(frozen=True)
class SharedPlan:
    plan: Plan
    # For `Admit`.
    prompt: Prompt | None
    # The other ranks drop entries from their caches in RAM until they hold no more than rank 0's.
    cache_bytes: int
