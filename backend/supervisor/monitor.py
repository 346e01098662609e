"""Samples memory, holds the limit, and unloads what is idle."""

import asyncio
import contextlib
import logging
import time

from .. import units
from ..store import series
from ..store.writer import Writer
from . import eviction, memory
from .launch import PROCESS_BYTES
from .slot import Slot
from .supervisor import Supervisor

BUSY_SECONDS = 0.1
SAMPLE_SECONDS = 2
# Samples are saved in batches, to spare the SSD.
SAVE_SECONDS = 30
# The spare's imports would compete with a request that follows at once.
SPARE_AFTER_SECONDS = 1


class Monitor:
    def __init__(self, supervisor: Supervisor, writer: Writer) -> None:
        self._supervisor = supervisor
        self._writer = writer
        self.unsaved: list[tuple[float, list[series.Sample]]] = []
        self._highest: dict[str, int] = {}
        self._sampled_at = 0.0

    async def run(self) -> None:
        changes = self._supervisor.changes
        while True:
            try:
                await self._tick()
            except Exception:  # nothing else holds the limit, so this loop must not end
                logging.exception("The memory monitor failed")
            await asyncio.sleep(BUSY_SECONDS)
            if all(slot.settled and not slot.busy for slot in self._supervisor.slots.values()):
                await changes.wait(changes.version, SAMPLE_SECONDS - BUSY_SECONDS)

    async def _tick(self) -> None:
        for run in self._supervisor.runs():
            run.measure()
            model = run.row.model
            self._highest[model] = max(self._highest.get(model, 0), run.memory or 0)
        await self._hold_limit()
        self._unload_idle()
        await self._tend_spare()
        if time.time() // SAMPLE_SECONDS > self._sampled_at // SAMPLE_SECONDS:
            self._sample()

    def _sample(self) -> None:
        self._sampled_at = now = time.time()
        samples: list[series.Sample] = [(series.MACHINE, memory.of_machine()[0], None, None, None)]
        for run in self._supervisor.runs():
            status, model = run.worker.status, run.row.model
            if highest := self._highest.get(model):
                samples.append(
                    (model, highest, status.get("active"), status.get("cached"), status.get("peak"))
                )
            run.save()
        self._highest = {}
        self.unsaved = [*self.unsaved, (now, samples)]
        if now - self.unsaved[0][0] >= SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        batch, self.unsaved = self.unsaved, []
        self._writer.submit(lambda db: series.add_memory(db, batch))

    async def _hold_limit(self) -> None:
        supervisor = self._supervisor
        held = sum(run.memory or 0 for run in supervisor.runs())
        limit = supervisor.limit()
        if held + (supervisor.spare.memory() or 0) > limit:
            await supervisor.spare.drop()
        if held <= limit or any(run.stopping for run in supervisor.runs()):
            return
        idle = [resident for resident in supervisor.residents() if not resident.busy]
        others = held - sum(resident.size for resident in idle)
        if (chosen := eviction.victims(idle, others, limit)) is not None:
            await asyncio.gather(
                *(
                    supervisor.slots[r.id].unload("made room under the memory limit")
                    for r in chosen
                ),
                return_exceptions=True,
            )
        else:
            await self._stop_largest_growth(held, limit)

    async def _stop_largest_growth(self, held: int, limit: int) -> None:
        def growth(slot: Slot) -> tuple[bool, int]:
            assert slot.run
            working = bool(slot.active) or slot.state == "loading"
            return working, (slot.run.memory or 0) - (slot.run.row.loaded_bytes or 0)

        slot = max((slot for slot in self._supervisor.slots.values() if slot.run), key=growth)
        assert slot.run
        worker, ids = slot.run.worker, sorted(slot.active)
        during = f" during request{'s' * (len(ids) > 1)} {', '.join(map(str, ids))}" if ids else ""
        worker.stop_reason = (
            f"The worker for {slot.id} was stopped at {units.size(slot.run.memory)}{during}: "
            f"the models held {units.size(held)}, over the memory limit of {units.size(limit)}. "
            "Shorten the prompt, quantize the KV cache, or raise memory_limit_gb."
        )
        if worker.child:
            await worker.child.stop()

    def _unload_idle(self) -> None:
        for slot in self._supervisor.slots.values():
            minutes = None if slot.saved.pinned else slot.saved.idle_unload_minutes
            idle = slot.run and slot.settled and not slot.busy
            if minutes and idle and time.monotonic() - slot.used_at > minutes * 60:
                slot.unload("idle")

    async def _tend_spare(self) -> None:
        supervisor = self._supervisor
        slots, runs = supervisor.slots.values(), supervisor.runs()
        settled = all(slot.settled for slot in slots)
        if not supervisor.settings.console.spare_worker or (settled and not runs):
            await supervisor.spare.drop()
            return
        quiet = all(
            not slot.busy and time.monotonic() - slot.used_at > SPARE_AFTER_SECONDS
            for slot in slots
        )
        if (
            settled
            and quiet
            and sum(run.claim for run in runs) + PROCESS_BYTES < supervisor.limit()
        ):
            with contextlib.suppress(OSError):  # then the next load starts its own process
                await supervisor.spare.fill()
