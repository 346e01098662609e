"""Where a trial's workers run: one at a time, alike on all sides, and clear of live traffic."""

import asyncio
import contextlib
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from .. import units
from ..activity import last_activity
from ..errors import BadRequest, ConsoleError, InvalidSetting, LoadFailed
from ..home import try_lock
from ..processes import tail
from ..settings import fit
from ..settings.schema import ModelSettings
from ..supervisor import memory
from ..supervisor.launch import Launch
from ..supervisor.worker import Worker
from ..workspace import Workspace
from .session import Session

T = TypeVar("T")

SAMPLE_SECONDS = 0.025
QUIET_SECONDS = 1.5


class CannotStart(Exception):
    def __init__(self, reason: str, log: str = "") -> None:
        super().__init__(reason)
        self.log = log


class StartOver(Exception):
    """A default had to be switched off on all sides, so what was measured no longer compares."""


async def _no_room_to_make(launch: Launch) -> None:
    pass


class Bench:
    def __init__(
        self,
        workspace: Workspace,
        model_id: str,
        make_room: Callable[[Launch], Awaitable[None]] = _no_room_to_make,
    ) -> None:
        """`make_room` lets a console unload its idle models for the trial."""
        self.workspace = workspace
        self.model = workspace.catalog.usable(model_id)
        if self.model.kind == "embedding":
            raise BadRequest(
                f"{model_id} is an embedding model, and a trial needs replies.", "model"
            )
        self.say: Callable[[str], None] = lambda step: None
        # The defaults that are off on all sides, each with its reason.
        self.switched_off: dict[str, str] = {}
        self._corrections = True
        self._make_room = make_room

    def align(self, sides: list[ModelSettings]) -> None:
        """Raises for settings that cannot run. Makes the rest as alike as their engines allow."""
        for settings in sides:
            launch = self.workspace.planner.plan(self.model.id, settings)
            if launch.engine.kind != "command":  # which has its own options, not ours
                self.switched_off |= launch.notes
                self._corrections &= launch.corrections

    def plan(self, settings: ModelSettings) -> Launch:
        launch = self.workspace.planner.plan(self.model.id, settings)
        if launch.engine.kind == "command":
            return launch
        launch = launch.without(self.switched_off)
        if launch.corrections and not self._corrections:
            bare = replace(launch.engine, packages={})  # of no version that they fit
            with contextlib.suppress(InvalidSetting):  # then a setting needs them, on this side
                fit.unsupported_defaults(launch.settings, bare)
                return replace(launch, corrections=False)
        return launch

    @contextlib.asynccontextmanager
    async def reserved(self) -> AsyncIterator[None]:
        """Trials on one home take turns, whichever process runs them."""
        home = self.workspace.home
        with (home.root / "trial.lock").open("w") as lock:
            if not try_lock(lock):
                self.say("Waiting for another trial to end")
                while not try_lock(lock):
                    await asyncio.sleep(0.25)
            shutil.rmtree(home.trials, ignore_errors=True)  # what a killed trial left
            home.trials.mkdir()
            yield

    async def run(self, settings: ModelSettings, work: Callable[[Session], Awaitable[T]]) -> T:
        """`work` on a fresh, warm worker. Raises `CannotStart` or `StartOver`."""
        try:
            launch = await asyncio.to_thread(self.plan, settings)
            if self.workspace.copies.is_missing(launch.model, settings):
                self.say("Making the quantized copy")
                await self.workspace.copies.make(launch.model, settings, lambda *_: None)
        except ConsoleError as error:
            raise CannotStart(error.message) from error
        try:
            return await self._undisturbed(launch, work)
        except CannotStart as failure:
            if (fallback := launch.fallback()) is None:
                raise
            try:
                await self._undisturbed(fallback, lambda session: asyncio.sleep(0))
            except CannotStart:
                raise failure from None
            self.switched_off |= fallback.notes
            self.say(
                f"Starting over with prefix_cache off on all sides: {launch.engine.name} fails with it"
            )
            raise StartOver from failure

    async def _undisturbed(self, launch: Launch, work: Callable[[Session], Awaitable[T]]) -> T:
        """Live traffic comes first: it ends the worker at once, and the work is done again."""
        home = self.workspace.home
        while True:
            if last_activity(home) > time.time():
                self.say("Waiting for live traffic to pause")
            while time.time() - (quiet_since := last_activity(home)) < QUIET_SECONDS:
                await asyncio.sleep(0.1)
            attempt = asyncio.create_task(self._attempt(launch, work))
            try:
                while not attempt.done() and last_activity(home) <= quiet_since:
                    await asyncio.wait([attempt], timeout=0.05)
            finally:
                attempt.cancel()
                await asyncio.wait([attempt])
            if not attempt.cancelled():
                return attempt.result()
            self.say("Live traffic arrived, so this measurement will be taken again")

    async def _attempt(self, launch: Launch, work: Callable[[Session], Awaitable[T]]) -> T:
        workspace = self.workspace
        room = await self._room(launch)
        with tempfile.TemporaryDirectory(
            dir=workspace.home.trials, ignore_cleanup_errors=True
        ) as name:
            folder = Path(name)
            worker = Worker(launch, folder / "log", folder / "cache", workspace.settings.console)
            session = Session(worker, folder / "cache")
            sampler = asyncio.create_task(_sample(session, room))
            try:
                await worker.start(workspace.home, workspace.engines)
                if error := (await session.warm_up()).error:
                    raise LoadFailed(error)
                result = await work(session)
                if worker.stop_reason:
                    raise LoadFailed(worker.stop_reason)
                return result
            except LoadFailed as error:
                raise CannotStart(error.message, tail(worker.log)) from error
            finally:
                sampler.cancel()
                await _to_the_end(worker.stop())

    async def _room(self, launch: Launch) -> int:
        """The memory that the limit leaves beside a running console's workers."""
        with contextlib.suppress(ConsoleError):  # refused below, with the same numbers
            await self._make_room(launch)
        console = self.workspace.home.console_pid()
        held = (console and memory.of_processes(memory.descendants(console))) or 0
        limit = memory.limit(self.workspace.settings.console)
        if launch.estimate() > limit - held:
            raise CannotStart(
                f"It needs about {units.size(launch.estimate())}; the memory limit is "
                f"{units.size(limit)}, and loaded models hold {units.size(held)} of it."
            )
        return limit - held


async def _sample(session: Session, room: int) -> None:
    worker = session.worker
    while (held := session.sample() or 0) <= room:
        await asyncio.sleep(SAMPLE_SECONDS)
    worker.stop_reason = (
        f"It was stopped at {units.size(held)}, over the {units.size(room)} that the memory "
        "limit leaves."
    )
    assert worker.child
    await worker.child.stop()


async def _to_the_end(cleanup: Awaitable[None]) -> None:
    task = asyncio.ensure_future(cleanup)
    try:
        await asyncio.shield(task)
    finally:
        await task
