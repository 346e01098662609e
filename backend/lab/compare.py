"""Run a workload on each variant, interleaved and repeated, and judge each against the first."""

import asyncio
import contextlib
import statistics
from dataclasses import asdict, dataclass, field
from typing import Any

from .. import units
from ..errors import BadRequest
from ..messages import Message
from ..settings.schema import ModelSettings
from . import measures, outputs, variants
from .bench import CannotStart, TrialBench
from .measures import MEASURES, Pass
from .verdicts import Judgement, combine
from .workload import Workload

DEFAULT_REPEATS = 3
MAX_REPEATS = 50
UNDECIDED = {"memory": "inconclusive", "speed": "inconclusive", "output": "inconclusive"}


@dataclass
class Side:
    name: str
    settings: ModelSettings
    passes: list[Pass] = field(default_factory=list)
    failure: CannotStart | None = None


class Comparison:
    kind = "comparison"

    def __init__(
        self, bench: TrialBench, workload: Workload, specs: list[str], repeats: int
    ) -> None:
        """Raises for bad input, before anything runs."""
        if len(specs) < 2:
            raise BadRequest(Message("A comparison needs two variants or more."), "variant")
        if not 1 <= repeats <= MAX_REPEATS:
            raise BadRequest(
                Message("repeats must be from 1 to {limit}.", limit=MAX_REPEATS), "repeats"
            )
        saved = bench.workspace.settings.of(bench.model.id)
        self.bench = bench
        self.workload = workload
        self.title = Message("{baseline} vs {others}", baseline=specs[0], others=specs[1:])
        self._repeats = repeats
        self._variants = [(spec, variants.parse(spec, saved)) for spec in specs]
        bench.align([settings for _, settings in self._variants])

    def arguments(self) -> list[str]:
        words = [
            word
            for _, settings in self._variants
            for word in ("--variant", variants.spell(settings))
        ]
        return ["compare", *words, "--repeats", str(self._repeats)]

    async def run(self) -> dict[str, Any]:
        sides = [Side(*variant) for variant in self._variants]
        for side in sides:
            # Starting over now costs less than after the others have been measured.
            if self.bench.plan(side.settings).fallback():
                self.bench.say(Message("Checking that {variant} starts", variant=side.name))
                with contextlib.suppress(CannotStart):  # its first run will report that
                    await self.bench.run(side.settings, lambda measured: asyncio.sleep(0))
        # A B, B A, A B: a drift of the machine then falls on all sides alike.
        order: list[Side] = []
        for repeat in range(self._repeats):
            order += reversed(sides) if repeat % 2 else sides
        for number, side in enumerate(order, 1):
            if side.failure is None:
                self.bench.say(
                    Message(
                        "Run {number} of {total}: {variant}",
                        number=number,
                        total=len(order),
                        variant=side.name,
                    )
                )
                await self._measure(side)
        ran = [side.passes[0].ran for side in sides if side.passes]
        return {
            "repeats": self._repeats,
            "variants": [self._report(side, sides[0]) for side in sides],
            "differences": {part: _differences(sides, part) for part in ("settings", "packages")},
            "same_additions": all(one["additions"] == ran[0]["additions"] for one in ran),
        }

    async def _measure(self, side: Side) -> None:
        try:
            side.passes.append(
                await self.bench.run(
                    side.settings,
                    lambda measured: measures.take(
                        measured, self.workload, logprobs=not side.passes
                    ),
                )
            )
        except CannotStart as failure:
            side.failure, side.passes = failure, []
            self.bench.say(
                Message("{variant} cannot run: {cause}", variant=side.name, cause=failure.reason)
            )

    def _report(self, side: Side, baseline: Side) -> dict[str, Any]:
        figures = {name: measures.values(side.passes, name) for name in MEASURES}
        report: dict[str, Any] = {
            "name": side.name,
            **{name: _middle(name, values) for name, values in figures.items()},
            "verdict": UNDECIDED,
            "error": None,
            "log": None,
        }
        if side.failure:
            return report | {"error": side.failure.reason, "log": side.failure.log}
        report |= side.passes[0].ran | {
            "samples": figures,
            "curve": side.passes[0].curve,
            "growth": measures.growth(side.passes),
            "output": outputs.own(side.passes, self.workload),
        }
        if side is baseline:
            report["verdict"] = dict.fromkeys(UNDECIDED, "same")
        elif baseline.passes:
            judged = {
                name: measures.judged(baseline.passes, side.passes, name) for name in MEASURES
            }
            report["measures"] = {n: asdict(j) | {"words": _words(n, j)} for n, j in judged.items()}
            report["output"] |= outputs.against(baseline.passes, side.passes, self.workload)
            report["verdict"] = {
                "memory": combine([judged[name].verdict for name in measures.MEMORY]),
                "speed": combine([judged[name].verdict for name in measures.SPEED]),
                "output": report["output"]["verdict"],
            }
        return report


def _middle(name: str, values: list[float]) -> float | None:
    if not values:
        return None
    median = statistics.median(values)
    return round(median) if name.endswith("_bytes") else median


def _words(name: str, judged: Judgement) -> Message:
    if judged.ratio is None:
        return Message("unavailable")
    interval = Message("one repeat")
    if judged.low is not None and judged.high is not None:
        interval = Message(
            "{low:+.0%} to {high:+.0%}", low=judged.low - 1, high=min(judged.high - 1, 99.99)
        )
    if judged.verdict in ("same", "inconclusive"):
        return Message(
            "{verdict} ({interval})", verdict=Message.term(judged.verdict), interval=interval
        )
    return Message(
        "{share} {direction} ({interval})",
        share=units.percent(abs(judged.ratio - 1)),
        direction=MEASURES[name].words[judged.verdict],
        interval=interval,
    )


def _differences(sides: list[Side], part: str) -> dict[str, list[Any]]:
    """Each name on which the sides that ran disagree, with every side's value."""
    known: list[dict[str, Any]] = [
        side.passes[0].ran[part] if side.passes else {} for side in sides
    ]

    def differs(name: str) -> bool:
        # A package that is missing is a difference; a setting that a command engine lacks is not.
        values = [one.get(name) for one in known if name in one or (one and part == "packages")]
        return any(value != values[0] for value in values)

    names = dict.fromkeys(name for one in known for name in one)
    return {name: [one.get(name) for one in known] for name in names if differs(name)}
