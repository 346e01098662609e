"""Keys for inference only: make one, and revoke one."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...backend.errors import ConsoleError
from ...backend.store import usage
from ..inputs import console_of, read_form
from ..rendering import Context, done, page, page_failure, render

USAGE_DAYS = 30


def keys(request: Request) -> Context:
    workspace = console_of(request).workspace
    totals = usage.totals(workspace.database, workspace.keys.ids(), USAGE_DAYS, "key")
    return {
        "keys": workspace.keys.all(),
        "used": {row.key: row for row in totals},
        "has_own_key": request.app.state.access.key is not None,
    }


async def add(request: Request) -> Response:
    console, name = console_of(request), (await read_form(request)).get("name", "")
    try:
        secret = await asyncio.to_thread(console.workspace.keys.add, name)
    except ConsoleError as error:
        return page_failure(request, error, "key-problem")
    console.changes.notify()
    return render(request, "parts/new_key.html", {"name": name.strip(), "secret": secret})


async def remove(request: Request) -> Response:
    name = (await read_form(request)).get("name", "")
    await asyncio.to_thread(console_of(request).workspace.keys.remove, name)
    return done(request)


routes = [
    Route("/keys", page("keys.html", keys)),
    Route("/keys/add", add, methods=["POST"]),
    Route("/keys/remove", remove, methods=["POST"]),
]
