"""What every addition to the engine builds on."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .channel import Channel, Message

# The additions reach into this version's internals.
PINNED_VERSION = "0.8.6"

Function = Callable[..., Any]


class Unavailable(Exception):
    """An addition does not fit this engine, model or machine. The message says why."""


@dataclass
class Setup:
    """The console's instructions, and what the additions report back."""

    config: Message
    channel: Channel
    notes: dict[str, str] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    gauges: dict[str, Callable[[], Any]] = field(default_factory=dict)
    listeners: list[Callable[[Message], object]] = field(default_factory=list)

    @property
    def settings(self) -> Message:
        settings: Message = self.config["settings"]
        return settings


def wrap(owner: Any, name: str) -> Callable[[Function], Function]:
    """Route `owner.name` through the decorated function, which gets the original first."""
    original = getattr(owner, name)

    def decorate(replacement: Function) -> Function:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, call)
        return replacement

    return decorate
