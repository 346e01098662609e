"""The JSON API under /api."""

import asyncio
from dataclasses import asdict
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ..backend import large_bodies
from ..backend.catalog.checkpoint import Model
from ..backend.console import Console
from ..backend.errors import BadRequest
from ..backend.messages import Message
from ..backend.missing_models import STILL_LOADED
from ..backend.protocols import PROTOCOLS, limits
from ..backend.settings.saved import CONSOLE
from ..backend.store.tables import Run
from ..backend.supervisor import stages
from ..backend.supervisor.run import LiveRun
from ..backend.supervisor.supervisor import outcome
from .inputs import console_of, read_body, read_json, whole_number
from .log_filter import read_filter

MAX_ROWS = 10_000
MOST_FORECAST_TOKENS = 100_000_000
RENDERED_ROUTES = [route for route, protocol in PROTOCOLS.items() if protocol.task == "chat"]
MODEL_DETAILS = ("kind", "size_bytes", "quantization", "context_length", "source")


def _model(console: Console, model_id: str, model: Model | None) -> dict[str, Any]:
    """`model` is None for one that still runs, though its folder has gone."""
    described: dict[str, Any] = {"id": model_id, "state": "unloaded"}
    described |= dict.fromkeys(
        ("pid", "memory_bytes", "memory_parts", "error", "run_id", "mlx", "path")
    )
    described |= {name: getattr(model, name, None) for name in MODEL_DETAILS}
    if model:
        described["error"] = model.problem
        described["path"] = str(model.path).encode(errors="replace").decode()
    slot = console.supervisor.slots.get(model_id)
    if slot:
        described["state"] = slot.state
        described["error"] = slot.error or described["error"]
        if slot.run:
            described |= _live_figures(slot.run)
            if model is None:
                described["error"] = slot.error or STILL_LOADED
    return described


def _live_figures(run: LiveRun) -> dict[str, Any]:
    child, status = run.worker.child, run.worker.status
    return {
        "pid": child.pid if child else None,
        "memory_bytes": run.memory,
        "memory_parts": run.memory_parts(),
        "run_id": run.row.id,
        "mlx": {
            "active": status.active,
            "cached": status.cached,
            "peak": status.peak,
            "hot_cache": status.hot_cache,
            "image_cache": status.image_cache,
        },
    }


async def models(request: Request) -> Response:
    console = console_of(request)
    await asyncio.to_thread(console.catalog.scan)
    found = console.catalog.models
    ids = dict.fromkeys([*found, *(run.row.model for run in console.supervisor.runs())])
    return JSONResponse({"models": [_model(console, name, found.get(name)) for name in ids]})


def _model_id(body: dict[str, Any]) -> str:
    model_id = body.get("model")
    if not isinstance(model_id, str):
        raise BadRequest(Message('The body must be {{"model": ID}}.'), "model")
    return model_id


async def forget(request: Request) -> Response:
    await console_of(request).forget_model(_model_id(await read_json(request)))
    return JSONResponse({})


async def operate(request: Request) -> Response:
    console = console_of(request)
    body = await read_json(request)
    model_id, action = _model_id(body), request.scope["path"].rpartition("/")[2]
    operation = await console.operate(action, model_id, force=body.get("force") is True)
    wait = request.query_params.get("wait", "").lower() in ("true", "1")
    if wait:
        await outcome(operation)
    else:
        await asyncio.sleep(0)  # let it begin, so that the state below is the new one
    state = _model(console, model_id, console.catalog.models.get(model_id))
    return JSONResponse(state, 200 if wait else 202)


async def settings(request: Request) -> Response:
    console = console_of(request)
    scope = request.query_params.get("model", CONSOLE)
    if request.method == "PATCH":
        await console.change_settings(scope, await read_json(request))
    elif scope != CONSOLE:
        await asyncio.to_thread(console.missing.get, scope)
    return JSONResponse(asdict(console.settings_of(scope)))


def requests(request: Request) -> Response:
    limit = whole_number(request.query_params.get("limit"), "limit", 50, MAX_ROWS)
    console = console_of(request)
    rows = console.workspace.requests.newest(read_filter(request.query_params), limit)
    return _large_json({"requests": [row.model_dump() for row in console.gateway.up_to_date(rows)]})


def one_request(request: Request) -> Response:
    console = console_of(request)
    stored = console.workspace.requests.get(request.path_params["id"])
    (row,) = console.gateway.up_to_date([stored.request])
    return _large_json({**row.model_dump(), "body": stored.body, "reply": stored.reply})


def _large_json(document: dict[str, Any]) -> Response:
    return Response(large_bodies.encode(document), media_type="application/json")


async def cancel(request: Request) -> Response:
    console_of(request).gateway.cancel(request.path_params["id"])
    return JSONResponse({}, 202)


async def render(request: Request) -> Response:
    route = request.query_params.get("route", "")
    if route not in RENDERED_ROUTES:
        raise BadRequest(Message("route must be one of {routes}.", routes=RENDERED_ROUTES), "route")
    data = await read_body(request, limits.MAX_BODY_BYTES)
    return JSONResponse(vars(await console_of(request).gateway.render(PROTOCOLS[route], data)))


def runs(request: Request) -> Response:
    console, query = console_of(request), request.query_params
    limit = whole_number(query.get("limit"), "limit", 50, MAX_ROWS)

    def described(run: Run) -> dict[str, Any]:
        timings = [asdict(summary) for summary in stages.as_listed(run.stages)]
        return run.model_dump() | {"stages": timings}

    return JSONResponse({"runs": list(map(described, console.runs(limit, query.get("model", ""))))})


def forecast(request: Request) -> Response:
    query = request.query_params
    if not query.get("model"):
        raise BadRequest(Message("Name a model: add ?model=ID."), "model")
    tokens = whole_number(query.get("tokens"), "tokens", 0, MOST_FORECAST_TOKENS)
    outlook = console_of(request).outlook(query["model"])
    if not query.get("tokens"):
        tokens = outlook.longest
    return JSONResponse(
        {
            "peak_bytes": outlook.peak(max(1, tokens)),
            "largest_context": outlook.longest,
            "measured": outlook.forecast.measured,
        }
    )


def notices(request: Request) -> Response:
    console = console_of(request)
    if request.method == "DELETE":
        console.notices.dismiss(request.path_params["id"])
    return JSONResponse({"notices": list(map(vars, console.notices.all()))})


async def cache(request: Request) -> Response:
    console = console_of(request)
    if request.method == "DELETE":
        model_id = request.query_params.get("model") or None
        await console.clear_cache(model_id)
    total, folders = await asyncio.to_thread(console.cache.usage, fresh=True)
    usable = await asyncio.to_thread(console.usable_cache_names)
    return JSONResponse(
        {
            "disk_bytes": total,
            "limit_bytes": int(console.settings.console.cache_limits().cap),
            "ram_bytes": {run.row.model: run.cache_bytes for run in console.supervisor.runs()},
            "folders": [
                {
                    "model": folder.model,
                    "disk_bytes": folder.size,
                    "entries": folder.entries,
                    "usable": folder.name in usable,
                    "settings": folder.about,
                }
                for folder in folders
            ],
            "warnings": console.cache.warnings,
        }
    )


async def jobs(request: Request) -> Response:
    console = console_of(request)
    if request.method == "DELETE":
        await console.jobs.cancel(request.path_params["id"])
    names = ("id", "kind", "subject", "step", "fraction", "error", "running")
    return JSONResponse(
        {"jobs": [{n: getattr(job, n) for n in names} for job in console.jobs.all()]}
    )


routes = [
    Route("/api/models", models),
    *(Route(f"/api/models/{a}", operate, methods=["POST"]) for a in ("load", "unload", "reload")),
    Route("/api/models/forget", forget, methods=["POST"]),
    Route("/api/settings", settings, methods=["GET", "PATCH"]),
    Route("/api/requests", requests),
    Route("/api/requests/{id:int}", one_request),
    Route("/api/requests/{id:int}/cancel", cancel, methods=["POST"]),
    Route("/api/render", render, methods=["POST"]),
    Route("/api/jobs", jobs),
    Route("/api/jobs/{id:int}", jobs, methods=["DELETE"]),
    Route("/api/runs", runs),
    Route("/api/notices", notices),
    Route("/api/notices/{id}", notices, methods=["DELETE"]),
    Route("/api/forecast", forecast),
    Route("/api/cache", cache, methods=["GET", "DELETE"]),
]
