"""A trial's result as JSON, or as Markdown for a bug report."""

import re
from typing import Any

from ..settings.options import as_text
from ..store.tables import Trial
from .measures import MEASURES
from .variants import spell_changes
from .wording import UNAVAILABLE, machine, method, output_rows, place

Result = dict[str, Any]

# A reply can quote its prompt, and so can the error of a request.
PRIVATE_KEYS = ("prompt", "shared", "baseline", "variant", "errors")


def as_json(result: Result, with_prompts: bool) -> Result:
    if with_prompts or not result["workload"]["private"]:
        return result
    stripped: Result = _without_private_keys(result)
    return stripped


def _without_private_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: _without_private_keys(item)
            for key, item in value.items()
            if key not in PRIVATE_KEYS
        }
    if isinstance(value, list):
        return [_without_private_keys(item) for item in value]
    return value


def as_markdown(trial: Trial, with_prompts: bool) -> str:
    assert trial.result
    result = as_json(trial.result, with_prompts)
    title = f"## {result['kind'].capitalize()} of {_code(result['model'])}"
    if result["kind"] == "comparison":
        body = _comparison(result)
    elif result["kind"] == "tuning":
        body = _tuning(result)
    else:
        body = _diagnosis(result, trial.shown_steps())
    off = [
        f"- {_code(name)}, on all sides. {_text(note)}"
        for name, note in result["switched_off"].items()
    ]
    workload = result["workload"]
    size = "1 request" if workload["items"] == 1 else f"{workload['items']} requests"
    sections = [
        title,
        f"**{_text(result['summary'])}**" if "summary" in result else "",
        *body,
        "### Method",
        f"{method(result)} Workload: {_text(workload['title'])}, {size}.",
        _text(workload.get("note") or ""),
        "\n".join(off),
        f"Machine: {machine(result)}.",
        _block(result["command"]),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _diagnosis(result: Result, steps: list[str]) -> list[str]:
    listed = "\n".join(f"{number}. {_text(step)}" for number, step in enumerate(steps, 1))
    return [f"**{_text(result['conclusion'])}**", listed, _block(result.get("log") or "")]


def _tuning(result: Result) -> list[str]:
    rows = [
        [_code(spell_changes(one["changes"])), _text(one["verdict"])] for one in result["tried"]
    ]
    sections = [_table(["Change", "Verdict"], rows) if rows else ""]
    if result["changes"]:
        sections.append(f"Nothing has been saved. Apply it on the page of trial {result['id']}.")
    return sections


def _comparison(result: Result) -> list[str]:
    sides = result["variants"]
    names = [_text(side["name"]) for side in sides]
    rows = [
        [
            f"**Verdict: {part}**",
            "baseline",
            *(f"**{side['verdict'][part]}**" for side in sides[1:]),
        ]
        for part in ("memory", "speed", "output")
    ]
    for name, measure in MEASURES.items():
        rows.append([measure.label, *(_figure(side, name) for side in sides)])
    extra = [{} if side["error"] else output_rows(side) for side in sides]
    rows += [[label, *(one.get(label, "") for one in extra)] for label in max(extra, key=len)]
    sections = [_table(["", *names], rows)]
    differences = result["differences"]["settings"] | result["differences"]["packages"]
    if differences:
        rows = [
            [name, *(_text(as_text(value)) for value in values)]
            for name, values in differences.items()
        ]
        sections += ["### Differences in settings and packages", _table(["", *names], rows)]
    if not result["same_additions"]:
        listed = []
        for name, side in zip(names, sides, strict=True):
            installed = ", ".join(side.get("additions", [])) or "none"
            listed.append(f"{name}: {installed}")
        sections.append(
            f"The console's additions to the engine were not the same. {'; '.join(listed)}."
        )
    for name, side in zip(names, sides, strict=True):
        sections += _details(name, side)
    return sections


def _figure(side: Result, name: str) -> str:
    """A measure's value, and how it compares with the baseline's if it could be compared."""
    if side[name] is None:
        return UNAVAILABLE
    shown = MEASURES[name].show(side[name])
    if name not in side.get("measures", {}):
        return shown
    return f"{shown}, {side['measures'][name]['words']}"


def _details(name: str, side: Result) -> list[str]:
    if side["error"]:
        return [f"### {name} could not run", _text(side["error"]), _block(side["log"][-2000:])]
    sections = []
    for divergence in side["output"].get("divergences", [])[:3]:
        sections.append(f"**{name}** parts from the baseline in {_text(place(divergence))}.")
        if "shared" in divergence:
            lead = divergence["shared"][-60:]
            lines = (
                f"{mark} {(lead + divergence[key][:80])!r}"
                for mark, key in zip("-+", ("baseline", "variant"), strict=True)
            )
            sections.append(_block("\n".join(lines), "diff"))
    return sections


def _text(text: str) -> str:
    return re.sub(r"[\\`*<>\[\]|]|(?<!\w)_", r"\\\g<0>", " ".join(text.split()))


def _fence(text: str, shortest: int) -> str:
    return "`" * max(shortest, 1 + max(map(len, re.findall("`+", text)), default=0))


def _code(text: str) -> str:
    if "`" in text or "\n" in text:
        return _text(text)
    return f"`{text}`"


def _block(text: str, language: str = "") -> str:
    if text.strip():
        return f"{_fence(text, 3)}{language}\n{text.strip()}\n{_fence(text, 3)}"
    return ""


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
