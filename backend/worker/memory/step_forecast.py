"""The memory that a prefill's next step will take, by the console's rates and the steps so far."""

from dataclasses import dataclass

from ...wire.costs import GROWTH_STEP, LAYER_COPIES, SMALL_STEP, SMALLEST_STEP, Costs, KvCosts
from ..engine.sequence import Sequence
from .gauge import Gauge

UNPACKING_COPIES = 3
# A step is chosen as if it took this much more than the rates say: measured ones, and others.
MEASURED_CAUTION = 1.2
UNMEASURED_CAUTION = 2
# With this much, MLX can work ahead and keep its buffers, and so runs at full speed.
COMFORT = 2.5
# A step that is this little over its forecast says nothing about the rates.
NOISE_BYTES = 8_000_000
SURPRISE_DECAY = 0.8


@dataclass(frozen=True)
class Step:
    costs: Costs
    # The size that the scheduler gives it. 0 for the last token, after which the reply begins.
    size: int
    done: int
    # What it will allocate and keep, whatever its size.
    lasting_bytes: float
    # Whether the rows for the whole prompt are there after it.
    has_all_rows: bool


def kv_of(costs: Costs, sequence: Sequence) -> KvCosts:
    return costs.kv.for_prompt(len(sequence.prompt.ids))


def logits_bytes(sequence: Sequence, size: int) -> int:
    """The rates know only steps that compute no logits."""
    return size * sequence.prompt_scorer.bytes_per_token if sequence.prompt_scorer else 0


def next_step(costs: Costs, sequence: Sequence, size: int, is_alone: bool) -> Step:
    assert sequence.prefill
    tokens = sequence.prompt_tokens
    done = sequence.computed_tokens
    in_cache = sequence.cached_prompt
    lasting = 0.0
    if done == sequence.cached_tokens:
        lasting = costs.rates.per_uncached_token * (tokens - done)
        # Restored rows are there already, but MLX copies those that another sequence has.
        if not done or (in_cache and in_cache.shares_rows and not is_alone):
            lasting += kv_of(costs, sequence).of(tokens, in_cache.rows if in_cache else 0)
    if not size:
        if tokens - done > 1:  # the prompt cannot be computed in steps
            lasting += costs.during_step(tokens - done, tokens)
            lasting += logits_bytes(sequence, tokens - done)
        if not in_cache:  # which would have left room for the reply's start
            lasting += growth_bytes(costs, [sequence], 0)
    return Step(costs, size, done, lasting, has_all_rows=bool(in_cache))


def growth_bytes(costs: Costs, batch: list[Sequence], tokens: int = GROWTH_STEP) -> float:
    """What it takes to give each row of a batch room for so many more tokens."""
    longest = max(one.length for one in batch)
    kv = kv_of(costs, batch[0])
    size = kv.bytes_per_token * (tokens + LAYER_COPIES * longest / kv.growing_layers)
    if kv.unpacks_batches and len(batch) > 1:
        size += UNPACKING_COPIES * longest * kv.unquantized_bytes_per_token / kv.growing_layers
    return len(batch) * size


def joining_bytes(costs: Costs, sequence: Sequence, batch: list[Sequence]) -> float:
    """All rows are copied, and padded to the longest. The cache in RAM keeps a lone sequence's."""
    kv = kv_of(costs, sequence)
    joined = [sequence, *batch]
    longest = max(one.length for one in joined)
    size = len(joined) * kv.of(longest, longest) + growth_bytes(costs, joined)
    if len(batch) > 1 or not costs.prefix_cache:
        size -= sum(kv.of(one.length, one.length) for one in batch)
    return size


class StepForecast:
    def __init__(self, gauge: Gauge) -> None:
        self._gauge = gauge
        self._scores_seen = 0
        # As last measured. Where all steps have one size, the rates cannot tell it from the rest.
        self._least_per_step_token = 0.0
        # What the latest short step took, and its position. The smallest step takes no more.
        self._short_step: tuple[int, int] | None = None

    def least_peak(self, sequence: Sequence, step: Step, position: int) -> float:
        """With the smallest step. The rates refuse a prompt only as far as real steps bear them out."""
        size = min(SMALLEST_STEP, step.size)
        trust = 1.0
        if not step.costs.scores_seen:
            trust = min(1, MEASURED_CAUTION * (sequence.reservation.most_surprise or 0))
        peak = self.peak(sequence, step, size, position, trust)
        if self._short_step is None:
            return peak
        growth, measured_at = self._short_step
        computing = MEASURED_CAUTION * growth * max(1, position / measured_at)
        return min(peak, self.peak(sequence, step, size, position, caution=0) + computing)

    def largest_fitting(
        self, sequence: Sequence, step: Step, least: int, ceiling: int
    ) -> int | None:
        """The largest size with which the rest of the prompt is sure to fit."""
        size = step.size
        least = min(least, size)
        while self._cautious_peak(sequence, step, size) > ceiling:
            if size == least:
                return None
            size = max(least, 1 << ((size - 1).bit_length() - 1))
        return size

    def comfortable_peak(self, sequence: Sequence, step: Step) -> float:
        """With room to run at full speed, and to fill the caches."""
        tokens = sequence.prompt_tokens
        peak = self._cautious_peak(sequence, step, step.size, COMFORT)
        return peak + 2 * step.costs.bytes_to_save(tokens, tokens - sequence.cached_tokens)

    def _cautious_peak(self, sequence: Sequence, step: Step, size: int, least: float = 0) -> float:
        costs = step.costs
        caution = MEASURED_CAUTION if costs.scores_seen else UNMEASURED_CAUTION
        peak = self.peak(sequence, step, size, sequence.prompt_tokens, max(least, caution))
        # Only a measurement shows that attention is fused.
        unseen_scores = size * (step.done + size) - max(self._scores_seen, costs.scores_seen)
        unexpected = max(0, costs.unfused_score_bytes - costs.per_score(size))
        return peak + unexpected * max(0, unseen_scores)

    def peak(
        self, sequence: Sequence, step: Step, size: int, position: int, caution: float = 1
    ) -> float:
        costs = step.costs
        peak = self._gauge.held() + step.lasting_bytes + logits_bytes(sequence, size)
        if sequence.cached_prompt:
            peak += sequence.cached_prompt.shared_state_bytes()
        if not step.has_all_rows:
            peak += kv_of(costs, sequence).bytes_per_token * (position - step.done + GROWTH_STEP)
        computing = costs.during_step(size, position) * sequence.reservation.surprise
        return peak + caution * max(computing, self._least_per_step_token * size)

    def learn(self, sequence: Sequence, step: Step, size: int, growth: int) -> None:
        """A step of this size has raised the process's memory by `growth` at its peak."""
        costs = step.costs
        reservation = sequence.reservation
        expected = costs.during_step(size, step.done + size)
        growth -= logits_bytes(sequence, size)
        surprise = (growth - step.lasting_bytes) / (expected + NOISE_BYTES)
        reservation.surprise = max(1, surprise, SURPRISE_DECAY * reservation.surprise)
        reservation.most_surprise = max(reservation.most_surprise or 0, surprise)
        if sequence.prompt_scorer:  # its steps are unlike those of other prompts
            return
        if size >= SMALL_STEP and not step.lasting_bytes:
            by_position = expected - costs.rates.per_step_token * size
            self._least_per_step_token = max(0, growth - by_position) / size
        if SMALLEST_STEP <= size <= SMALL_STEP and not step.lasting_bytes:
            self._short_step = growth, step.done + size
        if size >= costs.fused_from:
            self._scores_seen = max(self._scores_seen, size * (step.done + size))
