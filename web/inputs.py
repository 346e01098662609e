"""Read what a request brings, with errors that name the field."""

import math
from typing import Any

from starlette.requests import Request

from ..backend.console import Console
from ..backend.errors import BadRequest, TooLarge
from ..backend.gateway import limits
from ..backend.store.requests import MAX_ID

MAX_ADMIN_BYTES = 1_000_000


def console_of(request: Request) -> Console:
    console: Console = request.app.state.console
    return console


async def read_body(request: Request, limit: int) -> bytes:
    too_large = TooLarge(f"The body is larger than {limit // 1_000_000} MB.", "body")
    if int(request.headers.get("content-length") or 0) > limit:
        raise too_large
    pieces, size = [], 0
    async for piece in request.stream():
        pieces.append(piece)
        if (size := size + len(piece)) > limit:
            raise too_large
    return b"".join(pieces)


async def read_json(request: Request) -> dict[str, Any]:
    return limits.parse(await read_body(request, MAX_ADMIN_BYTES))[0]


def whole_number(text: str | None, name: str, default: int, most: int = MAX_ID) -> int:
    if not text:
        return default
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= most):
        raise BadRequest(f"{name} must be a whole number from 0 to {most:,}.", name)
    return int(text)


def seconds(text: str | None, name: str) -> float | None:
    try:
        if text and not math.isfinite(float(text)):
            raise ValueError
        return float(text) if text else None
    except ValueError:
        raise BadRequest(f"{name} must be a number of seconds.", name) from None


async def read_form(request: Request) -> dict[str, str]:
    """Its text fields. Of several with one name the last counts, as a checkbox needs."""
    async with request.form() as form:
        return {name: value for name, value in form.multi_items() if isinstance(value, str)}
