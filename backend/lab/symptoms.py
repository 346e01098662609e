"""What a diagnosis looks for, and how much evidence decides that it is there."""

import math
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from ..settings.schema import ModelSettings
from . import measures
from .bench import Bench, CannotStart
from .measures import MEASURES, Pass
from .session import Answer, Session
from .verdicts import fisher
from .workload import Item, Workload

Outcome = Literal["confirmed", "not_reproduced", "also_on_good", "too_rare"]

FAULT_WORDS = {
    "loop": "Loops",
    "stray_think_tag": "Has stray reasoning tags",
    "expectation": "Fails its expectation",
    "empty": "Says nothing",
    "error": "Fails with an error",
}
FEWEST_REPLIES = 8
# Enough that a fault in one reply of three is missed once in 10,000 times.
SCOUTED_REPLIES = 24
MOST_REPLIES = 64
FOCUS_ITEMS = 4
SIGNIFICANCE = 0.01
# A candidate is decided once one rate explains its replies this much better than the other.
DECIDING_ODDS = 200
NO_COUNTS = "It gives no token counts, or no tokens to time."


@dataclass
class Tally:
    replies: int = 0
    hits: int = 0
    warm_hits: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    items: dict[str, Item] = field(default_factory=dict)

    def add(self, item: Item, answer: Answer, warm: bool) -> None:
        faults = answer.findings + ["expectation"] * (answer.passed is False)
        if answer.error:
            faults = ["error"]
        elif answer.passed is None and not answer.text.strip():
            faults.append("empty")
        self.replies += 1
        if faults:
            self.hits += 1
            self.warm_hits += warm
            self.faults[faults[0]] += 1
            self.items[item.name] = item

    def __str__(self) -> str:
        return f"{self.hits} of {self.replies}"


class BadOutput:
    """A finding, a failed expectation, silence or an error, by its rate over seeds and prompts."""

    def __init__(self, bench: Bench, workload: Workload) -> None:
        self._bench = bench
        self._all = self._items = workload.items
        self._bad = self._good = Tally()

    async def _rounds(self, session: Session, enough: Callable[[Tally], bool]) -> Tally:
        """Each round has a seed of its own, and asks everything cold and then from the cache."""
        tally, seed = Tally(), 0
        while not enough(tally):
            await session.clear_cache()
            for warm in (False, True):
                for item in self._items:
                    tally.add(item, await session.ask(item, seed, stop_loops=True), warm)
            seed += 1
        return tally

    async def try_bad(self, settings: ModelSettings) -> str:
        def pinned_down(tally: Tally) -> bool:
            if tally.hits == tally.replies:
                return tally.replies >= FEWEST_REPLIES
            enough = (
                tally.hits == 0 or tally.hits >= FEWEST_REPLIES or tally.replies >= MOST_REPLIES
            )
            return tally.replies >= SCOUTED_REPLIES and enough

        async def work(session: Session) -> Tally:
            self._items = self._all
            if len(self._all) > 1:
                scouted = await self._rounds(
                    session, lambda t: t.hits > 0 or t.replies >= SCOUTED_REPLIES
                )
                if not scouted.hits:
                    return scouted
                # Counted afresh on the prompts that showed it, since they were chosen for that.
                self._items = list(scouted.items.values())[:FOCUS_ITEMS]
            return await self._rounds(session, pinned_down)

        self._bad = await self._bench.run(settings, work)
        return f"{self._bad} replies are bad"

    @property
    def reproduced(self) -> bool:
        return self._bad.hits > 0

    async def try_good(self, settings: ModelSettings) -> str:
        self._good = await self._as_many_as_bad(settings)
        return f"{self._good} replies are bad"

    async def try_culprit(self, settings: ModelSettings) -> str:
        self._bad = await self._as_many_as_bad(settings)
        return f"{self._bad} replies are bad"

    async def _as_many_as_bad(self, settings: ModelSettings) -> Tally:
        def enough(tally: Tally) -> bool:
            return tally.replies >= self._bad.replies

        return await self._bench.run(settings, lambda session: self._rounds(session, enough))

    async def confirm(self, good: ModelSettings, bad: ModelSettings) -> Outcome:
        if (
            fisher(self._bad.hits, self._bad.replies, self._good.hits, self._good.replies)
            < SIGNIFICANCE
        ):
            return "confirmed"
        return "also_on_good" if self._good.hits else "too_rare"

    def _log_odds(self, tally: Tally) -> float:
        """For the bad side's rate against the good side's. The first is taken at its lowest."""
        bad, good = self._bad, self._good
        share = (bad.hits + 0.5) / (bad.replies + 1)
        low = share - (bad.hits < bad.replies) * math.sqrt(share * (1 - share) / bad.replies)
        base = min((good.hits + 0.2) / (good.replies + 1), low / 1.5)
        misses = tally.replies - tally.hits
        return tally.hits * math.log(low / base) + misses * math.log((1 - low) / (1 - base))

    async def shows(self, settings: ModelSettings) -> tuple[bool, str]:
        def decided(tally: Tally) -> bool:
            return (
                abs(self._log_odds(tally)) > math.log(DECIDING_ODDS)
                or tally.replies >= MOST_REPLIES
            )

        tally = await self._bench.run(settings, lambda session: self._rounds(session, decided))
        return self._log_odds(tally) > 0, f"{tally} replies are bad"

    def contrast(self, bad: str, good: str) -> str:
        words = FAULT_WORDS[
            max(self._bad.faults, key=self._bad.faults.__getitem__, default="error")
        ]
        warm = ", only from a warm cache" * (
            FEWEST_REPLIES <= self._bad.hits == self._bad.warm_hits
        )
        focus = f" (on {len(self._items)} of the {len(self._all)} prompts)" * (
            len(self._items) < len(self._all)
        )
        return f"{words} in {self._bad} replies{focus} {bad}{warm}, and in {self._good} {good}"

    def absence(self) -> str:
        return f"none of {self._bad.replies} replies was bad"


class WorseFigure:
    """More memory or less speed: judged as in a comparison, then by which side a figure is nearer."""

    FEWEST_PASSES = 2
    MOST_PASSES = 5

    def __init__(
        self, bench: Bench, workload: Workload, names: tuple[str, ...], worse: str
    ) -> None:
        self._bench = bench
        self._workload = workload
        self._names = names
        self._worse = worse
        self._bad: list[Pass] = []
        self._good: list[Pass] = []
        # Only the good side can tell whether a figure is bad.
        self.reproduced = True

    @property
    def _name(self) -> str:
        """The measure to report: once a difference is confirmed, the only one left."""
        return self._names[-1]

    async def _take(self, settings: ModelSettings) -> Pass:
        taken = await self._bench.run(
            settings, lambda session: measures.take(session, self._workload)
        )
        if not any(taken.figures[name] for name in self._names):
            error = next((answer.error for answer in taken.cold if answer.error), None)
            raise CannotStart(f"It cannot be measured. {error or NO_COUNTS}")
        return taken

    def _middle(self, passes: list[Pass]) -> float | None:
        values = measures.values(passes, self._name)
        return statistics.median(values) if values else None

    def _describe(self, passes: list[Pass]) -> str:
        measure = MEASURES[self._name]
        return f"{measure.label.lower()} is {measure.show(self._middle(passes))}"

    async def try_bad(self, settings: ModelSettings) -> str:
        self._bad = [await self._take(settings)]
        return self._describe(self._bad)

    try_culprit = try_bad

    async def try_good(self, settings: ModelSettings) -> str:
        self._good = [await self._take(settings)]
        return self._describe(self._good)

    async def confirm(self, good: ModelSettings, bad: ModelSettings) -> Outcome:
        for repeat in range(self.FEWEST_PASSES, self.MOST_PASSES + 1):
            self._bench.say(
                f"Measuring both sides again, to tell a difference from noise ({repeat})"
            )
            sides = [(self._good, good), (self._bad, bad)]
            for passes, settings in sides[:: -1 if repeat % 2 else 1]:
                passes.append(await self._take(settings))
            judged = {name: measures.judged(self._good, self._bad, name) for name in self._names}
            if worse := [name for name in self._names if judged[name].verdict == self._worse]:
                worst = max(worse, key=lambda name: abs(math.log(judged[name].ratio or 1)))
                self._names = (worst,)
                return "confirmed"
            if all(judgement.verdict != "inconclusive" for judgement in judged.values()):
                break
        return "not_reproduced"

    async def shows(self, settings: ModelSettings) -> tuple[bool, str]:
        good, bad = self._middle(self._good), self._middle(self._bad)
        assert good and bad
        passes: list[Pass] = []
        while True:
            passes.append(await self._take(settings))
            middle = self._middle(passes)
            assert middle
            nearness = math.log(middle / good) / math.log(bad / good)
            if abs(nearness - 0.5) > 0.25 or len(passes) == 3:
                return nearness > 0.5, self._describe(passes)

    def contrast(self, bad: str, good: str) -> str:
        show = MEASURES[self._name].show
        return (
            f"{MEASURES[self._name].label} is {show(self._middle(self._bad))} {bad}, "
            f"and {show(self._middle(self._good))} {good}"
        )

    def absence(self) -> str:
        return f"{self._describe(self._bad)} on the bad side, and {self._describe(self._good)} on the good"


Symptom = BadOutput | WorseFigure
SYMPTOMS: dict[str, Callable[[Bench, Workload], Symptom]] = {
    "output": BadOutput,
    "memory": lambda bench, workload: WorseFigure(bench, workload, measures.MEMORY, "higher"),
    "speed": lambda bench, workload: WorseFigure(bench, workload, measures.SPEED, "lower"),
}
