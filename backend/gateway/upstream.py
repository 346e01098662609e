"""Send one request to a worker and read its answer."""

from collections.abc import Callable
from dataclasses import replace
from http import HTTPStatus

import aiohttp

from ..errors import BadRequest, ConsoleError, NotFound, WorkerFailed
from ..messages import Message
from ..supervisor.worker import Worker, error_text, json_object
from . import sse
from .parameters import Prepared
from .protocols.base import Json, Relay


async def converse(
    worker: Worker,
    request_id: int,
    prepared: Prepared,
    relay: Relay,
    emit: Callable[[list[Json]], None],
) -> None:
    """Returns once the reply is complete. Leaving hangs up, which stops the worker's work."""
    protocol = relay.call.protocol
    body = protocol.for_worker(prepared.body)
    options = replace(prepared.options, id=request_id)
    try:
        async with worker.post(f"/v1/{protocol.route}", body, options) as response:
            if response.status != 200:
                raise _refusal(worker, protocol.route, response.status, await response.read())
            if not protocol.generates:
                relay.feed(json_object(await response.read()))
                return
            parser = sse.Parser()
            async for piece in response.content.iter_any():
                for event in parser.feed(piece):
                    emit(_relayed(relay, event))
                    if relay.satisfied:
                        response.close()
                        return
    except aiohttp.ClientError as error:
        raise await worker.explain(error) from error
    if relay.reply.finish_reason is None:
        if not parser.done:
            raise await worker.explain(Message("the stream ended before the reply did"))
        relay.reply.finish_reason = "stop"


def _relayed(relay: Relay, event: Json) -> list[Json]:
    try:
        return relay.feed(event)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise WorkerFailed(
            Message(
                "The engine sent an event of an unknown shape: {event}", event=repr(event)[:200]
            )
        ) from error


def _refusal(worker: Worker, route: str, status: int, data: bytes) -> ConsoleError:
    reason = error_text(data)
    optional = worker.launch.engine.kind == "command" and route != "chat/completions"
    if status in (404, 405, 501) and (optional or reason == HTTPStatus(status).phrase):
        return BadRequest(
            Message(
                "The engine {engine} has no /v1/{route}.",
                engine=worker.launch.engine.name,
                route=route,
            ),
            "model",
        )
    if status == 404:
        return NotFound(Message.quote(reason))
    if status < 500:
        return BadRequest(Message.quote(reason))
    return WorkerFailed(Message("The engine failed: {reason}", reason=reason))
