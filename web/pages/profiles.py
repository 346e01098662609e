"""A model's profiles, as forms on its page."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...backend.errors import InvalidSetting
from ...backend.messages import Message
from ...backend.settings.options import as_text
from ...backend.settings.schema import ModelSettings
from ..inputs import console_of, read_form
from ..rendering import done
from .controls import Control, control

# An empty field keeps the model's value, so a value that is itself empty needs a word.
UNSET_WORDS: list[tuple[Any, str]] = [(None, "none"), ({}, "{}")]


def controls_of(values: dict[str, Any]) -> list[Control]:
    return [
        control(ModelSettings, name, _text(values[name]) if name in values else "", {})
        for name in ModelSettings.reply_defaults()
    ]


def _text(value: Any) -> str:
    return next((word for unset, word in UNSET_WORDS if value == unset), as_text(value))


async def save(request: Request) -> Response:
    console, form = console_of(request), await read_form(request)
    model_id, name, former = form.get("model", ""), form.get("name", "").strip(), form.get("was")
    profiles = dict(console.settings.of(model_id).profiles)
    if name != former and name in profiles:
        raise InvalidSetting(Message("The name '{name}' is taken.", name=name))
    if name != former:
        profiles.pop(former or "", None)
    profiles[name] = {
        setting: ModelSettings.parse(setting, form[setting])
        for setting in ModelSettings.reply_defaults()
        if form.get(setting, "").strip()
    }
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
    Route("/settings/profile", save, methods=["POST"]),
    Route("/settings/profile/delete", delete, methods=["POST"]),
]
