"""A worker that runs the step loop. Its requests and their events travel on its own channel."""

import asyncio
import collections
import contextlib
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import wire
from ..errors import LoadFailed
from ..home import Home
from ..portable.blas import installed_blas
from ..process.children import Child, clean_environment
from ..process.stalls import Signs
from ..wire.memory import CacheShed, ShedCache
from ..wire.messages import Message
from ..wire.speech import Transcribed
from .worker import CLEAR_SECONDS, Worker

# How long a request's last event may take to arrive after it was cancelled.
LAST_EVENT_SECONDS = 1
# How long a stop waits for the last turn to reach the SSD.
LAST_WRITES_SECONDS = 2
PROGRESS = (
    wire.Prefilled,
    wire.Recomputed,
    wire.Decoded,
    wire.Embedded,
    wire.Reranked,
    Transcribed,
)


async def spawn(python: str, home: Home, log: Path) -> Child:
    arguments = ["serve", str(home.native), installed_blas()]
    return await Child.start(python, arguments, log, clean_environment())


class LoopWorker(Worker):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.request_ids = itertools.count(1)
        # For each open request. None says that the worker has ended.
        self._events: dict[int, asyncio.Queue[wire.RequestEvent | None]] = {}
        self._reported: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._cache_cleared = asyncio.Event()
        # One for each `ShedCache` that it has yet to answer.
        self._sheds: collections.deque[asyncio.Future[int]] = collections.deque()

    async def _start(self, home: Home) -> None:
        await self._start_processes(home)
        self.ended.add_done_callback(self._end_requests)
        await self._until(self._reported)

    async def _start_processes(self, home: Home) -> None:
        if self.child:
            self.child.log = self.child.log.rename(self.log)
        else:
            self.child = await spawn(self.launch.engine.python, home, self.log)
        self.child.on_event = self._receive
        self.child.send(self.launch.worker_config(self._cache_root, self._console_settings))

    async def _until(self, step: asyncio.Future[Any]) -> None:
        await asyncio.wait([step, self.ended], return_when=asyncio.FIRST_COMPLETED)
        if self.ended.done():
            raise LoadFailed(self.death())

    async def stop(self) -> None:
        try:
            if self.launch.settings.ssd_cache and not self.stop_reason:
                await self._clear_cache(wire.ClearCache(), LAST_WRITES_SECONDS)
        finally:
            await super().stop()

    def _signs(self) -> Signs:
        if self._is_ready:
            return Signs.of(self.pids(), activity=self.status)
        return super()._signs()

    def tell(self, command: wire.Command) -> None:
        if self.child:
            self.child.send(command)

    async def clear_ram_cache(self) -> None:
        await self._clear_cache(wire.ClearCache(), CLEAR_SECONDS)

    async def _clear_cache(self, command: wire.ClearCache, patience: float) -> None:
        """A worker that is gone has no cache, and one that hangs must hold up no one."""
        if self.is_serving:
            self._cache_cleared.clear()
            self.tell(command)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._cache_cleared.wait(), patience)

    async def shed_ram_cache(self, command: ShedCache) -> int | None:
        """The bytes that it has freed, or None if it has not answered. It does so between two steps."""
        answer: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._sheds.append(answer)
        self.tell(command)
        await asyncio.wait(
            [answer, self.ended], timeout=CLEAR_SECONDS, return_when=asyncio.FIRST_COMPLETED
        )
        return answer.result() if answer.done() else None

    async def run(
        self, request_id: int, line: bytes, listener: Callable[[wire.RequestEvent], bool]
    ) -> wire.RequestSummary | None:
        """Send an encoded request, and pass on its events until it ends or `listener` returns True.

        If it is left early, the request is cancelled, and `listener` still hears its `Ended`.
        """
        assert self.child
        events = self._events[request_id] = asyncio.Queue()
        if self.ended.done():
            events.put_nowait(None)
        self.child.write(line)
        event: wire.RequestEvent | None = wire.RequestEvent(request_id)
        try:
            while event := await events.get():
                is_satisfied = listener(event)
                if isinstance(event, wire.Ended):
                    return event.summary
                if is_satisfied:
                    return None
            raise await self.explain(Message("the stream ended before the reply did"))
        finally:
            try:
                if event and not isinstance(event, wire.Ended):
                    await self._cancel(request_id, listener)
            finally:
                del self._events[request_id]

    async def _cancel(self, request_id: int, listener: Callable[[wire.RequestEvent], bool]) -> None:
        assert self.child
        self.child.send(wire.Cancel(request_id))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LAST_EVENT_SECONDS):
                while event := await self._events[request_id].get():
                    if isinstance(event, wire.Ended):
                        listener(event)
                        return

    def _end_requests(self, _: object) -> None:
        for events in self._events.values():
            events.put_nowait(None)

    def _receive(self, event: wire.Event) -> None:
        if isinstance(event, PROGRESS):
            self.stalls.advanced()
        match event:
            case wire.RequestEvent():
                if event.request_id in self._events:
                    self._events[event.request_id].put_nowait(event)
                return
            case wire.Report():
                self.report = event
                self._reported.set_result(None)
            case wire.CacheCleared():
                self._cache_cleared.set()
            case CacheShed():
                self._sheds.popleft().set_result(event.freed_bytes)
        super()._receive(event)
