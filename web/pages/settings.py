"""The settings forms, generated from the schema: a model's, or the console's."""

import asyncio
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...backend.errors import BadRequest, Conflict, InvalidSetting
from ...backend.gateway.rescue import CANNOT_RESCUE
from ...backend.settings.saved import CONSOLE
from ...backend.wire.messages import Message
from ..inputs import console_of, flag, read_form, whole_number
from ..rendering import Context, done, fragment, page, page_failure
from ..templating import link
from . import connect, form_layout, profiles, sampling
from .forecast import forecast_of

CONFIRMED = "confirmed"
# The newest revision when the person was asked.
ASKED_AT = "asked_at"
# In place of the help that is true only of the console's own engines.
HELP_ON_SERVER = {
    "context_length": Message(
        "What agents are told. The server decides what becomes of a longer prompt."
    ),
    "rescue_loops": CANNOT_RESCUE,
}


def settings(request: Request) -> Context:
    console = console_of(request)
    scope = request.query_params.get("model", CONSOLE)
    revision = console.settings.newest_revision(scope)
    server = console.workspace.engines.find(console.catalog.server_of(scope) or "")
    model = console.missing.get(scope) if scope else None
    view = console.settings_of(scope)
    layout = form_layout.of(console, scope, view)
    sources = {}
    if model and model.generates:
        sources = sampling.sources(model, console.settings.of(scope))
    return {
        "scope": scope,
        "server": console.workspace.engines.tried(server) if server else None,
        "other_help": HELP_ON_SERVER if server else {},
        "has_profiles": bool(model and (model.generates or server)),
        "sources": sources,
        "model": model,
        "has_forecast": bool(model and model.generates and not server),
        "is_missing": bool(scope) and not console.catalog.is_on_disk(scope),
        "loss_of_defaults": console.loss_of(scope, console.settings.values_of(scope, 0)),
        "status": console.status_of(scope),
        "layout": layout,
        "revision": revision,
        "saved_texts": layout.texts,
        "profile_texts": profiles.texts_of,
        "connect": connect.set_ups(request, model) if model and not model.problem else None,
        "view": view,
        "history": console.settings.history(scope),
        "jobs": [job for job in console.jobs.of_kind("conversion", "copy") if job.subject == scope],
    }


def first_forecast(request: Request) -> Context:
    model_id = request.query_params.get("model")
    return {"forecast": forecast_of(console_of(request), model_id, {})} if model_id else {}


async def _ask_before_deleting(
    request: Request, form: dict[str, str], scope: str, changes: dict[str, Any]
) -> Response | None:
    """The answer has the browser ask the person, and send the form again if they agree."""
    console = console_of(request)
    newest = await asyncio.to_thread(console.settings.newest_revision, scope)
    # After a save from elsewhere, more may be lost than they agreed to.
    if flag(form, CONFIRMED) and whole_number(form.get(ASKED_AT), ASKED_AT, newest) == newest:
        return None
    loss = await asyncio.to_thread(console.loss_of, scope, changes)
    if loss is None:
        return None
    if not request.headers.get("hx-request"):
        raise Conflict(Message("{loss} To go on, send the form with confirmed=true.", loss=loss))
    address = link(request.scope["path"], **request.query_params)
    agreed = form | {CONFIRMED: "true", ASKED_AT: str(newest)}
    context = {"loss": loss, "address": address, "form": agreed}
    return fragment(request, "parts/question.html", context, Conflict.status)


async def save(request: Request) -> Response:
    console = console_of(request)
    scope = request.query_params.get("model", CONSOLE)
    form = await read_form(request)
    saved = console.settings.in_scope(scope)
    then = form.get("then", "stay")
    if then not in ("stay", "reload"):
        raise BadRequest(Message("then must be stay or reload."), "then")
    typed = {name: text for name, text in form.items() if name not in ("then", CONFIRMED, ASKED_AT)}
    try:
        changes = {name: saved.parse(name, text) for name, text in typed.items()}
        question = await _ask_before_deleting(request, form, scope, changes)
        if question:
            return question
        await console.change_settings(scope, changes)
    except InvalidSetting as error:
        if error.field in saved.options:
            return page_failure(request, error, f"error-{error.field}")
        return page_failure(request, error)
    if then == "reload":
        await console.operate("reload", scope)
    return done(request)


async def restore(request: Request) -> Response:
    console = console_of(request)
    form = await read_form(request)
    if not form.get("revision"):
        raise BadRequest(Message("Name a revision to restore. 0 is the defaults."), "revision")
    scope = form.get("model", CONSOLE)
    revision = whole_number(form.get("revision"), "revision", 0)
    values = await asyncio.to_thread(console.settings.values_of, scope, revision)
    question = await _ask_before_deleting(request, form, scope, values)
    if question:
        return question
    note = Message("Restored revision {number}.", number=revision) if revision else ""
    await console.change_settings(scope, values, note)
    return done(request)


routes = [
    Route("/settings", page("settings.html", settings, first_forecast)),
    Route("/settings", save, methods=["POST"]),
    Route("/settings/restore", restore, methods=["POST"]),
]
