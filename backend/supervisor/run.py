"""A worker, together with the record of its life."""

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, Literal

from .. import wire
from ..conversation.families.family import Family
from ..machines.registry import Machine
from ..planning.forecast import Forecast
from ..process.children import tail
from ..store import redaction
from ..store.tables import Request, Run
from ..store.writer import Writer
from ..wire.memory import Allowance, Needs
from ..wire.messages import Message
from . import stages
from .group import Group
from .loop_worker import LoopWorker
from .memory_parts import Part, parts_of
from .rank import Rank
from .worker import Worker

StartReason = Literal["load", "reload", "rollback"]

# A shorter prefill measures overhead, not a rate.
RATE_SAMPLE_TOKENS = 32
# The capacity of an attached server, which has a queue of its own.
NO_LIMIT = sys.maxsize


class LiveRun:
    def __init__(self, row: Run, worker: Worker, writer: Writer, reserved: int) -> None:
        """`reserved` is what each of its processes is expected to take when it has loaded."""
        self.row = row
        self.worker = worker
        self.memory: int | None = None
        self.stopping = False
        # False once it has had a request whose texts are not kept, which its log may quote.
        self.keeps_texts = True
        # The keys whose requests it has had.
        self.key_ids: set[str] = set()
        # The memory limit at which it was stopped, if it was.
        self.exceeded_limit: int | None = None
        # Set once it is ready, if it generates.
        self.forecast: Forecast | None = None
        self.needs = Needs()
        # What its requests have been allowed in each of its processes, and the most that they ever were.
        self.promised = 0
        self.most_promised = 0
        # The latest of its questions that the `Room` has answered, and what was done for that.
        self.answered = 0
        self.answer_notes: list[Message] = []
        self.has_all_it_can = False
        self.gives_way = False
        # It is being unloaded to make room, once its requests have ended or gone back to the queue.
        self.is_making_room = False
        # For each request that it has now: its highest memory meanwhile.
        self._peaks: dict[int, int] = {}
        # Whether it has had two requests at once since it was last idle.
        self.had_company = False
        self.longest_prompt = 0
        self._allowance: Allowance | None = None
        self._lengths: tuple[Forecast, int, tuple[int, int]] | None = None
        self._writer = writer
        self._reserved = reserved
        self._unsaved = False
        writer.put(row)

    @property
    def alive(self) -> bool:
        return self.worker.is_alive and not self.worker.stop_reason

    @property
    def is_attached(self) -> bool:
        return self.worker.launch.engine.is_attached

    @property
    def capacity(self) -> int:
        launch = self.worker.launch
        if self.is_attached:
            return NO_LIMIT
        # One request fills each step, and mlx-vlm's own server cannot tokenize two at once.
        if not launch.model.generates and launch.model.kind != "transcription":
            return 1
        return launch.settings.max_concurrent

    @property
    def claim(self) -> int:
        return self.claim_on(None)

    @property
    def ranks(self) -> list[Rank]:
        """Empty for a model that runs as one process."""
        return list(self.worker.ranks) if isinstance(self.worker, Group) else []

    def claim_on(self, machine: Machine | None) -> int:
        """What it holds there, or what its load or its requests are about to take."""
        ranks = self.worker.launch.ranks_on(machine)
        if self.counts_itself:
            return ranks * max(self.needs.held, self.promised)
        reserved = 0 if self.row.ready_at else ranks * self._reserved
        return max(self.memory_on(machine), reserved)

    def memory_on(self, machine: Machine | None) -> int:
        """As the system there counts it. None is this machine."""
        if self.is_attached:  # its memory is shown, and never counted
            return 0
        if machine is None:
            return self.memory or 0
        return sum(rank.memory or 0 for rank in self.ranks if rank.machine == machine)

    @property
    def counts_itself(self) -> bool:
        return bool(self.needs.held) and self.alive

    @property
    def is_guarded(self) -> bool:
        """It keeps under the ceiling that it is given."""
        return self.worker.launch.runs_loop and self.row.ready_at is not None

    @property
    def question(self) -> int:
        """Not 0 while it does nothing but wait for room."""
        is_open = self.alive and self.needs.question > self.answered and not self.gives_way
        return self.needs.question if is_open else 0

    def take_needs(self, needs: Needs) -> None:
        has_yet_to_use_answer = 0 < needs.question <= self.answered
        self.needs = needs
        self.promised = max(needs.claim, self.promised if has_yet_to_use_answer else 0)
        self.most_promised = max(self.most_promised, self.promised)

    def allow(self, allowance: Allowance) -> None:
        if allowance != self._allowance:
            self._allowance = allowance
            self.tell(allowance)

    def tell(self, command: wire.Command) -> None:
        """A server is not told the console's limits."""
        if isinstance(self.worker, LoopWorker):
            self.worker.tell(command)

    def lengths_for(self, room: int) -> tuple[int, int]:
        """The longest prompt that fits, and the shortest that is refused untried."""
        forecast = self.forecast
        assert forecast
        if not self._lengths or self._lengths[0] is not forecast or self._lengths[1] != room:
            self._lengths = forecast, room, (forecast.longest(room), forecast.refused_from(room))
        return self._lengths[2]

    @contextlib.contextmanager
    def serving(self, request: Request) -> Iterator[None]:
        self.had_company = bool(self._peaks)
        self._peaks[request.id] = 0
        try:
            yield
        finally:
            self.measure()
            request.peak_bytes = self._peaks.pop(request.id) or None

    @property
    def cache_bytes(self) -> int | None:
        """The prefix cache's share of its memory."""
        return self.worker.status.hot_cache

    def memory_parts(self) -> dict[Part, int] | None:
        memory, worker = self.memory, self.worker
        if self.ranks:  # only the first reports its parts, and the others are like it
            memory = self.ranks[0].memory
        if self.is_attached or not (memory and self.row.ready_at):
            return None
        return parts_of(memory, worker.status, worker.report.facts)

    def measure(self) -> None:
        self.memory = self.worker.memory()
        self._peaks = {number: max(peak, self.memory or 0) for number, peak in self._peaks.items()}
        if self.memory and self.memory > (self.row.peak_bytes or 0):
            self.row.peak_bytes = self.memory
            self._unsaved = True

    def mark_ready(self) -> None:
        self.measure()
        row, report = self.row, self.worker.report
        row.ready_at, row.loaded_bytes = time.time(), self.memory
        row.settings, row.notes = self.worker.in_effect()
        row.packages, row.facts = (
            report.packages,
            _stored_facts(report.facts, self.worker.dialect.family),
        )
        if isinstance(self.worker, Group):
            loaded = [
                {"machine": one.machine.name, "loaded_bytes": one.memory} for one in self.ranks
            ]
            row.facts |= {"group": {"backend": self.worker.backend, "ranks": loaded}}
        if self.is_attached:
            url, problem = self.worker.launch.engine.url, self.worker.memory_problem
            row.facts |= {"server": {"url": url, "memory_problem": problem}}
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
        if request.flagged:
            row.flagged += 1
        row.drafted += request.drafted or 0
        row.accepted += request.accepted or 0
        if request.status == "done":
            row.stages = stages.added(row.stages, request.stages)
        self._unsaved = True

    def save(self) -> None:
        if self._unsaved:
            self._unsaved = False
            self._writer.put(self.row)

    async def end(self, reason: Message, error: Message | None) -> None:
        self.stopping = True
        self.measure()
        held = None if self.is_attached else self.memory
        await self.worker.stop()
        row = self.row
        row.returned_bytes, self.memory = held, None
        if error and self.keeps_texts:
            row.log_tail = tail(self.worker.log)
        elif error:
            error = redaction.message(error)
        # Last, since pages read the row from other threads.
        row.error, row.end_reason, row.ended_at = error, reason, time.time()
        self._writer.put(row)


def _stored_facts(facts: wire.Facts, family: Family) -> dict[str, Any]:
    """In the shape that the database keeps and the API gives. What is unknown is left out."""
    stored: dict[str, Any] = {}
    if facts.cpu_path:
        known = asdict(facts.cpu_path).items()
        stored["cpu_path"] = {name: value for name, value in known if value is not None}
        stored["additions"] = facts.additions()
    if facts.kv:
        stored["kv"] = asdict(facts.kv)
    if facts.weights:
        stored["weights"] = asdict(facts.weights)
    if facts.tools:
        stored["tool_parser"] = facts.tools.parser
        stored["tool_call_start"] = facts.tools.call_start
        if family.calls and not facts.tools.parser:
            stored |= {"tool_parser": family.name, "tool_call_start": family.calls[0].opener}
    if facts.w8a8_layers is not None:
        stored["w8a8_layers"] = facts.w8a8_layers
    if facts.drafter_bytes:
        stored["drafter_bytes"] = facts.drafter_bytes
    return stored
