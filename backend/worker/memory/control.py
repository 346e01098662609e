"""The loop's dealings with the `Guard`: whether a plan fits, and what a prefill step really took."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import mlx.core as mx

from ... import wire
from ...wire import costs, plans
from ...wire.memory import CacheShed, Measured, ShedCache
from ..cache.prefix_cache import PrefixCache
from ..engine.batch import Batch
from ..engine.refusals import Refused
from ..engine.scheduler import AHEAD_STEP_TOKENS
from ..engine.sequence import Sequence
from ..engine.speculation import SpeculativeBatch
from ..patches import spare_buffers
from . import process
from .guard import Crowded, Guard, NoRoom
from .limits import Limits
from .reclaim import Reclaimer
from .reservations import Reservations
from .step_forecast import COMFORT, NOISE_BYTES, kv_of, next_step

# Freed memory is given back after this long without work,
IDLE_SECONDS = 1
# and before a prompt with this many uncached tokens, for which that takes no time to speak of.
LONG_PROMPT_TOKENS = 256
LOOK_AGAIN_SECONDS = 0.1


@dataclass
class Waiting:
    """A prompt whose images wait for room, on the thread that prepares it."""

    sequence: Sequence
    size: int
    decided: threading.Event = field(default_factory=threading.Event)
    has_room: bool = False


class Memory:
    def __init__(
        self,
        limits: Limits,
        cache: PrefixCache,
        reclaimer: Reclaimer,
        send: Callable[[wire.Event], None],
    ) -> None:
        self.limits = limits
        self.reclaimer = reclaimer
        self._reservations = Reservations(limits, self.reclaimer, send)
        self.guard = Guard(limits, self.reclaimer, self._reservations)
        self.live_kv_bytes: int | None = None
        # From the console: what to shed, and whether a `Pause` is yet to be done.
        self.to_shed: queue.SimpleQueue[ShedCache] = queue.SimpleQueue()
        self.must_pause = False
        self._gauge = limits.gauge
        self._cache = cache
        self._send = send
        self._waiting: Waiting | None = None
        # When the last step was, if memory may have been freed and kept since the last release.
        self._worked_at: float | None = None
        self._rested_at = 0.0

    def tend(self, is_idle: bool) -> None:
        """Before each step."""
        self._gauge.look()
        if is_idle and not self._cache.is_writing:
            self._rest()
        if self.limits.allowance is None:
            return
        self._decide_on_images()
        reservations = self._reservations
        reservations.report()
        while not self.to_shed.empty():
            freed = self.reclaimer.shed(self.to_shed.get())
            reservations.lower_claims(freed)
            reservations.report(exactly=True)
            self._send(CacheShed(freed))
        running = reservations.running()
        self.must_pause &= bool(running)
        self.live_kv_bytes = int(sum(map(self._kv_bytes, running)))

    def _kv_bytes(self, sequence: Sequence) -> float:
        rows = sequence.computed_tokens if sequence.prefill else sequence.length
        return kv_of(self.guard.costs, sequence).of(sequence.length, rows)

    def _rest(self) -> None:
        now = time.monotonic()
        self._gauge.measure_if_at_rest()
        if self._worked_at and now - self._worked_at > IDLE_SECONDS:
            self._release()
        if now - self._rested_at > IDLE_SECONDS:
            self._rested_at = now
            self.reclaimer.leave_room_on_machine()

    def note_work(self) -> None:
        self._worked_at = time.monotonic()

    def note_loaded(self) -> None:
        self._gauge.note_loaded()
        self._worked_at = None

    def _release(self) -> None:
        self._gauge.release()
        self._worked_at = None

    def fit(self, plan: plans.Plan, sequence: Sequence, batch: Batch | None) -> plans.Plan | None:
        """The plan as far as it fits, a preemption in its place, or None if it must wait.

        `batch` is the one that the sequence is in, or is to join. Raises `Refused`.
        """
        if self.limits.allowance is None:
            return plan
        if sequence.is_ahead:
            return self._fit_ahead(plan, sequence)
        if self.must_pause:
            return self._preemption()
        try:
            match plan:
                case plans.Admit():
                    return self._fit_admission(plan, sequence)
                case plans.Prefill():
                    return self._fit_prefill(plan, sequence, batch)
                case plans.Decode():
                    assert batch
                    return self._fit_decoding(plan, batch)
                case _:
                    return plan if self._fits_texts(sequence) else None
        except Crowded:
            return self._preemption()

    def _fit_ahead(self, plan: plans.Plan, sequence: Sequence) -> plans.Plan:
        """It asks for no room, and waits for none."""
        tokens = sequence.prompt_tokens
        costs = self.guard.costs
        size = COMFORT * costs.during_step(AHEAD_STEP_TOKENS, tokens) + NOISE_BYTES
        if sequence.prefill:
            step = next_step(costs, sequence, AHEAD_STEP_TOKENS, is_alone=True)
            size += step.lasting_bytes + costs.kv.fixed(tokens)
        if not self.guard.has_spare(size):
            raise Refused(wire.GaveWay())
        return plan

    def make_room(self, sequence: Sequence, size: int) -> bool:
        """For the cache. Nothing is dropped for work ahead."""
        if not sequence.is_ahead:
            return self.guard.make_room(sequence, size)
        ram = self._cache.ram
        return size <= min(self.limits.free_bytes(), ram.budget - ram.nbytes)

    def _preemption(self) -> plans.Preempt | None:
        """Of the latest request, so that the earliest always goes on."""
        running = self._reservations.running()
        if not running:
            return None
        latest = max(running, key=lambda sequence: sequence.id)
        self._reservations.withdraw(latest)
        return plans.Preempt(latest.id)

    def _fit_admission(self, plan: plans.Admit, sequence: Sequence) -> plans.Admit | None:
        if not self.guard.may_start(sequence):
            return None
        if sequence.prompt.images:
            self.guard.make_room_to_encode(sequence)
        return replace(plan, is_slim=not self.guard.has_room_for_spare_rows(sequence))

    def _fit_prefill(
        self, plan: plans.Prefill, sequence: Sequence, batch: Batch | None
    ) -> plans.Prefill | None:
        assert sequence.prefill
        self._begin_measuring(sequence)
        # Such a step is forecast as the whole rest of the prompt, and is never lowered.
        is_fixed = not sequence.prefill.can_split
        wanted = 0 if is_fixed else plan.size
        size = self.guard.size_for(
            sequence, next_step(self.guard.costs, sequence, wanted, self._is_alone())
        )
        if size is None:
            return None
        if batch and not self.guard.may_join(sequence, batch.sequences):
            plan = replace(plan, batch=None)
        return plan if is_fixed else replace(plan, size=size)

    def _fit_decoding(self, plan: plans.Decode, batch: Batch) -> plans.Decode | None:
        try:
            if not self.guard.may_decode(batch):
                return None
        except NoRoom:
            return replace(plan, is_last=True)
        if isinstance(batch, SpeculativeBatch):
            return replace(plan, most_drafted=self.guard.longest_draft(batch))
        return plan

    def _fits_texts(self, sequence: Sequence) -> bool:
        assert sequence.texts
        size = sequence.texts.least_bytes()
        try:
            return self.guard.may_take(sequence, size)
        except NoRoom:
            tokens = sequence.texts.longest
            fitting = int(tokens * max(0, self.limits.free_bytes()) / size)
            raise Refused(wire.TooLong(tokens, fitting, for_memory=True)) from None

    def _is_alone(self) -> bool:
        return len(self._reservations.running()) == 1

    def _begin_measuring(self, sequence: Sequence) -> None:
        reservation = sequence.reservation
        if sequence.computed_tokens > sequence.cached_tokens or reservation.waiting_since:
            return
        is_alone = self._is_alone()
        uncached = sequence.prompt_tokens - sequence.cached_tokens
        if is_alone and self._worked_at and uncached >= LONG_PROMPT_TOKENS:
            self._release()
        is_usual = not (sequence.prompt.images or sequence.prompt_scorer)
        reservation.is_measurable = is_alone and is_usual and not self._worked_at
        reservation.readings = []

    @contextlib.contextmanager
    def measuring(self, sequence: Sequence, size: int, image_bytes: int) -> Iterator[None]:
        """Around a step of a prefill. `image_bytes` are those of the encoded images that are kept."""
        if sequence not in self._reservations.running():  # no limit, or another rank guards it
            yield
            return
        assert sequence.prefill
        reservation = sequence.reservation
        in_cache = sequence.cached_prompt
        is_alone = self._is_alone()
        step = next_step(self.guard.costs, sequence, size, is_alone)
        is_quiet = is_alone and not self._cache.is_writing
        reservation.is_measurable &= is_alone
        beside = image_bytes
        if in_cache:
            step = replace(step, lasting_bytes=step.lasting_bytes + in_cache.shared_state_bytes())
            beside += in_cache.bytes_beside(sequence.prefill.layers)
        gauge = self._gauge
        before = gauge.reset_peak()
        with spare_buffers.before_freeing(self._look_when_computed):
            yield
        self._look_when_computed()
        if not is_quiet:
            return
        self.guard.forecast.learn(sequence, step, size, gauge.peak - before)
        # What an unfused step takes would be laid on the longer ones before it.
        earlier = max((one.prefill.largest_step for one in reservation.readings), default=0)
        if reservation.is_measurable and not size < step.costs.fused_from <= earlier:
            tokens = sequence.prompt_tokens
            done = step.done + size
            rows = in_cache.rows if in_cache else done + costs.GROWTH_STEP
            uncached = tokens - sequence.cached_tokens
            prefill = costs.PrefillProgress(tokens, uncached, rows, done, size, size * done)
            reservation.read(prefill, gauge.peak + gauge.overhead - gauge.loaded - beside)

    def _look_when_computed(self) -> None:
        process.finish_computing()
        self._gauge.look()

    def free_spare_buffers(self) -> None:
        self._gauge.look()
        mx.clear_cache()

    def end_prefill(self, sequence: Sequence) -> None:
        reservation = sequence.reservation
        reservation.claim = reservation.wanted_for_speed = 0
        if reservation.readings:
            self._send(Measured(reservation.readings))

    def shortfall(self, sequence: Sequence, size: int) -> float:
        """Waits for room for so many bytes. Zero once there is, or else how much is missing.

        It is called by the one thread that is preparing a prompt with images.
        """
        allowance = self.limits.allowance
        sequence.reservation.image_bytes = size
        if allowance is None:
            return 0
        if self.guard.has_spare(size):
            self._reservations.with_images.add(sequence)
            return 0
        self._reservations.with_images.discard(sequence)  # it may have had room to try one image
        if self._gauge.loaded + size > allowance.highest:
            return self._gauge.loaded + size - allowance.highest
        waiting = self._waiting = Waiting(sequence, size)
        while not waiting.decided.wait(LOOK_AGAIN_SECONDS):
            sequence.check_client()
        sequence.check_client()
        return 0 if waiting.has_room else max(1, size - self.limits.free_bytes())

    def _decide_on_images(self) -> None:
        waiting = self._waiting
        if waiting is None:
            return
        try:
            if not waiting.sequence.has_ended:
                waiting.has_room = self.guard.may_take(waiting.sequence, waiting.size)
                if not waiting.has_room:
                    return
                self._reservations.with_images.add(waiting.sequence)
        except Refused as refused:
            waiting.sequence.end(refused.failure)
        except NoRoom:
            pass
        if self._waiting is waiting:
            self._waiting = None
        waiting.decided.set()
