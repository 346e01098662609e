"""A trial's result as JSON, or as Markdown for a bug report."""

import re
from typing import Any

from .. import units
from ..settings.options import as_text
from .measures import MEASURES

Result = dict[str, Any]

# A reply can quote its prompt, and so can the error of a request.
PRIVATE_KEYS = ("prompt", "shared", "baseline", "variant", "errors")
UNAVAILABLE = "unavailable"


def as_json(result: Result, with_prompts: bool) -> Result:
    def stripped(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: stripped(item) for key, item in value.items() if key not in PRIVATE_KEYS}
        return list(map(stripped, value)) if isinstance(value, list) else value

    return result if with_prompts or not result["workload"]["private"] else stripped(result)


def method(result: Result) -> str:
    common = (
        "Each variant ran in a fresh process with an empty cache of its own, one at a time. Each "
        "request was sent cold and then again, with a fixed seed, and greedily unless it or the "
        f"variant set a temperature. Memory is the {result['memory_method']} of the engine's "
        "processes, sampled from outside every 25 ms."
    )
    if "footprint" in result["memory_method"]:
        common += " It leaves out weights that another server maps from their file."
    if result["kind"] == "diagnosis":
        return f"{common} Bad output is decided on its rate over seeds and prompts."
    runs = "one run" if result["repeats"] == 1 else f"{result['repeats']} runs"
    return (
        f"{common} The order was interleaved (ABBA), with {runs} of each. Figures are "
        "medians; brackets give the 99% interval of the difference from the first variant."
    )


def machine(result: Result) -> str:
    facts = result["machine"]
    return (
        f"{facts['system']}, {facts['cores']} cores, {units.size(facts['memory_bytes'])}; "
        f"mlx-console {facts['console']}"
    )


def place(divergence: dict[str, Any]) -> str:
    """Where two replies part, and whether rounding explains it."""
    token = f", token {divergence['token'] + 1}" if divergence["token"] is not None else ""
    margin = UNAVAILABLE
    if divergence["margin"] is not None:
        meaning = "a rounding tie" if divergence["tie"] else "more than rounding"
        margin = f"{divergence['margin']:.2f} nats, {meaning}"
    when = " on a cache hit only" * (divergence["when"] == "cached")
    return f"{divergence['item']}{when}, after {divergence['character']} characters{token}; margin {margin}"


def output_rows(variant: Result) -> dict[str, str]:
    """The lines of the comparison's table that are not measures."""
    output, slope = variant["output"], variant["growth"]["bytes_per_token"]
    compared = "identical" in output
    agreement = output.get("top_token_agreement")
    return {
        "Growth per 1,000 prompt tokens": UNAVAILABLE
        if slope is None
        else units.size(1000 * slope),
        "Identical replies": f"{output['identical']} of {output['items']}" if compared else "",
        "Top-token agreement": (UNAVAILABLE if agreement is None else units.percent(agreement))
        * compared,
        "Expectations passed": "none set"
        if output["pass_rate"] is None
        else units.percent(output["pass_rate"]),
        "Replies changed by a cache hit": str(len(output["changed_by_cache"])),
        "Replies that loop or have stray tags": f"{output['flagged']} of {output['replies']}",
        "Requests that failed": f"{output['failed']} of {output['replies']}",
    }


def as_markdown(result: Result, with_prompts: bool) -> str:
    result = as_json(result, with_prompts)
    title = f"## {result['kind'].capitalize()} of {_code(result['model'])}"
    body = _comparison(result) if result["kind"] == "comparison" else _diagnosis(result)
    off = [
        f"- {_code(name)}, on all sides. {_text(note)}"
        for name, note in result["switched_off"].items()
    ]
    workload = result["workload"]
    sections = [
        title,
        *body,
        "### Method",
        f"{method(result)} Workload: {_text(workload['title'])}, {workload['items']} requests.",
        _text(workload.get("note") or ""),
        "\n".join(off),
        f"Machine: {machine(result)}.",
        _block(result["command"]),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _diagnosis(result: Result) -> list[str]:
    steps = [step for step in result["steps"][:-1] if not step.startswith("Trying ")]
    listed = "\n".join(f"{number}. {_text(step)}" for number, step in enumerate(steps, 1))
    return [f"**{_text(result['conclusion'])}**", listed, _block(result.get("log") or "")]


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
        words = (side.get("measures", {}).get(name, {}).get("words") for side in sides)
        shown = (UNAVAILABLE if side[name] is None else measure.show(side[name]) for side in sides)
        rows.append(
            [
                measure.label,
                *(f"{s}, {w}" if w and w != s else s for s, w in zip(shown, words, strict=True)),
            ]
        )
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
        listed = (
            f"{n}: {', '.join(s.get('additions', [])) or 'none'}"
            for n, s in zip(names, sides, strict=True)
        )
        sections.append(
            f"The console's additions to the engine were not the same. {'; '.join(listed)}."
        )
    for name, side in zip(names, sides, strict=True):
        sections += _details(name, side)
    return sections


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
    return _text(text) if "`" in text or "\n" in text else f"`{text}`"


def _block(text: str, language: str = "") -> str:
    return f"{_fence(text, 3)}{language}\n{text.strip()}\n{_fence(text, 3)}" if text.strip() else ""


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
