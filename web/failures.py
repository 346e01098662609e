"""An error, in the shape that the route's clients expect."""

from typing import NotRequired

from starlette.responses import JSONResponse
from typing_extensions import TypedDict

from ..backend.errors import ConsoleError, QueueFull
from ..backend.protocols import PROTOCOLS
from ..backend.protocols.base import Protocol
from ..backend.protocols.ollama import ROOT as OLLAMA_ROOT
from .paths import is_inference

RETRY_AFTER_SECONDS = 2
# OpenAI's and Anthropic's SDKs retry any 5xx, and any cut connection, unless they read this.
NO_RETRY = {"x-should-retry": "false"}


class Cause(TypedDict):
    message: str
    field: NotRequired[str]


class Failure(TypedDict):
    """An error under /api."""

    error: Cause


def _protocol_at(path: str) -> Protocol:
    if "/v1/messages" in path:
        return PROTOCOLS["messages"]
    if path.startswith(OLLAMA_ROOT) and "/v1/" not in path:
        return PROTOCOLS["ollama/chat"]
    return PROTOCOLS["chat/completions"]


def json_failure(path: str, error: ConsoleError) -> JSONResponse:
    headers = {}
    if isinstance(error, QueueFull):
        headers["retry-after"] = str(RETRY_AFTER_SECONDS)
    if error.is_final:
        headers |= NO_RETRY
    if error.request_id:
        headers["x-request-id"] = str(error.request_id)
    if is_inference(path):
        return JSONResponse(_protocol_at(path).error_body(error), error.status, headers)
    details = Cause(message=error.message)
    if error.field:
        details["field"] = error.field
    return JSONResponse(Failure(error=details), error.status, headers)
