"""The overview, and its memory chart."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...backend.planning import memory
from ...backend.store import series
from ...backend.store.requests import Filter
from ...backend.supervisor.status import ModelStatus
from ...backend.wire.messages import Message
from ..inputs import console_of, read_form, whole_number
from ..rendering import Context, done, page
from .hub import suggested

SPANS = {
    900: Message("15 minutes"),
    21_600: Message("6 hours"),
    172_800: Message("2 days"),
    2_592_000: Message("30 days"),
}
FIGURES = ("process", "active", "cached", "peak")
RECENT = 10


def _is_shown(status: ModelStatus) -> bool:
    """The console has unloaded nothing of an attached server's, so it does not say that it has."""
    return status.state != "unloaded" or bool(status.last_run and not status.is_attached)


def overview(request: Request) -> Context:
    console = console_of(request)
    supervisor = console.supervisor
    used, total = memory.of_machine()
    recent = console.workspace.requests.newest(Filter(), RECENT + len(console.gateway.in_flight))
    in_flight = [exchange.record.so_far() for exchange in list(console.gateway.in_flight.values())]
    missing = console.missing.all()
    statuses = list(filter(_is_shown, console.statuses()))
    usable = [model for model in console.catalog.models.values() if not model.problem]
    chatting = [model for model in usable if model.chats]
    return {
        "statuses": [status for status in statuses if status.run or status.id not in missing],
        "settings_of": console.settings.of,
        "missing": missing,
        "notices": console.notices.all(),
        "has_models": bool(usable),
        "suggested": None if chatting else suggested(request),
        "held": sum(status.memory_bytes or 0 for status in statuses if not status.is_attached),
        "spare": supervisor.spare.memory(),
        "limit": supervisor.limit(),
        "machine_used": used,
        "machine_total": total,
        "memory_method": memory.METHOD,
        "cache_bytes": console.cache.usage()[0],
        "cache_limit": console.settings.console.cache_limits().cap,
        "in_flight": in_flight,
        "recent": [row for row in recent if row.id not in console.gateway.in_flight][:RECENT],
        "jobs": console.jobs.all(),
        "now": time.time(),
        "spans": SPANS,
        "api_url": f"{request.base_url}v1",
    }


def memory_chart(request: Request) -> Response:
    console = console_of(request)
    span = whole_number(request.query_params.get("span"), "span", 900, max(SPANS)) or 900
    interval, rows = series.memory(console.workspace.database, span)
    unsaved = [
        (int(at // interval * interval), *s)
        for at, samples in console.monitor.unsaved
        for s in samples
    ]
    start = int((time.time() - span) // interval * interval)
    times = list(range(start, int(time.time()) + 1, interval))
    points: dict[str, dict[int, Sequence[Any]]] = defaultdict(dict)
    for row in rows:
        points[row[1]][row[0]] = row
    for row in unsaved:
        known = points[row[1]].get(row[0])
        if known is None or row[2] > known[2]:
            points[row[1]][row[0]] = row
    gap = (None,) * (2 + len(FIGURES))
    lines = []
    for model, by_time in sorted(points.items()):
        _, _, *columns = zip(*(by_time.get(at, gap) for at in times), strict=True)
        named = zip(FIGURES if model else FIGURES[:1], columns, strict=False)
        lines += [{"model": model, "figure": name, "values": values} for name, values in named]
    starts = console.workspace.runs.starts_since(start)
    marks = [{"at": at, "model": model, "reason": reason} for at, model, reason in starts]
    chart = {"x": times, "lines": lines, "marks": marks}
    return Response(to_json(chart), media_type="application/json")


async def dismiss(request: Request) -> Response:
    """A model's rollback, or with no model, the gap in the log."""
    console = console_of(request)
    form = await read_form(request)
    if "model" in form:
        console.dismiss_error(form["model"])
    else:
        console.writer.dismiss_gap()
    return done(request)


routes = [
    Route("/", page("overview.html", overview)),
    Route("/charts/memory", memory_chart),
    Route("/notices/dismiss", dismiss, methods=["POST"]),
]
