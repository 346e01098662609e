"""Getting a model: suggestions, the search of the Hub, the check of one model, and its download."""

import shutil

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...backend.catalog import downloads
from ...backend.errors import BadRequest, ConsoleError
from ...backend.hub import preview, search, suggestions
from ...backend.hub.suggestions import Purpose
from ...backend.wire.messages import Message
from ..inputs import console_of, flag, read_form
from ..rendering import Context, done, page_failure, render
from ..templating import key, link

PURPOSES: dict[Purpose, Message] = {
    "agent": Message("Coding agents"),
    "chat": Message("Chatting"),
    "vision": Message("Images"),
    "embedding": Message("Embeddings"),
}


def suggested(request: Request) -> Context:
    """For parts/suggestions.html."""
    console = console_of(request)
    asked = request.query_params.get("for", "agent")
    purpose = next((name for name in PURPOSES if name == asked), None)
    if purpose is None:
        raise BadRequest(Message("'for' must be one of {purposes}.", purposes=list(PURPOSES)))
    limit = console.supervisor.limit()
    return {
        "purposes": PURPOSES,
        "purpose": purpose,
        "models": suggestions.suggest(purpose, limit),
        "none_fits": suggestions.NONE_FITS,
        "limit": limit,
        "checked": suggestions.checked_on(),
        "present": {name for name, model in console.catalog.models.items() if not model.problem},
        "downloading": {job.subject for job in console.jobs.of_kind("download") if job.running},
    }


async def find(request: Request) -> Response:
    """One box takes words, an id or a page's address."""
    typed = (await read_form(request)).get("model", "")
    if downloads.names_one_model(typed):
        return await _offer(request, typed, "offer")
    try:
        found = await search.search(typed, console_of(request).settings.console)
    except ConsoleError as error:
        return page_failure(request, error, "offer")
    return render(request, "parts/matches.html", {"matches": found})


async def check(request: Request) -> Response:
    """Of a model that a search has found. The answer goes below its row."""
    typed = (await read_form(request)).get("model", "")
    return await _offer(request, typed, f"offer-{key(typed)}")


async def _offer(request: Request, typed: str, target: str) -> Response:
    console = console_of(request)
    try:
        found = await preview.preview(typed, console.settings)
    except ConsoleError as error:
        return page_failure(request, error, target)
    known = console.catalog.models.get(found.id)
    offer = {
        "found": found,
        "other_revision": downloads.names_other_revision(typed),
        "limit": console.supervisor.limit(),
        "free": shutil.disk_usage(console.workspace.home.models).free,
        "present": known is not None and not known.problem,
    }
    return render(request, "parts/offer.html", offer)


async def download(request: Request) -> Response:
    form = await read_form(request)
    console_of(request).start_download(form.get("model", ""), flag(form, "force"))
    return done(request, link("/models", **{"for": form.get("for")}))


routes = [
    Route("/models/search", find, methods=["POST"]),
    Route("/models/check", check, methods=["POST"]),
    Route("/models/download", download, methods=["POST"]),
]
