"""The templates' environment: their language, and the filters that show figures and settings."""

import functools
import hashlib
import json
import time
from typing import Any
from urllib.parse import urlencode

import jinja2

from ..backend.common import units
from ..backend.home import PROJECT
from ..backend.lab.running.measures import MEASURES
from ..backend.lab.variants import WithModel, spell_changes
from ..backend.settings.options import as_text
from ..backend.settings.schema import ConsoleSettings
from ..backend.settings.wording import value_in_words
from ..backend.wire.messages import Message
from . import languages

OPTIONS = WithModel.options | ConsoleSettings.options
LONGEST_VALUE = 500
FINDING_NAMES = {
    "loop": Message("loop"),
    "stray_think_tag": Message("stray reasoning tag"),
    "bad_tool_call": Message("bad tool call"),
    "steered_call": Message("steered tool call"),
    "empty_turn": Message("empty turn"),
    "tool_loop": Message("tool loop"),
    "schema_mismatch": Message("schema mismatch"),
}


def link(path: str, **query: Any) -> str:
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(given)}" if given else path


def moment(at: float | None) -> str:
    if at is None:
        return units.UNKNOWN
    try:
        local = time.localtime(at)
    except (OverflowError, OSError):  # a filter's time can be any number
        return units.UNKNOWN
    is_today = local[:3] == time.localtime()[:3]
    return time.strftime("%H:%M:%S" if is_today else "%Y-%m-%d %H:%M", local)


def line(text: str) -> str:
    """Sentences that a template has on lines of their own, as one. Markup stays markup."""
    joined = " ".join(str(text).split()).replace("。 ", "。")
    return type(text)(joined) if hasattr(text, "__html__") else joined


def new_environment(language: str, autoescape: bool = True) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PROJECT / "templates"),
        autoescape=autoescape,
        undefined=jinja2.StrictUndefined,
        extensions=["jinja2.ext.i18n"],
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    catalog = languages.translations(language)
    templates.install_gettext_translations(catalog, newstyle=True)  # type: ignore[attr-defined]
    shows = (
        units.size,
        units.duration,
        units.roughly,
        units.count,
        units.rate,
        units.percent,
        units.shift,
        units.nats,
        moment,
        as_text,
        line,
        spell_changes,
    )
    templates.filters |= {show.__name__: show for show in shows}
    # For text that comes from the code: a state, an option's label, an error.
    templates.filters["t"] = functools.partial(languages.translate, language=language)
    templates.filters["setting_label"] = functools.partial(_setting_label, language=language)
    templates.filters["setting_value"] = functools.partial(_setting_value, language=language)
    if autoescape:  # a page; the plain sentences are also a report's JSON
        templates.filters["spell_changes"] = functools.partial(_changes_in_words, language=language)
    templates.filters["attribute_json"] = json.dumps
    templates.tests["message"] = lambda text: isinstance(text, Message)
    templates.globals |= {"link": link, "share": units.share, "language": language, "key": key}
    templates.globals |= {"finding_names": FINDING_NAMES, "measures": MEASURES, "line": _chart_line}
    return templates


def _setting_label(name: str, language: str) -> str:
    """`name` may end in a value."""
    setting, _, value = name.partition("=")
    label = languages.translate(OPTIONS[setting].label, language) if setting in OPTIONS else setting
    return f"{label}: {value}" if value else str(label)


def _setting_value(value: Any, name: str, language: str) -> str:
    text = str(languages.translate(value_in_words(name, value), language))
    return text if len(text) <= LONGEST_VALUE else f"{text[:LONGEST_VALUE]}…"


def _changes_in_words(changes: dict[str, Any], language: str) -> str:
    """A variant goes by the names that are typed, but `off` would not say what no value means."""
    return ",".join(
        f"{name}={_setting_value(value, name, language)}" for name, value in changes.items()
    )


def _chart_line(label: str, points: list[tuple[float, float]]) -> dict[str, Any]:
    return {"label": label, "x": [x for x, _ in points], "y": [y for _, y in points]}


def key(text: str) -> str:
    """An element id for any text, so that a live update keeps each row in place."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:10]
