"""Where each setting stands in its form, and whether it is shown. `static/fields.js` follows the edits."""

from dataclasses import dataclass

from ...backend.console import Console, SettingsView
from ...backend.settings.options import Settings
from ...backend.settings.saved import CONSOLE
from .controls import Control, control, text_of
from .relevance import IdleWhen, Relevance


@dataclass(frozen=True)
class Field:
    control: Control
    default: str
    is_possible: bool
    idle_when: IdleWhen
    has_effect: bool
    # Its saved value is not the default, or it waits for a reload. A default is never warned about.
    is_touched: bool

    @property
    def is_shown(self) -> bool:
        return self.has_effect or self.is_touched


@dataclass(frozen=True)
class Layout:
    # What people change most: those that apply when saved, and those that apply at a load.
    first_live: list[Field]
    first_at_load: list[Field]
    # All the others, by group.
    sections: dict[str, list[Field]]
    # The saved values, as their fields hold them.
    texts: dict[str, str]


def of(console: Console, scope: str, view: SettingsView) -> Layout:
    schema = type(console.settings.in_scope(scope))
    relevance = None if scope == CONSOLE else Relevance(console, scope)
    layout = Layout([], [], {}, {})
    for name, default in schema().model_dump().items():
        if name == "profiles":  # they have forms of their own
            continue
        option = schema.options[name]
        text = layout.texts[name] = text_of(view.saved[name])
        field = Field(
            control(schema, name, text, relevance.found if relevance else {}),
            default=text_of(default),
            is_possible=relevance.is_possible(name) if relevance else True,
            idle_when=relevance.idle_when(name) if relevance else {},
            has_effect=relevance.has_effect(name) if relevance else True,
            is_touched=view.saved[name] != default or name in view.pending,
        )
        if not _comes_first(schema, name):
            layout.sections.setdefault(option.group, []).append(field)
        elif option.live:
            layout.first_live.append(field)
        else:
            layout.first_at_load.append(field)
    return layout


def _comes_first(schema: type[Settings], name: str) -> bool:
    option = schema.options[name]
    return option.common or (option.under is not None and _comes_first(schema, option.under))
