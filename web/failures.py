"""An error, in the shape that the route's clients expect."""

from starlette.responses import JSONResponse

from ..backend.errors import ConsoleError, QueueFull
from ..backend.protocols import PROTOCOLS

RETRY_AFTER_SECONDS = 2
# The SDKs retry any 5xx, and each retry of these would fail the same way.
NOT_WORTH_RETRYING = ("memory_limit", "insufficient_memory")


def is_page(path: str) -> bool:
    return not path.startswith(("/v1/", "/api/")) and path != "/metrics"


def json_failure(path: str, error: ConsoleError) -> JSONResponse:
    headers = {}
    if isinstance(error, QueueFull):
        headers["retry-after"] = str(RETRY_AFTER_SECONDS)
    if error.code in NOT_WORTH_RETRYING:
        headers["x-should-retry"] = "false"
    if error.request_id:
        headers["x-request-id"] = str(error.request_id)
    if path.startswith("/v1/"):
        route = "messages" if path.startswith("/v1/messages") else "chat/completions"
        return JSONResponse(PROTOCOLS[route].error_body(error), error.status, headers)
    details: dict[str, str] = {"message": error.message}
    if error.field:
        details["field"] = error.field
    return JSONResponse({"error": details}, error.status, headers)
