"""What the console and a worker tell each other about memory. All sizes are the process's, in bytes."""

from dataclasses import dataclass, field

from ..messages import Message
from .costs import Costs, Reading


@dataclass(frozen=True)
class Allowance:
    """From the console, whenever it changes. A worker that has none, as in a trial, has no limit."""

    ceiling: int
    costs: Costs
    # With all the room that the console could make: the longest prompt that is forecast to fit,
    # and the shortest that surely does not.
    longest: int
    hopeless: int
    # Another worker is waiting for room, so this one must ask before it starts on a prompt.
    holds_back: bool = False
    # It is to be unloaded for another worker's sake, and hands back its unfinished prompts.
    gives_way: bool = False
    # The latest `Needs.question` for which all has been done that can be, and what was done.
    answered: int = 0
    notes: list[Message] = field(default_factory=list)


@dataclass(frozen=True)
class ShedCache:
    """Drop the cache in RAM. The answer is `CacheShed`."""


@dataclass(frozen=True)
class CacheShed:
    pass


@dataclass(frozen=True)
class Needs:
    """From a worker, whenever it changes."""

    # The highest that its running requests are expected to take it.
    claim: int = 0
    # The ceiling that a waiting request needs.
    wanted: int = 0
    # Not 0 if the worker does nothing until it has an answer. Each question has a higher number.
    question: int = 0


@dataclass(frozen=True)
class Measured:
    readings: list[Reading]
