"""Carries out what each machine's budget decides, and tells each worker its ceiling."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass, field, replace
from typing import Any

from ..common.changes import Changes
from ..common.units import MB
from ..errors import DoesNotFit
from ..machines.registry import Machine
from ..planning import budget, split
from ..planning.budget import Action, Demand, Purpose, Resident
from ..planning.forecast import margin
from ..planning.launch import Launch
from ..wire.memory import SETTLE_SECONDS, Allowance, Pause, ShedCache
from ..wire.messages import Message
from .loop_worker import LoopWorker
from .residents import resident_of
from .run import LiveRun
from .slot import Slot

LOOK_AGAIN_SECONDS = 0.1
MADE_ROOM = Message("made room under the memory limit")
Demands = dict[Machine | None, Demand]


@dataclass
class Attempt:
    """One demand, while room is made for it."""

    # Why a model is unloaded for it.
    reason: Message = MADE_ROOM
    # What has been done, for a request's page.
    notes: list[Message] = field(default_factory=list)
    # Those whose caches gave nothing when they were asked.
    exhausted: set[str] = field(default_factory=set)
    # The requests that were running when it began. Only those are waited for, in a worker that
    # does not hold new ones back.
    ahead: set[int] = field(default_factory=set)
    is_refused: bool = False
    # Or when it last waited for a model, which may have freed memory just then.
    began: float = field(default_factory=time.monotonic)

    def note(self, note: Message) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def less_exhausted(self, resident: Resident) -> Resident:
        if resident.id in self.exhausted:
            return replace(resident, cache=0, surplus_cache=0)
        return resident


class Room:
    """Wherever it takes a machine, None is this one."""

    def __init__(
        self,
        slots: Callable[[], dict[str, Slot]],
        limit_on: Callable[[Machine | None], int],
        changes: Changes,
    ) -> None:
        self.limit_on = limit_on
        self._slots = slots
        self._changes = changes
        self._requests_in_turn = asyncio.Lock()
        self._loads_in_turn = asyncio.Lock()
        # What each load that waits for room needs of this machine.
        self._waiting_loads: list[int] = []
        # For each run that waits for room: its question's number, and the task that answers it.
        self._answering: dict[LiveRun, tuple[int, asyncio.Task[None]]] = {}
        # Work that nothing waits for, by what it is for.
        self._background: dict[object, asyncio.Task[None]] = {}

    def loaded(self) -> list[tuple[Slot, LiveRun]]:
        slots = self._slots().values()
        runs = [(slot, slot.run) for slot in slots]  # read once: pages call from threads
        return [(slot, run) for slot, run in runs if run]

    def residents(self, machine: Machine | None) -> list[Resident]:
        here = [(slot, run) for slot, run in self.loaded() if run.worker.launch.ranks_on(machine)]
        return [resident_of(slot, run, machine) for slot, run in here]

    def most_for_rank(self, launch: Launch) -> int:
        """What each process of a launch can have once all others have given way."""

        def most_on(machine: Machine | None) -> int:
            return budget.most_for(self.limit_on(machine), self.residents(machine), launch.model.id)

        return launch.room_for_rank(most_on)

    def share_out(self) -> None:
        for slot, run in self.loaded():
            self._follow_question(slot, run)
            if not run.is_guarded:
                continue
            allowance = self._allowance(slot, run)
            run.allow(allowance)
            if run.needs.wanted > allowance.ceiling and not run.question:
                self._speed_up(run)

    def _speed_up(self, run: LiveRun) -> None:
        demands = _demands(run, Purpose.SPEED)
        if isinstance(self._decide(demands, Attempt()), budget.Shed):
            self.in_background(run, lambda: self._make_room(demands, Attempt()))

    def _allowance(self, slot: Slot, run: LiveRun) -> Allowance:
        launch = run.worker.launch

        def ceiling_on(machine: Machine | None) -> int:
            resident = resident_of(slot, run, machine)
            return budget.ceiling(self.limit_on(machine), self.residents(machine), resident)

        most = self.most_for_rank(launch)
        longest, refused_from = run.lengths_for(most) if run.forecast else (0, 0)
        return Allowance(
            ceiling=launch.room_for_rank(ceiling_on) // MB * MB,
            costs=run.forecast.costs if run.forecast else None,
            highest=most - margin(most - (run.row.loaded_bytes or 0) // launch.local_ranks),
            longest=longest,
            refused_from=refused_from,
            holds_back=any(other is not run for other in self._answering),
            gives_way=run.gives_way,
            answered=run.answered,
            is_final=run.has_all_it_can,
            notes=run.answer_notes,
        )

    # For loads and trials.

    @contextlib.asynccontextmanager
    async def for_load(
        self, launch: Launch, rank_bytes: int, purpose: Purpose = Purpose.LOAD
    ) -> AsyncIterator[None]:
        """Raises `DoesNotFit`. The block must claim the room without awaiting."""
        demands = _load_demands(launch, rank_bytes, purpose)
        needed = demands[None].size
        if launch.remote_machines or not self._fits_beside_waiting_loads(needed):
            self._waiting_loads.append(needed)
            try:
                async with self._loads_in_turn:  # so that no load starves
                    attempt = Attempt(_made_room_for(launch.model.id))
                    await self._make_room(demands, attempt)
                    self.check_load(launch, rank_bytes, attempt)
            finally:
                self._waiting_loads.remove(needed)
        yield

    def check_load(self, launch: Launch, rank_bytes: int, attempt: Attempt) -> None:
        """Raises `DoesNotFit` if no room could be made for it."""
        for machine, demand in _load_demands(launch, rank_bytes, Purpose.LOAD).items():
            limit = self.limit_on(machine)
            residents = self._residents_in(attempt, machine)
            if isinstance(budget.decide(limit, residents, demand), budget.Refuse):
                raise _does_not_fit(launch, machine, limit, residents, demand)

    def _fits_beside_waiting_loads(self, needed: int) -> bool:
        """If so, it need not queue behind a load that waits for a busy model to unload."""
        leaving = sum(run.claim for slot, run in self.loaded() if slot.state == "stopping")
        demand = Demand(Purpose.LOAD, needed + max(0, sum(self._waiting_loads) - leaving))
        return isinstance(self._decide({None: demand}, Attempt()), budget.Proceed)

    async def free_from_caches(self, size: int) -> None:
        """Until so many bytes of this machine's limit are free, or the caches in RAM are empty."""
        await self._make_room({None: Demand(Purpose.HEADROOM, size)}, Attempt())

    # For requests.

    def _follow_question(self, slot: Slot, run: LiveRun) -> None:
        number, task = self._answering.get(run, (0, None))
        if task and number != run.question:
            task.cancel()
        elif run.question and not task:
            task = asyncio.create_task(self._answer(slot, run))
            self._answering[run] = run.question, task
            task.add_done_callback(lambda _: self._end_answer(run))
        if run.question:
            run.worker.stalls.advanced()  # it is we who keep it waiting

    def _end_answer(self, run: LiveRun) -> None:
        del self._answering[run]
        self.share_out()

    async def _answer(self, slot: Slot, run: LiveRun) -> None:
        number = run.question
        attempt = Attempt(_made_room_for(slot.id))
        try:
            while not await self._take_turn(run, attempt):
                await asyncio.sleep(LOOK_AGAIN_SECONDS)
            if run.question == number:
                run.promised = max(run.promised, min(run.needs.wanted, self._most_now(slot, run)))
        finally:
            run.answered = number
            run.has_all_it_can = attempt.is_refused
            run.answer_notes = attempt.notes

    def _most_now(self, slot: Slot, run: LiveRun) -> int:
        def most_on(machine: Machine | None) -> int:
            free = budget.free_bytes(self.limit_on(machine), self.residents(machine))
            return run.claim_on(machine) + free

        return run.worker.launch.room_for_rank(most_on)

    async def _take_turn(self, run: LiveRun, attempt: Attempt) -> bool:
        """False if it has let a request go first that is further on, and so has more to lose."""
        async with self._requests_in_turn:  # in order of arrival, so that no request starves
            attempt.ahead = {number for other, _ in self.loaded() for number in other.active}
            while run.question:
                action = self._decide(_demands(run, Purpose.REQUEST), attempt)
                if isinstance(action, budget.Proceed):
                    break
                asking = [other for _, other in self.loaded() if other.question]
                if any(other.needs.progress > run.needs.progress for other in asking):
                    return False
                if isinstance(action, budget.Refuse):
                    attempt.is_refused = True
                    break
                await self.carry_out(action, attempt, for_request=True)
        return True

    # For all.

    async def _make_room(self, demands: Demands, attempt: Attempt) -> None:
        while True:
            action = self._decide(demands, attempt)
            if isinstance(action, budget.Proceed | budget.Refuse):
                return
            await self.carry_out(action, attempt)

    def _decide(self, demands: Demands, attempt: Attempt) -> Action:
        """A refusal on any machine comes first, so that nothing is unloaded in vain."""
        for _, run in self.loaded():
            if not run.counts_itself:
                run.measure()
        actions = [
            budget.decide(self.limit_on(machine), self._residents_in(attempt, machine), demand)
            for machine, demand in demands.items()
        ]
        if budget.Refuse() in actions:
            return budget.Refuse()
        return next((one for one in actions if one != budget.Proceed()), budget.Proceed())

    def _residents_in(self, attempt: Attempt, machine: Machine | None) -> list[Resident]:
        return [self._as_seen_in(attempt, resident) for resident in self.residents(machine)]

    def _as_seen_in(self, attempt: Attempt, resident: Resident) -> Resident:
        slot = self._slots()[resident.id]
        resident = attempt.less_exhausted(resident)
        # One that is never at rest never settles.
        if time.monotonic() - attempt.began > SETTLE_SECONDS:
            resident = replace(resident, is_settling=False)
        holds_back = slot.run and slot.run.is_guarded and slot.run.forecast
        if attempt.ahead and not (holds_back or slot.active & attempt.ahead):
            resident = replace(resident, is_working=False)
        return resident

    async def carry_out(self, action: Action, attempt: Attempt, for_request: bool = False) -> None:
        if isinstance(action, budget.Settle):
            await asyncio.sleep(LOOK_AGAIN_SECONDS)
            return
        assert isinstance(action, budget.Shed | budget.Wait | budget.Pause | budget.Unload)
        slot = self._slots()[action.id]
        run = slot.run
        assert run
        match action:
            case budget.Shed():
                await self._shed(slot, run, action, attempt)
            case budget.Wait():
                attempt.note(Message("To fit in memory, it waited for {model}.", model=slot.id))
                await self._look_again()
                attempt.began = time.monotonic()
            case budget.Pause():
                run.tell(Pause())
                await self._look_again()
            case budget.Unload():
                await self._unload(slot, run, attempt, hands_back=for_request)

    async def _shed(self, slot: Slot, run: LiveRun, shed: budget.Shed, attempt: Attempt) -> None:
        assert isinstance(run.worker, LoopWorker)
        model = slot.id
        size = shed.size // run.worker.launch.local_ranks + MB
        freed = await run.worker.shed_ram_cache(ShedCache(size, shed.only_surplus))
        if freed is None and slot.active and run.alive:
            return  # one step can take long. If it hangs, the watch for stalls ends it
        if (freed or 0) < MB:
            attempt.exhausted.add(model)
        else:
            attempt.note(
                Message(
                    "To fit it in memory, the cache in RAM of {model} was dropped.", model=model
                )
            )

    async def _unload(self, slot: Slot, run: LiveRun, attempt: Attempt, hands_back: bool) -> None:
        """It waits for this run alone. A reload that is ending the run may go on to wait for us."""
        if slot.settled:
            slot.unload(attempt.reason)
        run.is_making_room = True
        if hands_back:
            run.gives_way = True
            self.share_out()
        while slot.run is run:
            await self._look_again()
        attempt.note(Message("To fit it in memory, {model} was unloaded.", model=slot.id))

    async def _look_again(self) -> None:
        await self._changes.wait(self._changes.version, LOOK_AGAIN_SECONDS)

    def in_background(self, key: object, work: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        """Unless work for this key is under way."""
        if key not in self._background:
            task = self._background[key] = asyncio.create_task(work())
            task.add_done_callback(lambda _: _log_error(self._background.pop(key)))

    async def close(self) -> None:
        tasks = [*self._background.values(), *(task for _, task in self._answering.values())]
        for task in tasks:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task


def _demands(run: LiveRun, purpose: Purpose) -> Demands:
    launch = run.worker.launch
    return {
        machine: Demand(purpose, launch.ranks_on(machine) * run.needs.wanted, launch.model.id)
        for machine in [None, *launch.remote_machines]
    }


def _load_demands(launch: Launch, size: int, purpose: Purpose) -> Demands:
    machines = [None, *launch.remote_machines]
    return {machine: Demand(purpose, launch.ranks_on(machine) * size) for machine in machines}


def _does_not_fit(
    launch: Launch, machine: Machine | None, limit: int, residents: list[Resident], demand: Demand
) -> DoesNotFit:
    if machine is None:
        reason = budget.why_no_room(launch.model.id, residents, demand.size, limit)
    else:
        held = sum(one.claim - one.cache for one in residents if one.pinned)
        reason = split.no_room_on(machine, launch, held)
    return DoesNotFit(reason, code="insufficient_memory")


def _made_room_for(model_id: str) -> Message:
    return Message("made room for {model}", model=model_id)


def _log_error(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and task.exception():
        logging.error("Making room failed", exc_info=task.exception())
