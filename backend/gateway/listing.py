"""The models as a client is told of them: in the order in which it should offer them."""

import os
import re
from dataclasses import dataclass

from ..catalog.checkpoint import Model
from ..conversation import families
from ..conversation.families.family import PLAIN
from ..settings.saved import SavedSettings
from ..settings.schema import BUILTIN_ENGINE
from ..supervisor.supervisor import Supervisor
from .names import Names

SHOWS_CALLS = re.compile(r"\btool_calls\b")
THINKING_SWITCH = re.compile(r"\b(enable_thinking|reasoning_effort)\b")


@dataclass(frozen=True)
class Listed:
    # An id, an alias or ID:profile.
    name: str
    model: Model
    is_loaded: bool
    context_length: int | None
    max_tokens: int | None
    calls_tools: bool
    thinks: bool
    # When its files last changed, in Unix time. 0 for an attached server's.
    changed_at: int

    @property
    def takes_images(self) -> bool:
        return self.model.kind == "vision"


class Listing:
    """It reads the disk, and loads no model."""

    def __init__(self, names: Names, settings: SavedSettings, supervisor: Supervisor) -> None:
        self._names = names
        self._settings = settings
        self._supervisor = supervisor

    def all(self) -> list[Listed]:
        """Many clients choose the first: a model that chats, and the loaded one that was used last."""
        listed = [self.one(name, model) for name, model in self._names.served().items()]
        return sorted(listed, key=self._rank)

    def _rank(self, listed: Listed) -> tuple[bool, bool, float]:
        slot = self._supervisor.slots.get(listed.model.id)
        used_at = slot.used_at if slot and listed.is_loaded else 0
        return not listed.model.chats, not listed.is_loaded, -used_at

    def one(self, name: str, model: Model) -> Listed:
        settings = self._settings.of(model.id)
        profile = settings.profiles.get(name.rpartition(":")[2], {}) if name != model.id else {}
        slot = self._supervisor.slots.get(model.id)
        run = slot.run if slot else None
        template = model.chat_template if model.chats else ""
        family = families.recognise(template) or PLAIN
        calls_tools = model.calls_tools
        if run and run.worker.is_serving and run.worker.launch.runs_loop:
            family = run.worker.dialect.family
            calls_tools = not run.worker.dialect.lacks_call_format
        elif model.is_attached and not template:  # only its server knows
            calls_tools = True
        elif model.is_attached or settings.engine != BUILTIN_ENGINE:  # it has parsers of its own
            calls_tools = calls_tools or bool(SHOWS_CALLS.search(template))
        thinks = family.reasoning.open in template or bool(THINKING_SWITCH.search(template))
        return Listed(
            name=name,
            model=model,
            is_loaded=run is not None,
            context_length=settings.context_length or model.context_length,
            max_tokens=settings.under_profile(profile).max_tokens,
            calls_tools=model.chats and calls_tools,
            thinks=model.chats and (thinks or family.reasoning.always),
            changed_at=_changed_at(model),
        )


def _changed_at(model: Model) -> int:
    if model.is_attached:
        return 0
    try:
        return int(os.path.getmtime(model.path))
    except OSError:  # a loaded model answers even if its folder has gone
        return 0
