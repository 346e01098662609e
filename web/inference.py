"""The routes under /v1."""

import asyncio
import contextlib
import functools
import time

from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ..backend.errors import ClientLeft, ConsoleError, TooLarge
from ..backend.gateway.choices import Choices
from ..backend.gateway.exchange import Exchange
from ..backend.protocols import PROTOCOLS, limits, unread
from ..backend.protocols.base import Protocol
from ..backend.wire.messages import Message
from .access import key_of
from .failures import NO_RETRY, json_failure
from .inputs import console_of, read_body
from .model_list import get_model, list_models
from .paths import OTHER_PATHS

# Keeping a JSON answer alive commits it to status 200, so it waits this many intervals first.
JSON_PATIENCE = 6
# And this many more for a refusal that agents must be able to read. By default the two come to
# four minutes, and Node's fetch waits five for headers.
REFUSAL_PATIENCE = 42
MAX_CLIENT_CHARACTERS = 200
CLIENT_LEFT = ClientLeft(Message("The client left."), code="cancelled")


class ExchangeResponse(Response):
    """Holds its headers back for a while, so that an early error can have its own status."""

    def __init__(self, exchange: Exchange | Choices, keep_alive_seconds: float) -> None:
        super().__init__()
        self._exchange = exchange
        self._interval = keep_alive_seconds
        self._id = {"x-request-id": str(exchange.record.row.id)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def notice_leaving() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._exchange.cancel(CLIENT_LEFT)

        listener = asyncio.create_task(notice_leaving())
        try:
            if self._exchange.call.stream:
                answer = await self._stream(scope, send)
            else:
                answer = await self._whole(scope, send)
            if answer:
                answer.headers.update(self._id)
                await answer(scope, receive, send)
        finally:
            listener.cancel()
            self._exchange.cancel(CLIENT_LEFT)

    async def _start(self, send: Send, media_type: str) -> None:
        headers = {
            "content-type": media_type,
            "cache-control": "no-store",
            "x-accel-buffering": "no",
            **NO_RETRY,  # it may yet fail, for a reason that is final
        }
        raw = [(name.encode(), value.encode()) for name, value in (headers | self._id).items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw})

    async def _stream(self, scope: Scope, send: Send) -> Response | None:
        exchange = self._exchange
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._interval):
                await exchange.opened.wait()
        if exchange.opened.is_set() and exchange.error and not exchange.accepted:
            return _failure(scope, exchange.error)
        await self._start(send, exchange.call.protocol.stream_type)
        if not exchange.opened.is_set():
            exchange.keep_alive()
        written_at = time.monotonic()

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(self._interval)
                if exchange.frames.empty() and time.monotonic() - written_at > self._interval / 2:
                    exchange.keep_alive()

        ticker = asyncio.create_task(keep_alive())
        try:
            while True:
                frame = await exchange.frames.get()
                if frame is None:
                    break
                await _write(send, frame)
                written_at = time.monotonic()
        finally:
            ticker.cancel()
        await _write(send, b"", last=True)
        return None

    async def _whole(self, scope: Scope, send: Send) -> Response | None:
        exchange = self._exchange
        await asyncio.wait([exchange.task], timeout=JSON_PATIENCE * self._interval)
        for _ in range(REFUSAL_PATIENCE):
            if exchange.may_not_fit:
                await asyncio.wait([exchange.task], timeout=self._interval)
        if exchange.task.done():
            if exchange.error:
                return _failure(scope, exchange.error)
            return Response(await exchange.whole(), media_type=exchange.writer.media_type)
        await self._start(send, exchange.writer.media_type)
        while not exchange.task.done():
            await _write(send, exchange.writer.while_waiting())
            await asyncio.wait([exchange.task], timeout=self._interval)
        if exchange.error:
            # Left unfinished on purpose: an SDK would take a complete 200 for a reply.
            await _write(send, to_json(exchange.call.protocol.error_body(exchange.error)))
        else:
            await _write(send, await exchange.whole(), last=True)
        return None


def _failure(scope: Scope, error: ConsoleError) -> Response:
    """Codex sends a request again after any status but 400, whatever the headers say."""
    response = json_failure(scope["path"], error)
    headers = Headers(scope=scope)
    client = f"{headers.get('originator')} {headers.get('user-agent')}"
    if error.is_final and "codex" in client.lower():
        response.status_code = 400
    return response


async def _write(send: Send, data: bytes, last: bool = False) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": not last})


async def infer(protocol: Protocol, request: Request) -> Response:
    return await answer(protocol, request, await body_of(request))


async def body_of(request: Request) -> bytes | TooLarge:
    """The gateway logs a refusal too."""
    try:
        return await read_body(request, limits.MAX_BODY_BYTES)
    except TooLarge as error:
        return error


async def answer(protocol: Protocol, request: Request, data: bytes | TooLarge) -> Response:
    console = console_of(request)
    client = request.headers.get("user-agent", "")[:MAX_CLIENT_CHARACTERS]
    is_resent = request.headers.get("x-stainless-retry-count", "0") != "0"
    try:
        exchange = await console.gateway.begin(protocol, data, client, key_of(request), is_resent)
    except ConsoleError as error:
        return _failure(request.scope, error)
    return ExchangeResponse(exchange, console.settings.console.keep_alive_seconds)


async def earlier_response(request: Request) -> Response:
    responses = console_of(request).gateway.earlier_responses
    response_id = request.path_params["id"]
    key = key_of(request)
    key_id = key.id if key else ""
    if request.method == "DELETE":
        await responses.delete(response_id, key_id)
        return JSONResponse({"id": response_id, "object": "response", "deleted": True})
    if request.query_params.get("stream", "").lower() == "true":
        raise unread.not_supported("stream", "true", "/v1/responses/{id}")
    return JSONResponse(await responses.get(response_id, key_id))


def _posted(path: str, protocol: Protocol) -> Route:
    return Route(path, functools.partial(infer, protocol), methods=["POST"])


def routes_under(prefix: str) -> list[Route]:
    protocols = [protocol for protocol in PROTOCOLS.values() if protocol.own_path is None]
    return [
        *(_posted(f"{prefix}/{protocol.route}", protocol) for protocol in protocols),
        Route(f"{prefix}/responses/{{id}}", earlier_response, methods=["GET", "DELETE"]),
        Route(f"{prefix}/models", list_models),
        Route(f"{prefix}/models/{{name:path}}", get_model),
    ]


routes = [
    *routes_under("/v1"),
    *(_posted(path, PROTOCOLS[route]) for path, route in OTHER_PATHS.items()),
]
