"""The settings forms, generated from the schema: a model's, or the console's."""

import asyncio
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...backend.console import Console
from ...backend.errors import InvalidSetting
from ...backend.messages import Message
from ...backend.planning import drafters
from ...backend.settings.options import Option, as_text
from ...backend.settings.saved import CONSOLE
from ..inputs import console_of, read_form, whole_number
from ..rendering import Context, done, page, page_failure


@dataclass(frozen=True)
class Control:
    name: str
    option: Option
    # As typed in the form: empty for null.
    text: str
    is_switch: bool
    optional: bool
    choices: list[str] | None


def _text(value: Any) -> str:
    return "" if value is None else as_text(value)


def _found_choices(console: Console, scope: str) -> dict[str, list[str]]:
    """The choices that depend on what is installed."""
    if scope == CONSOLE:
        return {}
    fitting = drafters.fitting(console.catalog.get(scope), console.catalog.scan_if_stale())
    return {
        "engine": [engine.name for engine in console.workspace.engines.all()],
        "draft_model": [drafter.id for drafter in fitting],
    }


def settings(request: Request) -> Context:
    console, scope = console_of(request), request.query_params.get("model", CONSOLE)
    saved, found = console.settings.in_scope(scope), _found_choices(console, scope)
    groups: dict[str, list[Control]] = {}
    for name, option in saved.options.items():
        text, types = _text(getattr(saved, name)), saved.types(name)
        choices = found.get(name, list(map(as_text, option.choices)) or None)
        if choices is not None and text and text not in choices:
            choices.append(text)
        control = Control(name, option, text, bool in types, type(None) in types, choices)
        groups.setdefault(option.group, []).append(control)
    slot = console.supervisor.slots.get(scope)
    return {
        "scope": scope,
        "model": console.catalog.get(scope) if scope else None,
        "slot": slot,
        "run": slot.run if slot else None,
        "groups": groups,
        "view": console.settings_of(scope),
        "history": console.settings.history(scope),
        "jobs": [job for job in console.jobs.of_kind("conversion") if job.subject == scope],
    }


async def save(request: Request) -> Response:
    console, scope = console_of(request), request.query_params.get("model", CONSOLE)
    form, saved = await read_form(request), console.settings.in_scope(scope)
    reload = form.pop("then", "") == "reload"
    try:
        await console.change_settings(
            scope, {name: saved.parse(name, text) for name, text in form.items()}
        )
    except InvalidSetting as error:
        if error.field in saved.options:
            return page_failure(request, error, f"error-{error.field}")
        return page_failure(request, error)
    if reload:
        await console.operate("reload", scope)
    return done(request)


async def restore(request: Request) -> Response:
    console, form = console_of(request), await read_form(request)
    scope, revision = form.get("model", CONSOLE), whole_number(form.get("revision"), "revision", 0)
    values = await asyncio.to_thread(console.settings.values_of, scope, revision)
    note = Message("Restored revision {number}.", number=revision) if revision else ""
    await console.change_settings(scope, values, note)
    return done(request)


routes = [
    Route("/settings", page("settings.html", settings)),
    Route("/settings", save, methods=["POST"]),
    Route("/settings/restore", restore, methods=["POST"]),
]
