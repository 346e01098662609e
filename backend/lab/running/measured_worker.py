"""Replay requests on one fresh worker, measured from outside so that any engine can be."""

import asyncio
import itertools
import shutil
import time

from ... import wire
from ...conversation.reply import Reply
from ...errors import LoadFailed
from ...gateway import attachments, engine_request, upstream
from ...gateway.reply_reader import ReplyReader
from ...planning.launch import Launch
from ...supervisor.run import LiveRun
from ...supervisor.worker import Worker
from ...watch.reply_watch import ReplyWatch
from ..workloads.workload import Item
from .answers import Answer, answer_of, call_of
from .trial_room import TrialRoom
from .trial_server import TrialServer

WARM_UP = Item(
    "warm-up", {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 4}
)
SAMPLE_SECONDS = 0.025
STOPPING_LOOPS = {"stop_loops": True, "rescue_loops": "off"}


class MeasuredWorker:
    run: LiveRun

    def __init__(self, server: TrialServer, room: TrialRoom) -> None:
        self.load_seconds = 0.0
        self.loaded_bytes: int | None = None
        # (seconds since the process started, bytes)
        self.curve: list[tuple[float, int]] = []
        self._server = server
        self._room = room
        self._numbers = itertools.count(1)
        self._began = time.perf_counter()

    @property
    def worker(self) -> Worker:
        return self.run.worker

    @property
    def launch(self) -> Launch:
        return self.run.worker.launch

    def sample(self) -> int | None:
        run = self._server.slot.run
        held = run.worker.memory() if run else None
        if held:
            self.curve.append((time.perf_counter() - self._began, held))
        return held

    async def keep_sampling(self) -> None:
        while True:
            self.sample()
            if run := self._server.slot.run:
                await self._room.widen(self._server, max(run.claim, run.needs.wanted))
            await asyncio.sleep(SAMPLE_SECONDS)

    async def load(self) -> None:
        self.run = await self._server.load()

    async def warm_up(self) -> Answer:
        answer = await self.ask(WARM_UP)
        # To its first token, since some engines load only when they are asked.
        self.load_seconds = time.perf_counter() - self._began - (answer.decode_seconds or 0)
        self.loaded_bytes = self.sample()
        return answer

    async def settle(self) -> None:
        """At the end, so that a worker which is over the limit then is stopped too."""
        while self.run.alive and self._is_over_limit():
            await asyncio.sleep(SAMPLE_SECONDS)
        if self.worker.stop_reason:
            raise LoadFailed(self.worker.stop_reason)

    def _is_over_limit(self) -> bool:
        if self.run.is_attached:
            return False
        self.run.measure()
        return self.run.memory_on(None) > max(0, self._room.left_on(None, self._server.launch))

    def check_alive(self) -> None:
        """The figures of a worker that has died end where it died."""
        if not self.run.alive:
            raise LoadFailed(self.worker.death())

    async def clear_cache(self) -> None:
        await self.worker.clear_ram_cache()
        shutil.rmtree(self._server.cache_root, ignore_errors=True)

    async def ask(
        self,
        item: Item,
        seed: int = 0,
        logprobs: bool = False,
        stop_loops: bool = False,
        salt: str = "",
    ) -> Answer:
        """`seed` is added to the item's own. With `stop_loops`, a loop is all there is to know, so none is rescued."""
        if not self.run.alive:  # or the slot would start another worker
            return Answer(error=self.worker.death())
        await self._make_room_for(item)
        settings = self.launch.settings.under_profile(item.profile)
        call = await asyncio.to_thread(call_of, item, settings, seed, logprobs, salt)
        first_sample = len(self.curve)
        number = item.request_id or next(self._numbers)
        overruled = item.profile | (STOPPING_LOOPS if stop_loops else {})
        exchange = await self._server.answer(call, number, overruled)
        self.sample()
        peak_bytes = max((held for _, held in self.curve[first_sample:]), default=None)
        return await answer_of(item, exchange, peak_bytes)

    async def _make_room_for(self, item: Item) -> None:
        """Under a ceiling that the console's caches have lowered, it would be measured as slower."""
        if forecast := self.run.forecast:
            peak = self.launch.local_ranks * forecast.usual_peak(item.about_prompt_tokens)
            await self._room.widen(self._server, self.run.claim + int(peak))

    async def score(self, item: Item, scoring: wire.Scoring) -> list[wire.RequestEvent]:
        """For the step loop alone. Raises `ConsoleError`."""
        self.check_alive()
        settings = self.launch.settings.under_profile(item.profile)
        call = await asyncio.to_thread(call_of, item, settings)
        readable = await attachments.resolve(
            call,
            self.launch.model,
            self._server.fetches_images,
            most_pixels=settings.max_image_pixels,
        )
        events: list[wire.RequestEvent] = []
        async with self._server.slot.turn(next(self._numbers)):
            request = await engine_request.prepare(
                call, readable.conversation, self.worker, settings
            )
            # Forced tokens have kept to their form already.
            forced = {"max_tokens": len(scoring.tokens or ()), "grammars": [], "call_forms": None}
            changes = forced if scoring.tokens else {}
            request = await engine_request.resumed(
                request, self.worker, [], scoring=scoring, **changes
            )
            watch = ReplyWatch()
            reader = ReplyReader(call, self.worker.dialect, Reply(watch), watch)
            await upstream.converse(self.worker, request, reader, events.append)
        return events
