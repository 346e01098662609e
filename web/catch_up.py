"""The log is written in batches. A page or an API call waits for them, so that it is never behind."""

from starlette.types import ASGIApp, Receive, Scope, Send

from ..backend.store.writer import Writer

NEVER_WAIT = ("/v1/", "/static/", "/health", "/metrics")


class CatchUp:
    def __init__(self, app: ASGIApp, writer: Writer) -> None:
        self._app = app
        self._writer = writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "GET" and not scope["path"].startswith(NEVER_WAIT):
            await self._writer.catch_up()
        await self._app(scope, receive, send)
