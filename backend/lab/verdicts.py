"""Tell a difference from noise."""

import math
import statistics
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["higher", "lower", "same", "inconclusive"]

# Student's t for a two-sided 99% interval, by degrees of freedom. A report holds a dozen
# verdicts, so at 95% most reports of a variant against itself would have a false one.
T_99 = {1: 63.66, 2: 9.925, 3: 5.841, 4: 4.604, 6: 3.707, 8: 3.355, 12: 3.055, 20: 2.845, 60: 2.66}


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    # The variant's figure over the baseline's, and its 99% interval.
    ratio: float | None = None
    low: float | None = None
    high: float | None = None


def judge(
    baseline: list[float], variant: list[float], tolerance: float, lone_noise: float | None = None
) -> Judgement:
    """`higher` or `lower` only if the whole interval lies beyond the tolerance, a share.

    `same` if it lies within twice the tolerance. A single repeat has no interval, unless
    `lone_noise` says how far one measurement of this kind can be off.
    """
    if not baseline or not variant or min(*baseline, *variant) <= 0:
        return Judgement("inconclusive")
    sides = [[math.log(value) for value in side] for side in (baseline, variant)]
    shift = statistics.fmean(sides[1]) - statistics.fmean(sides[0])
    freedom = len(baseline) + len(variant) - 2
    if freedom:
        spread = sum(statistics.pvariance(side) * len(side) for side in sides) / freedom
        t = T_99[max(known for known in T_99 if known <= freedom)]
        reach = t * math.sqrt(spread * (1 / len(baseline) + 1 / len(variant)))
    elif lone_noise:
        reach = lone_noise
    else:
        return Judgement("inconclusive", math.exp(shift))
    bound = math.log1p(tolerance)
    verdict: Verdict = "inconclusive"
    if abs(shift) - reach > bound:
        verdict = "higher" if shift > 0 else "lower"
    elif abs(shift) + reach < 2 * bound:
        verdict = "same"
    if not freedom:
        return Judgement(verdict, math.exp(shift))
    return Judgement(
        verdict, math.exp(shift), math.exp(shift - reach), math.exp(min(shift + reach, 50))
    )


def combine(verdicts: list[Verdict]) -> Verdict:
    """One word for several measures: a clear shift in any, unless another shifts against it."""
    shifts = set(verdicts) & {"higher", "lower"}
    if len(shifts) == 1:
        return shifts.pop()
    return "same" if set(verdicts) == {"same"} else "inconclusive"


def fisher(hits: int, count: int, other_hits: int, other_count: int) -> float:
    """The chance of so many hits on the first side, if both sides had one rate."""
    total = hits + other_hits
    ways = (
        math.comb(count, k) * math.comb(other_count, total - k)
        for k in range(hits, min(count, total) + 1)
    )
    return sum(ways) / math.comb(count + other_count, total)
