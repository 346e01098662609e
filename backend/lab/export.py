"""A trial's result as JSON, or as Markdown for a bug report."""

import json
import re
from dataclasses import replace
from typing import Any

from ..conversation import chat_form
from ..protocols import conversation_of
from ..settings.options import as_text
from ..store.tables import Trial
from .measures import MEASURES
from .trial_requests import TrialRequest
from .variants import spell_changes
from .without_prompts import Redactor
from .wording import UNAVAILABLE, machine, method, output_rows, place

Result = dict[str, Any]


def as_json(trial: Trial, requests: list[TrialRequest] | None = None) -> Result:
    """With the trial's `requests`, it is the report with prompts."""
    assert trial.result
    if requests is None:
        return Redactor(trial.result).report()
    report = {key: value for key, value in trial.result.items() if key != "load_failures"}
    return report | {"workload": report["workload"] | {"requests": requests}}


def as_markdown(trial: Trial, requests: list[TrialRequest] | None = None) -> str:
    assert trial.result
    result, steps = as_json(trial, requests), trial.shown_steps()
    if requests is None:
        steps = list(map(Redactor(trial.result).sentence, steps))
    title = f"## {result['kind'].capitalize()} of {_code(result['model'])}"
    if result["kind"] == "comparison":
        body = _comparison(result)
    elif result["kind"] == "tuning":
        body = _tuning(result)
    else:
        body = _diagnosis(result, steps)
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
        *([] if requests is None else _prompts(result)),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _prompts(result: Result) -> list[str]:
    requests = result["workload"]["requests"]
    sections = ["### Prompts"]
    if not requests:
        sections.append("The requests were not stored with this trial.")
    excerpts = {
        divergence["item"]: divergence["prompt"]
        for side in result.get("variants", [])
        for divergence in side.get("output", {}).get("divergences", [])
    }
    for request in requests:
        sections.append(f"#### {_text(request['item'])}")
        if request["body"] is None:
            sections.append("The log no longer has it.")
        else:
            sections += _request(request)
            excerpts.pop(request["item"], None)
    for item, excerpt in excerpts.items():
        sections += [f"The prompt of {_text(item)} ends:", _block(excerpt)]
    return sections


def _request(request: TrialRequest) -> list[str]:
    """Each message, then the rest as in a workload file. Only the JSON has images and files."""
    conversation = conversation_of(request["route"], request["body"])
    sections = []
    for turn in conversation.turns:
        texts = [f"<think>{turn.reasoning}</think>" if turn.reasoning else ""]
        for part in turn.parts:
            texts.append(part if isinstance(part, str) else f"[{type(part).__name__.lower()}]")
        texts += [f"{call.name}({call.arguments})" for call in turn.calls]
        sections += [f"**{turn.role}**", _block("\n".join(filter(None, texts)))]
    fields = chat_form.request(replace(conversation, turns=[]))
    del fields["messages"]
    if request["expect"]:
        fields["expect"] = request["expect"]
    if fields:
        sections.append(_block(json.dumps(fields, ensure_ascii=False), "json"))
    return sections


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
