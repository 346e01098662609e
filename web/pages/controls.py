"""A setting as a form shows it."""

from dataclasses import dataclass
from typing import Any

from ...backend.console import Console
from ...backend.planning import drafters
from ...backend.settings.options import Option, Settings, as_text
from ...backend.settings.saved import CONSOLE


@dataclass(frozen=True)
class Control:
    name: str
    option: Option
    # As typed in the form: empty for null.
    text: str
    is_switch: bool
    optional: bool
    choices: list[str] | None


def text_of(value: Any) -> str:
    return "" if value is None else as_text(value)


def found_choices(console: Console, scope: str) -> dict[str, list[str]]:
    """The choices that depend on what is installed."""
    if scope == CONSOLE:
        return {}
    fitting = drafters.fitting(console.missing.get(scope), console.catalog.scan_if_stale())
    return {
        "engine": [engine.name for engine in console.workspace.engines.all()],
        "draft_model": [drafter.id for drafter in fitting],
    }


def control(schema: type[Settings], name: str, text: str, found: dict[str, list[str]]) -> Control:
    option, types = schema.options[name], schema.types(name)
    choices = found.get(name, list(map(as_text, option.choices)) or None)
    if choices is not None and text and text not in choices:
        choices = [*choices, text]
    return Control(name, option, text, bool in types, type(None) in types, choices)
