"""Prints docs/settings.md: `uv run python -m mlx_console.backend.settings.reference`."""

import itertools

from .options import Settings, as_text
from .schema import ConsoleSettings, ModelSettings

INTRODUCTION = """# Settings

This page is generated from `backend/settings/schema.py`.

Change a setting in its form, or with `PATCH /api/settings?model=ID` (without `model` for the
console's own). A save is all or nothing, and is kept as a revision. Sizes are decimal: 1 GB is
10^9 bytes.

A model's settings apply at its next load, except for the reply defaults and the serving group,
which apply at once, as the console's do. "Save and reload" lets the requests in flight finish
while new ones wait. If the new settings do not start, the last working ones are started and saved
again, and the page shows the cause. A plain load does not roll back: it fails with the cause.
"""
# The one default that depends on the machine.
BY_PLATFORM = {"prefill_step_size": "`2048` on macOS, else `256`"}


def _tables(schema: type[Settings]) -> list[str]:
    lines, defaults = [], schema()
    for group, options in itertools.groupby(schema.options.items(), lambda item: item[1].group):
        lines += [f"### {group}", "", "| name | default | meaning |", "|---|---|---|"]
        for name, option in options:
            value = getattr(defaults, name)
            default = option.unset if value in (None, [], {}) else f"`{as_text(value)}`"
            meaning = f"{option.label}. {option.explanation}".replace("*", r"\*")
            lines.append(f"| `{name}` | {BY_PLATFORM.get(name, default)} | {meaning} |")
        lines.append("")
    return lines


def reference() -> str:
    model, console = _tables(ModelSettings), _tables(ConsoleSettings)
    return "\n".join(
        [INTRODUCTION, "## For each model", "", *model, "## For the console", "", *console]
    )


if __name__ == "__main__":
    print(reference(), end="")
