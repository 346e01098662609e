"""The log is written in batches. A page or an API call waits for them, so that it is never behind."""

from starlette.types import ASGIApp, Receive, Scope, Send

from ..backend.store.writer import Writer
from .paths import is_inference

NEVER_WAIT = ("/static/", "/health", "/metrics")


def _reads_log(path: str) -> bool:
    return not (path.startswith(NEVER_WAIT) or is_inference(path))


class CatchUp:
    def __init__(self, app: ASGIApp, writer: Writer) -> None:
        self._app = app
        self._writer = writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "GET" and _reads_log(scope["path"]):
            await self._writer.catch_up()
        await self._app(scope, receive, send)
