"""An error, in the shape that the route's clients expect."""

from starlette.responses import JSONResponse

from ..backend.errors import ConsoleError, QueueFull
from ..backend.gateway.protocols import PROTOCOLS

RETRY_AFTER_SECONDS = 2
# The SDKs retry any 5xx, and each retry of these would fail the same way.
HOPELESS = ("memory_limit", "insufficient_memory")


def is_page(path: str) -> bool:
    return not path.startswith(("/v1/", "/api/")) and path != "/metrics"


def json_failure(path: str, error: ConsoleError) -> JSONResponse:
    headers = {"retry-after": str(RETRY_AFTER_SECONDS)} if isinstance(error, QueueFull) else {}
    if error.code in HOPELESS:
        headers["x-should-retry"] = "false"
    if path.startswith("/v1/"):
        route = "messages" if path.startswith("/v1/messages") else "chat/completions"
        body = PROTOCOLS[route].error_body(error)
    else:
        body = {
            "error": {"message": error.message} | ({"field": error.field} if error.field else {})
        }
    return JSONResponse(body, error.status, headers)
