"""Where a trial's workers run: one at a time, alike on all sides, and clear of live traffic."""

import asyncio
import contextlib
import functools
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from ...catalog.checkpoint import Model
from ...errors import BadRequest, ConsoleError, DoesNotFit, LoadFailed
from ...home import try_lock
from ...planning import memory, split
from ...planning.launch import Launch
from ...process.activity import last_activity
from ...process.children import tail
from ...settings.schema import ModelSettings
from ...wire.messages import Message
from ...workspace import Workspace
from .. import variants
from .alignment import Alignment
from .clock import Clock
from .holds import Holds
from .measured_worker import MeasuredWorker
from .trial_room import MakeRoom, TrialRoom
from .trial_server import TrialServer

T = TypeVar("T")

QUIET_SECONDS = 1.5


class CannotStart(Exception):
    def __init__(self, reason: Message, log: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.log = log


class StartOver(Exception):
    """A default had to be switched off on all sides, so what was measured no longer compares."""


class TrialBench:
    def __init__(
        self,
        workspace: Workspace,
        model_id: str,
        make_room: MakeRoom | None = None,
    ) -> None:
        """`make_room` lets a console unload its idle models for the trial."""
        self.workspace = workspace
        self.model = self._generating(model_id)
        self.fingerprint = workspace.fingerprints.of(self.model)
        self.say: Callable[[Message], None] = lambda step: None
        # For a step that only says what is tried next, which a finished report leaves out.
        self.announce: Callable[[Message], None] = lambda step: None
        # For how far a step has come. It shows until the next, and is not kept.
        self.count: Callable[[Message], None] = lambda progress: None
        self.alignment = Alignment()
        self.clock = Clock()
        self.holds = Holds(workspace)
        # The errors and logs of workers that failed before they were sent any text of a person's.
        self.load_failures: list[str] = []
        self.has_sent_template_variables = False
        self.room = TrialRoom(workspace, make_room)
        self._has_left_this_machine = False

    def _generating(self, model_id: str) -> Model:
        model = self.workspace.catalog.usable(model_id)
        if not model.generates:
            raise BadRequest(
                Message(
                    "{model} is a model of the kind '{kind}', and a trial needs replies.",
                    model=model_id,
                    kind=Message.term(str(model.kind)),
                ),
                "model",
            )
        return model

    def _planned(self, settings: ModelSettings) -> Launch:
        model = self._generating(variants.model_of(settings, self.model.id))
        launch = self.workspace.planner.plan(model.id, variants.without_model(settings))
        self.holds.add(launch)
        return launch

    def align(self, sides: list[ModelSettings]) -> None:
        """Raises for settings that cannot run. Makes the rest as alike as their engines allow."""
        for settings in sides:
            self.alignment.add(self._planned(settings))

    def plan(self, settings: ModelSettings) -> Launch:
        return self.alignment.apply(self._planned(settings))

    @contextlib.asynccontextmanager
    async def reserved(self) -> AsyncIterator[None]:
        """Trials on one home take turns, whichever process runs them."""
        home = self.workspace.home
        with home.trial_lock.open("w") as lock:
            if not try_lock(lock):
                self.say(Message("Waiting for another trial to end"))
                while not try_lock(lock):
                    await asyncio.sleep(0.25)
            shutil.rmtree(home.trials, ignore_errors=True)  # what a killed trial left
            home.trials.mkdir()
            try:
                yield
            finally:
                shutil.rmtree(home.trials / "logits", ignore_errors=True)

    async def run(
        self, settings: ModelSettings, work: Callable[[MeasuredWorker], Awaitable[T]]
    ) -> T:
        """`work` on a fresh, warm worker. Raises `CannotStart` or `StartOver`."""
        try:
            launch = await asyncio.to_thread(self.plan, settings)
        except ConsoleError as error:
            raise self._load_failure(error.message) from error
        await self.make_copy(launch)
        return await self._undisturbed(launch, work)

    async def make_copy(self, launch: Launch) -> None:
        """Of the weights, if the launch needs one that is not there. Raises `CannotStart`."""
        copies = self.workspace.copies
        if not copies.is_missing(launch.model, launch.asked):
            return
        self.say(Message("Making the quantized copy"))
        stall_seconds = self.workspace.settings.console.stall_seconds
        try:
            await copies.make(launch.model, launch.asked, lambda *_: None, stall_seconds)
        except ConsoleError as error:
            raise self._load_failure(error.message) from error

    async def _undisturbed(
        self, launch: Launch, work: Callable[[MeasuredWorker], Awaitable[T]]
    ) -> T:
        """Live traffic comes first: it ends the worker at once, and the work is done again."""
        home = self.workspace.home
        while True:
            if last_activity(home) > time.time():
                self.say(Message("Waiting for live traffic to pause"))
            quiet_since = last_activity(home)
            while time.time() - quiet_since < QUIET_SECONDS:
                await asyncio.sleep(0.1)
                quiet_since = last_activity(home)
            attempt = asyncio.create_task(self._attempt(launch, work))
            self.clock.start()
            try:
                while not attempt.done() and last_activity(home) <= quiet_since:
                    await asyncio.wait([attempt], timeout=0.05)
            finally:
                attempt.cancel()
                try:
                    await _despite_cancellation(asyncio.wait([attempt]))
                finally:
                    self.clock.stop(counts=not attempt.cancelled())
            if not attempt.cancelled():
                return attempt.result()
            self.say(Message("Live traffic arrived, so this measurement will be taken again"))

    async def _attempt(self, launch: Launch, work: Callable[[MeasuredWorker], Awaitable[T]]) -> T:
        try:
            await self.room.make(launch)
        except DoesNotFit as error:
            raise CannotStart(error.message) from error
        if launch.machines:
            launch = await self._seated(launch)
        trials = self.workspace.home.trials
        with tempfile.TemporaryDirectory(dir=trials, ignore_cleanup_errors=True) as folder:
            limit_on = functools.partial(self.room.left_on, launch=launch)
            server = TrialServer(self.workspace, launch, Path(folder), limit_on)
            with self.room.holding(server):
                async with server.running():
                    return await self._measure(server, work)

    async def _measure(
        self, server: TrialServer, work: Callable[[MeasuredWorker], Awaitable[T]]
    ) -> T:
        measured = MeasuredWorker(server, self.room)
        sampler = asyncio.create_task(measured.keep_sampling())
        has_text = False
        try:
            try:
                await measured.load()
            except ConsoleError as error:
                raise LoadFailed(error.message) from error
            self._start_over_if_fallen_back(server.launch, measured.launch)
            if server.launch.settings.template_variables:
                has_text = self.has_sent_template_variables = True
            first_answer = await measured.warm_up()
            if first_answer.error:
                raise LoadFailed(first_answer.error)
            has_text = True
            result = await work(measured)
            await measured.settle()
            return result
        except LoadFailed as error:
            reason = self.room.explained(error.message, server)
            if has_text:
                raise CannotStart(reason, tail(server.log)) from error
            raise self._load_failure(reason, tail(server.log)) from error
        finally:
            sampler.cancel()

    def _start_over_if_fallen_back(self, planned: Launch, started: Launch) -> None:
        fallback = planned.fallback()
        if fallback and fallback.notes.items() <= started.notes.items():
            self.alignment.switched_off |= fallback.notes
            self.say(
                Message(
                    "Starting over with prefix_cache off on all sides: {engine} fails with it",
                    engine=planned.engine.name,
                )
            )
            raise StartOver

    async def _seated(self, launch: Launch) -> Launch:
        if launch.remote_machines and not self._has_left_this_machine:
            self._has_left_this_machine = True
            self.say(
                Message(
                    "Memory is measured on this machine alone, without the other machines' ranks"
                )
            )
        try:
            launch = await self.workspace.planner.seated(
                launch, lambda step, _: self.announce(step)
            )
            split.check_shares(launch, memory.limit(self.workspace.settings.console))
        except ConsoleError as error:
            raise self._load_failure(error.message) from error
        return launch

    def _load_failure(self, reason: Message, log: str = "") -> CannotStart:
        self.load_failures += [text for text in (reason, log) if text not in self.load_failures]
        return CannotStart(reason, log)


async def _despite_cancellation(cleanup: Awaitable[object]) -> None:
    task = asyncio.ensure_future(cleanup)
    try:
        await asyncio.shield(task)
    finally:
        await task
