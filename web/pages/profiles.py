"""A model's profiles, as forms on its page."""

import asyncio
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...backend.errors import InvalidSetting, NotFound
from ...backend.settings.options import as_text
from ...backend.settings.schema import ModelSettings
from ...backend.wire.messages import Message
from ..inputs import console_of, read_form
from ..rendering import done, render
from .controls import control
from .relevance import Relevance

# An empty field keeps the model's value, so a value that is itself empty needs a word.
UNSET_WORDS: list[tuple[Any, str]] = [(None, "none"), ({}, "{}")]


def as_typed(value: Any) -> str:
    return next((word for unset, word in UNSET_WORDS if value == unset), as_text(value))


def texts_of(values: dict[str, Any]) -> dict[str, str]:
    """A profile as its form shows it."""
    return {
        setting: as_typed(values[setting]) if setting in values else ""
        for setting in ModelSettings.reply_defaults()
    }


def editor(request: Request) -> Response:
    model_id, name = request.query_params.get("model", ""), request.query_params.get("name", "")
    console = console_of(request)
    relevance = Relevance(console, model_id)
    texts = texts_of(console.settings.of(model_id).profiles.get(name, {}))
    context = {
        "scope": model_id,
        "name": name,
        "controls": [control(ModelSettings, setting, text, {}) for setting, text in texts.items()],
        "idle": [setting for setting in texts if not relevance.has_effect(setting)],
    }
    return render(request, "parts/profile_form.html", context)


def _edited(values: dict[str, Any], form: dict[str, str]) -> dict[str, Any]:
    """An empty field takes its setting out of the profile. One that was not sent stays."""
    edited = dict(values)
    for setting in ModelSettings.reply_defaults():
        if form.get(setting, "").strip():
            edited[setting] = ModelSettings.parse(setting, form[setting])
        elif setting in form:
            edited.pop(setting, None)
    return edited


async def save(request: Request) -> Response:
    console, form = console_of(request), await read_form(request)
    model_id, name, former = form.get("model", ""), form.get("name", "").strip(), form.get("was")
    await asyncio.to_thread(console.missing.get, model_id)
    profiles = dict(console.settings.of(model_id).profiles)
    if name != former and name in profiles:
        raise InvalidSetting(Message("The name '{name}' is taken.", name=name))
    if former and former not in profiles:
        raise NotFound(
            Message("There is no profile '{name}' now: it was deleted or renamed.", name=former)
        )
    profiles[name] = _edited(profiles[former] if former else {}, form)
    if former and name != former:
        del profiles[former]
    await console.change_settings(model_id, {"profiles": profiles})
    return done(request)


async def delete(request: Request) -> Response:
    console, form = console_of(request), await read_form(request)
    model_id = form.get("model", "")
    profiles = dict(console.settings.of(model_id).profiles)
    profiles.pop(form.get("name", ""), None)
    await console.change_settings(model_id, {"profiles": profiles})
    return done(request)


routes = [
    Route("/settings/profile", editor),
    Route("/settings/profile", save, methods=["POST"]),
    Route("/settings/profile/delete", delete, methods=["POST"]),
]
