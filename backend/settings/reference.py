"""Prints docs/settings.md: `uv run python -m mlx_console.backend.settings.reference`."""

import itertools

from .options import Settings, as_text
from .schema import ConsoleSettings, ModelSettings

INTRODUCTION = """# Settings

This page lists every setting of a model and of the console. It is generated from `backend/settings/schema.py`.

Change a setting in its form, with `mlx-console settings --model ID NAME=VALUE`, or with
`PATCH /api/settings?model=ID`. Leave out the model for the console's own settings. If any value is
refused, nothing is saved. Each save is kept as a revision, which the form can restore.

Where the default below is given in words, the setting is empty by default. To empty it again, clear its
field, give `NAME=` on the command line, or send `null` (`[]` for a list, `{}` for an object). Sizes are
decimal: 1 GB is 10^9 bytes.

The form starts with the settings that people change most, and has the others in sections that you can open.
It leaves out a setting that is at its default and has no effect on this model, engine or machine, or under
your other values. "Show the settings that have no effect here" brings those back.

The reply defaults, the serving settings and the console's settings apply as soon as they are saved. A
model's other settings apply at its next load. "Save and reload" lets the requests in flight finish, while
new requests wait. If the model fails to start with the new settings, the console restores the last
settings that worked, starts the model with those, and shows the cause. A plain load does not roll back: it
fails with the cause.
"""
# The one default that depends on the machine.
BY_PLATFORM = {"prefill_step_size": "`2048` on macOS, else `256`"}


def _tables(schema: type[Settings]) -> list[str]:
    lines, defaults = [], schema()
    for group, options in itertools.groupby(schema.options.items(), lambda item: item[1].group):
        lines += [f"### {group}", "", "| name | default | values | meaning |", "|---|---|---|---|"]
        for name, option in options:
            value = getattr(defaults, name)
            default = option.unset if value in (None, [], {}) else f"`{as_text(value)}`"
            meaning = f"{option.label}. {option.help}".replace("*", r"\*")
            default = BY_PLATFORM.get(name, default)
            lines.append(f"| `{name}` | {default} | {schema.allowed_values(name)} | {meaning} |")
        lines.append("")
    return lines


def reference() -> str:
    model, console = _tables(ModelSettings), _tables(ConsoleSettings)
    return "\n".join(
        [INTRODUCTION, "## For each model", "", *model, "## For the console", "", *console]
    )


if __name__ == "__main__":
    print(reference(), end="")
