"""A worker, together with the record of its life."""

import time

from ..processes import tail
from ..store.tables import Request, Run
from ..store.writer import Writer
from . import stages
from .worker import Worker

# A shorter prefill measures overhead, not a rate.
RATE_SAMPLE_TOKENS = 32


class LiveRun:
    def __init__(self, row: Run, worker: Worker, writer: Writer, reserved: int) -> None:
        self.row = row
        self.worker = worker
        self.memory: int | None = None
        self.stopping = False
        self._writer = writer
        self._reserved = reserved
        self._unsaved = False
        writer.put(row)

    @property
    def alive(self) -> bool:
        return self.worker.child is not None and not self.worker.child.exited.done()

    @property
    def capacity(self) -> int:
        launch = self.worker.launch
        # The engine embeds on whichever thread comes, with a tokenizer that is not thread-safe.
        return 1 if launch.model.kind == "embedding" else launch.settings.max_concurrent

    @property
    def claim(self) -> int:
        """The memory that it holds, or while it loads, will hold."""
        return max(self.memory or 0, 0 if self.row.ready_at else self._reserved)

    @property
    def cache_bytes(self) -> int | None:
        """The prefix cache's share of its memory."""
        return self.worker.status.get("hot_cache")

    def measure(self) -> None:
        self.memory = self.worker.memory()
        if self.memory and self.memory > (self.row.peak_bytes or 0):
            self.row.peak_bytes = self.memory
            self._unsaved = True

    def mark_ready(self) -> None:
        self.measure()
        row, report = self.row, self.worker.report
        row.ready_at, row.loaded_bytes = time.time(), self.memory
        row.settings, row.notes = self.worker.in_effect()
        row.packages, row.facts = report["packages"], report["facts"]
        self._writer.put(row)

    def seconds_saved(self, request: Request) -> float:
        """What the cached tokens would have cost, at the rate of this model's uncached ones."""
        cached = request.cached_tokens or 0
        computed = (request.prefilled_tokens or 0) - cached
        if computed >= RATE_SAMPLE_TOKENS:
            self.row.prefill_tokens += computed
            self.row.prefill_seconds += request.stages.get("prefill", 0)
        if not self.row.prefill_tokens:
            return 0
        cost = cached * self.row.prefill_seconds / self.row.prefill_tokens
        return max(0.0, cost - request.stages.get("restore", 0))

    def count(self, request: Request) -> None:
        row = self.row
        row.requests += 1
        row.flagged += request.flagged
        row.drafted += request.drafted or 0
        row.accepted += request.accepted or 0
        if request.status == "done":
            row.stages = stages.added(row.stages, request.stages)
        self._unsaved = True

    def save(self) -> None:
        if self._unsaved:
            self._unsaved = False
            self._writer.put(self.row)

    async def end(self, reason: str, error: str | None) -> None:
        self.stopping = True
        self.measure()
        held = self.memory
        await self.worker.stop()
        row = self.row
        row.returned_bytes, self.memory = held, None
        if error:
            row.log_tail = tail(self.worker.log)
        # Last, since pages read the row from other threads.
        row.error, row.end_reason, row.ended_at = error, reason, time.time()
        self._writer.put(row)
