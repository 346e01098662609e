"""The ASGI application."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from ..backend.console import Console
from ..backend.errors import ConsoleError
from ..backend.home import PROJECT
from ..backend.wire.messages import Message
from . import api, inference, ollama, pages
from .access import Access, guards
from .catch_up import CatchUp
from .failures import json_failure
from .metrics import Metrics
from .paths import is_page, with_hint
from .rendering import page_failure

STATUS_NAMES = {404: Message("Not Found"), 405: Message("Method Not Allowed")}


def create_app(console: Console, access: Access) -> Starlette:
    @contextlib.asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        async with console.running():
            yield

    workspace = console.workspace
    app = Starlette(
        routes=[
            *inference.routes,
            *ollama.routes,
            *api.routes,
            *pages.routes,
            Route("/health", health),
            Route("/metrics", Metrics(console).respond),
            Mount("/static", StaticFiles(directory=PROJECT / "static")),
        ],
        middleware=[
            *guards(access, console.settings, workspace.keys, workspace.home.identity()),
            Middleware(CatchUp, writer=console.writer),
        ],
        exception_handlers={
            ConsoleError: explain,
            HTTPException: explain,
            ClientDisconnect: ignore,
        },
        lifespan=lifespan,
    )
    app.state.console = console
    app.state.access = access
    return app


async def health(request: Request) -> Response:
    return JSONResponse({"status": "ok"})


async def explain(request: Request, raised: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(raised, HTTPException):
        reason = STATUS_NAMES.get(raised.status_code, raised.detail)
        problem = Message(
            "{reason}: {method} {path}.", reason=reason, method=request.method, path=path[:200]
        )
        error = ConsoleError(with_hint(problem, path))
        error.status = raised.status_code
        if is_page(path) and not _is_browser(request):
            return json_failure(f"/v1{path}", error)
    else:
        assert isinstance(raised, ConsoleError)
        error = raised
    if is_page(path):
        return await asyncio.to_thread(page_failure, request, error)
    return json_failure(path, error)


def _is_browser(request: Request) -> bool:
    """An API client asks for no page, and names no language."""
    headers = request.headers
    return "text/html" in headers.get("accept", "") or headers.get("accept-language", "*") != "*"


async def ignore(request: Request, raised: Exception) -> Response:
    return Response(status_code=499)
