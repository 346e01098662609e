"""Statistics of a run's stage timings, in constant space."""

import math
from dataclasses import dataclass
from typing import Any

STAGES = (
    "queue", "prepare", "tokenize", "images", "restore", "prefill", "store", "handover", "decode",
    "transcribe",
)  # fmt: skip
# Each bucket is this much wider than the last, which bounds the error of the p95.
BUCKET_RATIO = 1.02
SHORTEST = 1e-6


@dataclass(frozen=True)
class Summary:
    stage: str
    count: int = 0
    total: float | None = None
    mean: float | None = None
    min: float | None = None
    max: float | None = None
    p95: float | None = None


def added(stages: dict[str, Any], timings: dict[str, float]) -> dict[str, Any]:
    """A new value: the old one may be on its way to the database."""
    result = dict(stages)
    for stage in timings.keys() & set(STAGES):
        seconds = timings[stage]
        old = stages.get(stage) or {"total": 0, "min": seconds, "max": seconds, "buckets": {}}
        bucket = str(math.ceil(math.log(max(seconds, SHORTEST), BUCKET_RATIO)))
        result[stage] = {
            "total": old["total"] + seconds,
            "min": min(old["min"], seconds),
            "max": max(old["max"], seconds),
            "buckets": {**old["buckets"], bucket: old["buckets"].get(bucket, 0) + 1},
        }
    return result


def summarize(stages: dict[str, Any]) -> list[Summary]:
    """Only a run that has transcribed lists that stage."""
    listed = [stage for stage in STAGES if stage in stages or stage != "transcribe"]
    return [
        _summary(stage, stages[stage]) if stage in stages else Summary(stage) for stage in listed
    ]


def _summary(stage: str, kept: dict[str, Any]) -> Summary:
    count = sum(kept["buckets"].values())
    below = 0
    for bucket in sorted(kept["buckets"], key=int):
        below += kept["buckets"][bucket]
        if below >= 0.95 * count:
            break
    p95 = min(BUCKET_RATIO ** int(bucket), kept["max"])
    return Summary(
        stage, count, kept["total"], kept["total"] / count, kept["min"], kept["max"], p95
    )
