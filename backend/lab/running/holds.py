"""Keeps what a trial needs from being removed, by any process, while the trial waits or runs."""

import contextlib
import functools
import threading
from collections.abc import Callable
from pathlib import Path

from ...catalog import in_use
from ...catalog.checkpoint import Model
from ...errors import Conflict
from ...planning.launch import Launch
from ...wire.messages import Message
from ...workspace import Workspace

Hold = Callable[[], contextlib.AbstractContextManager[object] | None]


class Holds:
    """Until `take`, it only notes what is needed: a plan is also made just to estimate its time."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        # By kind and name.
        self._needed: dict[tuple[str, str], Hold] = {}
        self._taken: contextlib.ExitStack | None = None
        self._lock = threading.Lock()

    def add(self, launch: Launch) -> None:
        engines, machines = self._workspace.engines, self._workspace.machines
        self._add("engine", launch.engine.name, functools.partial(engines.hold, launch.engine))
        for machine in launch.machines:
            self._add("machine", machine.name, functools.partial(machines.hold, machine))
        self.add_model(launch.model)
        if launch.drafter:
            self.add_model(launch.drafter)
        if launch.adapter:
            self._add_folder(str(launch.asked.adapter), launch.adapter.file.parent)

    def add_model(self, model: Model) -> None:
        self._add_folder(model.id, model.path)

    def _add_folder(self, name: str, folder: Path) -> None:
        # The console deletes no others.
        if folder.is_relative_to(self._workspace.home.models):
            self._add("model", name, functools.partial(in_use.held, folder))

    def _add(self, kind: str, name: str, hold: Hold) -> None:
        with self._lock:
            if (kind, name) in self._needed:
                return
            if self._taken:
                _enter(self._taken, name, hold)
            self._needed[kind, name] = hold

    def take(self) -> None:
        """Holds all that is needed, and whatever is added later, until `release`."""
        with self._lock, contextlib.ExitStack() as taken:
            for (_, name), hold in self._needed.items():
                _enter(taken, name, hold)
            self._taken = taken.pop_all()

    def release(self) -> None:
        with self._lock:
            if self._taken:
                self._taken.close()
            self._taken = None


def _enter(taken: contextlib.ExitStack, name: str, hold: Hold) -> None:
    try:
        taken.enter_context(hold() or contextlib.nullcontext())
    except FileNotFoundError as error:
        raise Conflict(Message("{name} has just been removed.", name=name)) from error
