"""What the console and a worker tell each other about memory. All sizes are the process's, in bytes."""

import enum
from dataclasses import dataclass, field

from .costs import FILE_BYTES, Costs, Reading
from .messages import Message

# On macOS, freed memory stays in a process's footprint for up to half a second.
SETTLE_SECONDS = 0.75
FILE_SHARE = 1 / 32
LEAST_FILE_BYTES = 2 << 20


@dataclass(frozen=True)
class Allowance:
    """From the console, whenever it changes. A worker that has had none has no limit."""

    ceiling: int
    # None for a model that does not generate.
    costs: Costs | None
    # With all the room that the console could make: the ceiling, the longest prompt that is
    # forecast to fit, and the shortest that surely does not.
    highest: int
    longest: int
    refused_from: int
    # Another worker is waiting for room, so this one must ask before it starts on a prompt.
    holds_back: bool = False
    # It is to be unloaded for another worker's sake, and hands back its unfinished requests.
    gives_way: bool = False
    # The latest `Needs.question` for which all has been done that can be, and what was done.
    answered: int = 0
    notes: list[Message] = field(default_factory=list)
    # That was less than it asked for, so asking again would not help.
    is_final: bool = True

    def file_bytes(self) -> int:
        """The largest file for the SSD cache, so that one can be read beside the longest prompt."""
        assert self.costs
        room = self.ceiling - self.costs.rates.loaded
        return int(min(FILE_BYTES, max(LEAST_FILE_BYTES, FILE_SHARE * room)))


@dataclass(frozen=True)
class ShedCache:
    """Free so many bytes of the caches in RAM. The answer is `CacheShed`."""

    size: int
    # The latest conversation stays.
    only_surplus: bool = False


@dataclass(frozen=True)
class CacheShed:
    freed_bytes: int


@dataclass(frozen=True)
class Pause:
    """Preempt all running sequences, so that another worker can have their memory."""


class Progress(enum.IntEnum):
    """Of workers that wait for room, the one that is furthest goes first."""

    NONE = 0
    PREFILL = 1
    DECODE = 2


@dataclass(frozen=True)
class Needs:
    """From a worker, whenever it changes. It measures by MLX's counters, which are never late."""

    held: int = 0
    # What it holds with no request and empty caches.
    loaded: int = 0
    # What it could drop, and the part of that which gives way even to another request's speed.
    cache: int = 0
    surplus_cache: int = 0
    # The highest that its running requests are expected to take it.
    claim: int = 0
    # The ceiling that a request needs to go on, or to run at full speed.
    wanted: int = 0
    # Not 0 if the worker does nothing until it has an answer. Each question has a higher number.
    question: int = 0
    # The `Progress` of its furthest sequence.
    progress: int = 0


@dataclass(frozen=True)
class Measured:
    # Each `peak_bytes` is counted from what the loaded model holds.
    readings: list[Reading]
