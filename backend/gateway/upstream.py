"""Send one request to a worker and read its answer."""

from collections.abc import Callable

import aiohttp

from ..errors import BadRequest, ConsoleError, NotFound, WorkerFailed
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
    options = {"id": request_id, **prepared.options}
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
            raise await worker.explain(EOFError("the stream ended before the reply did"))
        relay.reply.finish_reason = "stop"


def _relayed(relay: Relay, event: Json) -> list[Json]:
    try:
        return relay.feed(event)
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise WorkerFailed(
            f"The engine sent an event of an unknown shape: {event!r:.200}"
        ) from error


def _refusal(worker: Worker, route: str, status: int, data: bytes) -> ConsoleError:
    reason = error_text(data)
    optional = worker.launch.engine.kind == "command" and route != "chat/completions"
    if status in (404, 405, 501) and (optional or reason in ("Not Found", "Method Not Allowed")):
        return BadRequest(f"The engine {worker.launch.engine.name} has no /v1/{route}.", "model")
    if status == 404:
        return NotFound(reason)
    return BadRequest(reason) if status < 500 else WorkerFailed(f"The engine failed: {reason}")
