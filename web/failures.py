"""An error, in the shape that the route's clients expect."""

from typing import NotRequired

from starlette.responses import JSONResponse
from typing_extensions import TypedDict

from ..backend.errors import ConsoleError, QueueFull
from ..backend.protocols import PROTOCOLS

RETRY_AFTER_SECONDS = 2
# OpenAI's and Anthropic's SDKs retry any 5xx, and any cut connection, unless they read this.
NO_RETRY = {"x-should-retry": "false"}


class Cause(TypedDict):
    message: str
    field: NotRequired[str]


class Failure(TypedDict):
    """An error under /api."""

    error: Cause


def is_page(path: str) -> bool:
    return not path.startswith(("/v1/", "/api/")) and path != "/metrics"


def json_failure(path: str, error: ConsoleError) -> JSONResponse:
    headers = {}
    if isinstance(error, QueueFull):
        headers["retry-after"] = str(RETRY_AFTER_SECONDS)
    if error.is_final:
        headers |= NO_RETRY
    if error.request_id:
        headers["x-request-id"] = str(error.request_id)
    if path.startswith("/v1/"):
        route = "messages" if path.startswith("/v1/messages") else "chat/completions"
        return JSONResponse(PROTOCOLS[route].error_body(error), error.status, headers)
    details = Cause(message=error.message)
    if error.field:
        details["field"] = error.field
    return JSONResponse(Failure(error=details), error.status, headers)
