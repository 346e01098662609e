"""Find the settings or the engine version that bring a symptom on."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from ..errors import BadRequest, InvalidSetting
from ..settings.options import describe
from ..settings.saved import DEFAULTS
from ..settings.schema import CACHE, ENGINE, KV, SPECULATION, WEIGHTS, ModelSettings
from ..workspace import Workspace
from . import search, variants
from .bench import Bench, CannotStart
from .symptoms import SYMPTOMS, Outcome
from .workload import Workload

# Likeliest first.
SUSPECT_GROUPS = (KV, SPECULATION, WEIGHTS, CACHE, ENGINE)
# These decide what can run at all, so "everything optional off" leaves them.
NOT_OPTIONAL = ("engine", "context_length", "cpu_float32")
NUMBER_WORDS = ("no", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")

Report = dict[str, Any]


def everything_off(settings: ModelSettings) -> ModelSettings:
    optional = [name for name in settings.at_load() if name not in NOT_OPTIONAL]
    return settings.changed({name: settings.off_value(name) for name in optional})


def settings_of_request(workspace: Workspace, model_id: str, request_id: int) -> ModelSettings:
    saved, run_id = (
        workspace.settings.of(model_id),
        workspace.requests.get(request_id).request.run_id,
    )
    return saved.changed(workspace.runs.get(run_id).asked) if run_id else saved


class Diagnosis:
    kind = "diagnosis"

    def __init__(
        self,
        bench: Bench,
        workload: Workload,
        symptom: str,
        bad: ModelSettings,
        good: ModelSettings | None = None,
        engines: list[str] | None = None,
    ) -> None:
        """Raises for bad input, before anything runs."""
        if symptom not in SYMPTOMS:
            raise BadRequest(f"The symptom must be one of {', '.join(SYMPTOMS)}.", "symptom")
        if engines is not None and len(set(engines)) < max(2, len(engines)):
            raise BadRequest("Name two engines or more, each once, oldest first.", "engines")
        if engines and good:
            raise BadRequest(
                "With engines, only the engine changes: leave out the good settings.", "good"
            )
        self.bench = bench
        self.workload = workload
        self.title = f"{symptom}: {', '.join(engines) if engines else variants.spell(bad)}"
        self._symptom_name = symptom
        self._bad, self._good = bad, good or everything_off(bad)
        # Defaults are searched too, but a user does not think of them as changes.
        self._changed = bad.differences(good or DEFAULTS)
        self._good_name = "on the good settings" if good else "with everything off"
        self._engines = engines
        if engines:
            for name in engines:
                bench.workspace.engines.get(name)
                with contextlib.suppress(InvalidSetting):  # it is stepped over, as unable to start
                    bench.align([self._on(name)])
        else:
            bench.align([self._bad, self._good])

    def arguments(self) -> list[str]:
        other = (
            ["--engines", ",".join(self._engines)]
            if self._engines
            else ["--good", variants.spell(self._good)]
        )
        return [
            "diagnose",
            "--bad",
            variants.spell(self._bad),
            *other,
            "--symptom",
            self._symptom_name,
        ]

    async def run(self) -> Report:
        self._symptom = SYMPTOMS[self._symptom_name](self.bench, self.workload)
        self._known: dict[str, bool | None] = {}
        self._stepped_over: list[str] = []
        try:
            found = await (
                self._search_engines(self._engines) if self._engines else self._search_settings()
            )
        except CannotStart as failure:
            found = {
                "outcome": "cannot_start",
                "conclusion": f"Could not run it. {failure}",
                "log": failure.log,
            }
        if self._stepped_over and found["outcome"] != "found":
            found["skipped"] = self._stepped_over
            found["conclusion"] += f" These could not be tried: {', '.join(self._stepped_over)}."
        self.bench.say(found["conclusion"])
        return {"symptom": self._symptom_name, "culprit": None, "fix": None, **found}

    def _on(self, engine: str) -> ModelSettings:
        return self._bad.changed({"engine": engine})

    async def _try(
        self, name: str, attempt: Callable[[ModelSettings], Awaitable[str]], settings: ModelSettings
    ) -> None:
        self.bench.say(f"Trying {name}")
        self.bench.say(f"With {name}, {await attempt(settings)}")

    async def _shows(self, name: str, settings: ModelSettings) -> bool | None:
        effective = repr({n: v for n, v in settings.model_dump().items() if settings.matters(n)})
        if effective not in self._known:
            self.bench.say(f"Trying {name}")
            try:
                shown, evidence = await self._symptom.shows(settings)
                self.bench.say(
                    f"With {name}, {evidence}: {'it is there' if shown else 'it is gone'}"
                )
                self._known[effective] = shown
            except CannotStart as failure:
                self.bench.say(f"Stepping over {name}: {failure}")
                self._known[effective] = None
        return self._known[effective]

    def _no_culprit(self, outcome: Outcome, bad: str, good: str) -> Report:
        symptom = self._symptom
        if outcome == "not_reproduced":
            conclusion = f"Could not reproduce it: {symptom.absence()}."
        elif outcome == "also_on_good":
            conclusion = f"It also fails {good}, so no change tried here is the cause. {symptom.contrast(bad, good)}."
        else:
            conclusion = f"It is too rare to search for. {symptom.contrast(bad, good)}."
        return {"outcome": outcome, "conclusion": conclusion}

    async def _search_settings(self) -> Report:
        symptom, good, bad = self._symptom, self._good, self._bad
        sides = "on the bad settings", self._good_name
        await self._try("the bad settings", symptom.try_bad, bad)
        if not symptom.reproduced:
            return self._no_culprit("not_reproduced", *sides)
        await self._try("the good settings", symptom.try_good, good)
        outcome = await symptom.confirm(good, bad)
        changes = _suspects(good, bad)
        if outcome != "confirmed" or not changes:
            return self._no_culprit(outcome if outcome != "confirmed" else "too_rare", *sides)

        async def shows(names: list[str]) -> bool | None:
            chosen = {name: changes[name] for name in names}
            try:
                return await self._shows(describe(chosen), good.changed(chosen))
            except InvalidSetting:  # these options cannot be had without another
                return None

        # There may be more than one cause, so the search goes on until what is left is clean.
        causes: list[list[str]] = []
        rest = list(changes)
        still_there: bool | None = True
        while still_there:
            causes.append(await search.smallest(rest, shows))
            rest = [name for name in rest if name not in causes[-1]]
            rest = [name for name in rest if _still_matters(name, rest, good)]
            still_there = await shows(rest) if rest else False
        culprit = {name: changes[name] for name in causes[0]}
        if len(culprit) < len(changes):
            # So that the sentence's figures are those of the culprit by itself.
            await self._try(
                f"{describe(culprit)} once more", symptom.try_culprit, good.changed(culprit)
            )
            if not symptom.reproduced:
                conclusion = f"The search led to {describe(culprit)}, but it did not recur there."
                return {"outcome": "too_rare", "conclusion": conclusion}
        conclusion = symptom.contrast(
            f"with {describe(culprit)}" + " together" * (len(culprit) > 1), "without"
        )
        for cause in causes[1:]:
            conclusion += f"; {describe({name: changes[name] for name in cause})} brings it on too"
        others = sum(name in self._changed for name in rest)
        if still_there is None:
            conclusion += "; the other changes could not be run without it"
        elif others == 1:
            conclusion += "; the other change makes no difference"
        elif others:
            count = NUMBER_WORDS[others] if others < len(NUMBER_WORDS) else others
            conclusion += f"; the other {count} changes make no difference"
        return {
            "outcome": "found",
            "culprit": culprit,
            "fix": {name: getattr(good, name) for cause in causes for name in cause},
            "harmless": {name: changes[name] for name in rest if still_there is False},
            "conclusion": f"{conclusion}.",
        }

    async def _first_that_starts(
        self, names: list[str], attempt: Callable[[ModelSettings], Awaitable[str]]
    ) -> str:
        for name in names:
            try:
                await self._try(f"engine {name}", attempt, self._on(name))
                return name
            except CannotStart as failure:
                self.bench.say(f"Stepping over engine {name}: {failure}")
                self._stepped_over.append(name)
        raise CannotStart("Fewer than two of the engines can be tried.")

    async def _search_engines(self, names: list[str]) -> Report:
        symptom = self._symptom
        newest = await self._first_that_starts(names[:0:-1], symptom.try_bad)
        if not symptom.reproduced:
            return self._no_culprit("not_reproduced", "", "")
        oldest = await self._first_that_starts(names[: names.index(newest)], symptom.try_good)
        outcome = await symptom.confirm(self._on(oldest), self._on(newest))
        if outcome != "confirmed":
            return self._no_culprit(outcome, f"on {newest}", f"on {oldest}")
        between = names[names.index(oldest) : names.index(newest) + 1]
        found = await search.bisect(
            between, lambda name: self._shows(f"engine {name}", self._on(name))
        )
        conclusion = (
            f"It begins with engine {found.first_bad}; {found.last_good} is the last without it. "
            f"{symptom.contrast(f'on {newest}', f'on {oldest}')}."
        )
        if found.skipped:
            conclusion += (
                f" It may have begun in {', '.join(found.skipped)}, which could not be tried."
            )
        return {
            "outcome": "found",
            "culprit": {"engine": found.first_bad},
            "fix": {"engine": found.last_good},
            "skipped": found.skipped,
            "conclusion": conclusion,
        }


def _still_matters(name: str, rest: list[str], good: ModelSettings) -> bool:
    """Whether the change still does anything, once a culprit that it hangs on is taken away."""
    parent = good.options[name].under
    return parent is None or parent in rest or good.matters(name)


def _suspects(good: ModelSettings, bad: ModelSettings) -> dict[str, Any]:
    def likelihood(name: str) -> tuple[bool, int]:
        option = bad.options[name]
        group = SUSPECT_GROUPS.index(option.group) if option.group in SUSPECT_GROUPS else 0
        # A default that everyone runs with is a poorer suspect than a choice.
        return getattr(bad, name) == type(bad).model_fields[name].default or bool(
            option.under
        ), group

    differences = bad.differences(good)
    names = sorted((name for name in differences if bad.matters(name)), key=likelihood)
    return {name: differences[name] for name in names}
