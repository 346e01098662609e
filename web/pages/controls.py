"""A setting as a form shows it."""

import itertools
from dataclasses import dataclass
from typing import Any

from ...backend.console import Console
from ...backend.planning import drafters
from ...backend.settings.options import Option, Settings, as_text
from ...backend.settings.saved import CONSOLE

# Of each size. Seven machines make as many groups of three.
MOST_GROUPS = 35
# These take a path too, so what was found is only suggested.
TAKING_PATHS = ("adapter", "draft_model")


@dataclass(frozen=True)
class Control:
    name: str
    option: Option
    # As typed in the form: empty for null.
    text: str
    is_switch: bool
    optional: bool
    choices: list[str] | None
    suggestions: list[str]


def text_of(value: Any) -> str:
    return "" if value is None else as_text(value)


def found_choices(console: Console, scope: str) -> dict[str, list[str]]:
    """The choices that depend on what is installed."""
    if scope == CONSOLE:
        return {}
    models = console.catalog.scan_if_stale()
    fitting = drafters.fitting(console.missing.get(scope), models)
    return {
        "engine": [engine.name for engine in console.workspace.engines.for_local_models()],
        "draft_model": [drafter.id for drafter in fitting],
        "adapter": [model.id for model in models if model.kind == "adapter"],
        "machines": _groups_of([machine.name for machine in console.workspace.machines.all()]),
    }


def _groups_of(names: list[str]) -> list[str]:
    """Those that make two or four ranks come first, since they divide most models' heads."""
    sizes = sorted(range(1, len(names) + 1), key=lambda size: (size + 1).bit_count() > 1)
    by_size = (itertools.islice(itertools.combinations(names, size), MOST_GROUPS) for size in sizes)
    return [as_text(list(group)) for groups in by_size for group in groups]


def control(schema: type[Settings], name: str, text: str, found: dict[str, list[str]]) -> Control:
    option, types = schema.options[name], schema.types(name)
    may_be_empty = type(None) in types or list in types
    if name in TAKING_PATHS:
        return Control(name, option, text, False, may_be_empty, None, found.get(name, []))
    choices = found.get(name, list(map(as_text, option.choices)) or None)
    if choices is not None and text and text not in choices:
        choices = [*choices, text]
    return Control(name, option, text, bool in types, may_be_empty, choices, [])
