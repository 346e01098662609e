"""The models on this machine: load, unload and delete."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...backend.attached.listing import Listing
from ...backend.catalog.catalog import DOWNLOADED
from ...backend.catalog.checkpoint import Model
from ...backend.console import Console
from ...backend.errors import BadRequest
from ..inputs import ONLY_UNLOAD_IS_FORCED, console_of, flag, read_form
from ..rendering import Context, done, page
from .hub import suggested


def models(request: Request) -> Context:
    console = console_of(request)
    jobs = console.jobs.of_kind("download", "conversion", "copy")
    downloading = {job.subject for job in jobs if job.kind == "download" and job.running}
    found = console.catalog.scan_if_stale()
    missing = console.missing.all()
    return {
        "missing": {
            name: note for name, note in missing.items() if name not in console.catalog.models
        },
        "gone": missing,
        "models": [m for m in found if m.id not in downloading and not m.is_attached],
        "servers": _servers(console, found),
        "status_of": console.status_of,
        "folders": [folder for folder, _ in console.catalog.folders],
        "folder_problems": console.catalog.problems,
        "copies": {
            copy: console.workspace.models_that_need(copy.name)
            for copy in console.workspace.copies.all()
        },
        "jobs": jobs,
        "downloaded": DOWNLOADED,
        "suggested": suggested(request),
    }


def _servers(console: Console, found: list[Model]) -> list[Context]:
    listings = console.workspace.engines.listings
    return [
        {
            "name": name,
            "url": server.url,
            "listing": listings.latest.get(name, Listing()),
            "models": [model for model in found if model.is_attached and model.source == name],
        }
        for name, server in listings.servers().items()
    ]


async def operate(request: Request) -> Response:
    form = await read_form(request)
    action = request.scope["path"].rpartition("/")[2]
    force = flag(form, "force")
    if force and action != "unload":
        raise BadRequest(ONLY_UNLOAD_IS_FORCED, "force")
    await console_of(request).operate(action, form.get("model", ""), force=force)
    return done(request)


async def forget(request: Request) -> Response:
    await console_of(request).forget_model((await read_form(request)).get("model", ""))
    return done(request, "/models")


async def delete(request: Request) -> Response:
    await console_of(request).delete_model((await read_form(request)).get("model", ""))
    return done(request)


async def delete_copy(request: Request) -> Response:
    await console_of(request).delete_copy((await read_form(request)).get("name", ""))
    return done(request)


async def cancel_job(request: Request) -> Response:
    await console_of(request).jobs.cancel(request.path_params["id"])
    return done(request)


routes = [
    Route("/models", page("models.html", models)),
    *(
        Route(f"/models/{action}", operate, methods=["POST"])
        for action in ("load", "unload", "reload")
    ),
    Route("/models/forget", forget, methods=["POST"]),
    Route("/models/delete", delete, methods=["POST"]),
    Route("/models/copies/delete", delete_copy, methods=["POST"]),
    Route("/jobs/{id:int}/cancel", cancel_job, methods=["POST"]),
]
