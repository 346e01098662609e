"""The request log, one request's page, and the exports."""

import asyncio
import contextlib
import shlex
import time

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from ...backend.console import Console
from ...backend.conversation.turns import Conversation
from ...backend.errors import ConsoleError, NotFound
from ...backend.gateway.record import prompt_digest
from ...backend.log import export
from ...backend.protocols import PROTOCOLS, conversation_of
from ...backend.settings.saved import DEFAULTS
from ...backend.store import usage
from ...backend.store.tables import STATUSES
from ...backend.supervisor import stages
from ...backend.wire.messages import Message
from .. import excerpts
from ..inputs import console_of, read_query, whole_number
from ..log_filter import LogQuery, read_filter
from ..rendering import Context, attachment, done, page, render

PAGE_ROWS = 50
PROMPT_PARAMETERS = ("enable_thinking", "chat_template_kwargs")
WITHIN = {
    3600: Message("Last hour"),
    86_400: Message("Last day"),
    604_800: Message("Last week"),
    2_592_000: Message("Last 30 days"),
}
# A run's, and the load that a request may wait for.
STAGES = ("queue", "load", *stages.STAGES[1:])


def log(request: Request) -> Context:
    console = console_of(request)
    rows = console.workspace.requests.newest(read_filter(request.query_params), PAGE_ROWS + 1)
    rows = console.gateway.up_to_date(rows)
    kept = {
        name: value
        for name, value in request.query_params.items()
        if name not in ("before", "live")
    }
    return {"rows": rows[:PAGE_ROWS], "has_older": len(rows) > PAGE_ROWS, "filters": kept}


def log_filters(request: Request) -> Context:
    console = console_of(request)
    asked = read_query(LogQuery, request.query_params)
    models = {*console.catalog.models, *console.workspace.runs.last_working(), asked.model}
    key_ids = console.workspace.keys.ids()
    totals = usage.totals(console.workspace.database, key_ids, usage.MOST_DAYS, "key")
    used = {row.key for row in totals}
    keys = sorted({*used, request.query_params.get("key", "")} - {""})
    return {
        "asked": asked,
        "models": sorted(models - {""}),
        "keys": keys,
        "statuses": STATUSES,
        "within": WITHIN,
    }


def one(request: Request) -> Context:
    console, request_id = console_of(request), request.path_params["id"]
    exchange = console.gateway.in_flight.get(request_id)
    if exchange:
        record = exchange.record
        row = record.so_far()
        reply = record.reply.as_stored() if record.keep_texts else None
        # The log's copy of a finding ends where the loop was first seen.
        findings = [f for f in row.findings if "channel" not in f] + list(record.watch.findings)
    else:
        stored = console.workspace.requests.get(request_id, with_body=False)
        row, reply, findings = stored.request, stored.reply, stored.request.findings
    run = None
    with contextlib.suppress(NotFound):
        run = console.run(row.run_id or 0)
    return {
        "row": row,
        "endpoint": PROTOCOLS[row.route].path,
        "wait": console.gateway.wait_of(exchange) if exchange else None,
        "now": time.time(),
        "reply": reply,
        "findings": findings,
        "loops": {f["channel"]: f for f in findings if f["kind"] == "loop"},
        "stages": {name: row.stages[name] for name in STAGES if name in row.stages},
        "run": run,
        "defaults": DEFAULTS.model_dump(),
        "place": console.workspace.conversations.links_of([row.id]).get(row.id),
        "attempts": console.workspace.requests.attempts(row),
    }


def one_body(request: Request) -> Context:
    route, conversation = _conversation(console_of(request), request.path_params["id"])
    context: Context = {"excerpt": None, "has_prompt": PROTOCOLS[route].task in ("chat", "count")}
    if conversation:
        context["excerpt"] = excerpts.of(
            conversation, whole_number(request.query_params.get("to"), "to", 0)
        )
    return context


def one_message(request: Request) -> Response:
    _, conversation = _conversation(console_of(request), request.path_params["id"])
    number = request.path_params["number"]
    if not conversation or not 1 <= number <= len(conversation.turns):
        raise NotFound(Message("This request has no message {number}.", number=number))
    return PlainTextResponse(excerpts.whole_text(conversation.turns[number - 1]))


def _conversation(console: Console, request_id: int) -> tuple[str, Conversation | None]:
    """With its route. None if the request's body is not kept."""
    exchange = console.gateway.in_flight.get(request_id)
    if exchange:
        record = exchange.record
        return record.row.route, record.conversation if record.keep_texts else None
    stored = console.workspace.requests.get(request_id)
    route = stored.request.route
    return route, conversation_of(route, stored.body) if stored.body else None


async def prompt(request: Request) -> Response:
    """It is rendered again, since storing every prompt would defeat the log's sharing of history."""
    console = console_of(request)
    stored = await asyncio.to_thread(console.workspace.requests.get, request.path_params["id"])
    row = stored.request
    as_it_ran = {name: row.parameters[name] for name in PROMPT_PARAMETERS if name in row.parameters}
    context: Context = {"rendered": None, "error": None}
    try:
        body = stored.replayable_body() | as_it_ran | {"model": row.model}
        data = await asyncio.to_thread(to_json, body)
        rendered = await console.gateway.render(PROTOCOLS[row.route], data)
        context |= {"rendered": rendered, "then": stored.prompt_digest}
        context["now"] = prompt_digest(rendered.prompt)
    except ConsoleError as error:
        context["error"] = error.message
    return await asyncio.to_thread(render, request, "parts/prompt.html", context)


async def cancel(request: Request) -> Response:
    console_of(request).gateway.cancel(request.path_params["id"])
    return done(request)


async def replay(request: Request) -> Response:
    console = console_of(request)
    stored = await asyncio.to_thread(console.workspace.requests.get, request.path_params["id"])
    body = {name: value for name, value in stored.body_with_seed().items() if name != "stream"}
    data = await asyncio.to_thread(to_json, body)
    client = Message("replay of request {number}", number=stored.request.id)
    exchange = await console.gateway.begin(PROTOCOLS[stored.request.route], data, client)
    return done(request, f"/requests/{exchange.record.row.id}")


def curl(request: Request) -> Response:
    """The body goes in a quoted here-document: the shell expands nothing, and no length is too long."""
    stored = console_of(request).workspace.requests.get(request.path_params["id"])
    body = to_json(stored.body_with_seed())
    key = ""
    if request.app.state.access.key:
        key = ' -H "Authorization: Bearer $MLX_CONSOLE_API_KEY"'
    url = shlex.quote(str(request.base_url).rstrip("/") + PROTOCOLS[stored.request.route].path)
    command = f"curl -N {url} -H 'Content-Type: application/json'{key} --data-binary @- <<'JSON'"
    return PlainTextResponse(b"\n".join([command.encode(), body, b"JSON\n"]))


def export_requests(request: Request) -> Response:
    suffix = request.scope["path"].rpartition(".")[2]
    write, media_type = {
        "jsonl": (export.json_lines, "application/x-ndjson"),
        "csv": (export.csv_lines, "text/csv"),
    }[suffix]
    requests, where = console_of(request).workspace.requests, read_filter(request.query_params)
    requests.newest(where, 1)  # a bad filter is refused before the download begins
    return StreamingResponse(
        write(requests, where), 200, attachment(f"requests.{suffix}"), media_type
    )


routes = [
    Route("/requests", page("requests.html", log, log_filters)),
    Route("/requests/export.jsonl", export_requests),
    Route("/requests/export.csv", export_requests),
    Route("/requests/{id:int}", page("request.html", one, one_body)),
    Route("/requests/{id:int}/messages/{number:int}", one_message),
    Route("/requests/{id:int}/curl", curl),
    Route("/requests/{id:int}/prompt", prompt, methods=["POST"]),
    Route("/requests/{id:int}/cancel", cancel, methods=["POST"]),
    Route("/requests/{id:int}/replay", replay, methods=["POST"]),
]
