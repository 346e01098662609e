"""Each worker's life: what it ran with, what it took, and its log."""

import itertools
from typing import Any

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from ...backend.engines.registry import SERVER_VERSION
from ...backend.process.children import tail
from ...backend.settings.saved import DEFAULTS
from ...backend.store.requests import MAX_ID
from ...backend.store.tables import Run
from ...backend.supervisor import stages
from ..inputs import console_of, whole_number
from ..rendering import Context, done, page
from .relevance import settings_of_run

PAGE_ROWS = 40
CHARTED_RUNS = 12
SHOWN_LOG_BYTES = 1_000_000


def _what_changed(run: Run, before: Run) -> dict[str, tuple[Any, Any]]:
    def described(run: Run) -> dict[str, Any]:
        versions = {name: run.packages.get(name) for name in ("mlx-vlm", "mlx", SERVER_VERSION)}
        return {"weights": run.fingerprint[:8], **versions, **run.asked}

    old = described(before)
    return {
        name: (old[name], new) for name, new in described(run).items() if old.get(name, new) != new
    }


def runs(request: Request) -> Context:
    query = request.query_params
    before = whole_number(query.get("before"), "before", MAX_ID)
    console = console_of(request)
    rows = console.runs(PAGE_ROWS + 1, query.get("model", ""), before)
    shown = rows[:PAGE_ROWS]
    changes: dict[int, dict[str, tuple[Any, Any]]] = {}
    for model in {run.model for run in shown}:
        changes |= _changes(console.runs(PAGE_ROWS + 1, model, before))
    charted = {}
    for model in sorted(console.workspace.runs.last_working()):
        if query.get("model", "") in ("", model):
            charted[model] = console.loaded_runs(CHARTED_RUNS + 1, model)
    return {
        "rows": shown,
        "has_older": len(rows) > PAGE_ROWS,
        "changes": changes,
        "charted": {model: runs[:CHARTED_RUNS][::-1] for model, runs in charted.items() if runs},
        "charted_changes": {model: _changes(runs) for model, runs in charted.items()},
    }


def _changes(newest_first: list[Run]) -> dict[int, dict[str, tuple[Any, Any]]]:
    return {run.id: _what_changed(run, before) for run, before in itertools.pairwise(newest_first)}


def one(request: Request) -> Context:
    console = console_of(request)
    run = console.run(request.path_params["id"])
    return {
        "run": run,
        "timings": stages.summarize(run.stages),
        "defaults": DEFAULTS.model_dump(),
        "all_settings": settings_of_run(console, run),
    }


def log(request: Request) -> Response:
    console = console_of(request)
    run = console.run(request.path_params["id"])
    text = tail(console.supervisor.log_path(run.id), SHOWN_LOG_BYTES) or run.log_tail
    return PlainTextResponse(text or "The log is empty, or older than retention_days.")


async def reset(request: Request) -> Response:
    await console_of(request).reset_timings(request.path_params["id"])
    return done(request)


routes = [
    Route("/runs", page("runs.html", runs)),
    Route("/runs/{id:int}", page("run.html", one)),
    Route("/runs/{id:int}/log", log),
    Route("/runs/{id:int}/reset", reset, methods=["POST"]),
]
