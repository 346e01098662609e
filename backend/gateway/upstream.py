"""Send one request to a worker of either kind, and read its answer."""

import array
import base64
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from http import HTTPStatus

import aiohttp

from .. import wire
from ..common import large_bodies
from ..conversation.turns import Json
from ..errors import (
    BadRequest,
    ConsoleError,
    ContextExceeded,
    DoesNotFit,
    NotFound,
    WorkerFailed,
    WorkerStopped,
    about_field,
)
from ..protocols import sse
from ..protocols.base import Call
from ..supervisor.attached_worker import AttachedWorker
from ..supervisor.engine_http import context_overflow, error_text, json_object
from ..supervisor.loop_worker import LoopWorker
from ..supervisor.server_worker import ServerWorker
from ..supervisor.worker import Worker
from ..wire.messages import Message
from . import forms
from .engine_request import EngineRequest
from .reply_reader import ReplyReader

Listener = Callable[[wire.RequestEvent], None]


class GaveWay(WorkerFailed):
    """The worker has handed the request back."""

    def __init__(self) -> None:
        super().__init__(Message("The request was cancelled."))


async def converse(
    worker: Worker,
    request: EngineRequest,
    reader: ReplyReader,
    listener: Listener = lambda event: None,
    on_progress: Callable[[], None] = lambda: None,
    after_reading: Listener = lambda event: None,
) -> None:
    """Returns once the reply is complete. Leaving early stops the worker's work.

    `listener` hears each event of the step loop before the reader does, and `after_reading` after.
    """
    if isinstance(worker, LoopWorker):

        def follow(event: wire.RequestEvent) -> bool:
            listener(event)
            reader.follow(event)
            after_reading(event)
            on_progress()
            return reader.satisfied

        return await run_on_loop(worker, request, follow)
    parser = sse.Parser()
    async with _post(worker, request) as response:
        async for piece in response.content.iter_any():
            for chunk in parser.feed(piece):
                reader.feed(chunk)
                worker.stalls.advanced()
                on_progress()
                if reader.satisfied:
                    response.close()
                    return
    if reader.reply.finish_reason is None:
        if not parser.done:
            raise await worker.explain(Message("the stream ended before the reply did"))
        reader.reply.finish_reason = "stop"


async def ask_once(worker: Worker, request: EngineRequest, listener: Listener) -> tuple[Json, int]:
    """The answer to a request for embeddings or a ranking, and about its size in bytes."""
    if not isinstance(worker, LoopWorker):
        async with _post(worker, request) as response:
            data = await response.read()
        return await large_bodies.run(len(data), lambda: json_object(data)), len(data)
    events: list[wire.RequestEvent] = []

    def follow(event: wire.RequestEvent) -> bool:
        listener(event)
        events.append(event)
        return False

    await run_on_loop(worker, request, follow)
    vectors = [text for one in events if isinstance(one, wire.Embedded) for text in one.vectors]
    size = sum(map(len, vectors))
    return await large_bodies.run(size, lambda: _answer_of(events, request.call)), size


def _answer_of(events: list[wire.RequestEvent], call: Call) -> Json:
    wants_base64 = call.body.get("encoding_format") == "base64" and "dimensions" not in call.body
    items: dict[int, Json] = {}
    tokens = 0
    for event in events:
        match event:
            case wire.Accepted():
                tokens = event.prompt_tokens
            case wire.Embedded():
                for index, text in zip(event.indexes, event.vectors, strict=True):
                    vector = (
                        text if wants_base64 else array.array("f", base64.b64decode(text)).tolist()
                    )
                    items[index] = {"object": "embedding", "index": index, "embedding": vector}
            case wire.Reranked():
                for index, score in zip(event.indexes, event.scores, strict=True):
                    items[index] = {"index": index, "relevance_score": score}
            case wire.Ended():
                for index in event.summary.truncated:
                    items[index]["truncated"] = True
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    in_order = [items[index] for index in sorted(items)]
    if call.protocol.task == "rank":
        return {"results": in_order, "usage": usage}
    return {"object": "list", "data": in_order, "usage": usage}


@contextlib.contextmanager
def _working(worker: Worker) -> Iterator[None]:
    """Whatever else goes wrong while the console is stopping the worker, that is the cause."""
    try:
        if worker.stop_reason:
            raise WorkerFailed(worker.stop_reason)
        with worker.stalls.working():
            try:
                yield
            except BadRequest:
                worker.stalls.answered()
                raise
            worker.stalls.answered()
    except WorkerFailed as error:
        if worker.stop_reason:
            raise WorkerStopped(worker.stop_reason, code=worker.stop_code) from error
        raise


async def run_on_loop(
    worker: LoopWorker, request: EngineRequest, follow: Callable[[wire.RequestEvent], bool]
) -> None:
    with _working(worker):
        summary = await worker.run(request.id, request.data, follow)
        if summary and summary.failure:
            raise _error_for(summary.failure, request.call)


def _error_for(failure: wire.Failure, call: Call) -> ConsoleError:
    field = call.protocol.prompt_field
    match failure:
        case wire.TooLong(for_memory=False) if call.protocol.task == "rank":
            message = Message(
                "query takes {tokens} tokens, which leaves a document no room in the model's {limit}.",
                tokens=failure.tokens,
                limit=failure.limit,
            )
            return BadRequest(message, field, "context_length_exceeded")
        case wire.TooLong() if call.protocol.task == "transcribe":
            message = Message(
                "{model} is loaded, but the memory limit leaves it no room to transcribe. Raise "
                "memory_limit_gb, or choose a smaller model.",
                model=call.model,
            )
            return DoesNotFit(message, "model")
        case wire.TooLong():
            return ContextExceeded(
                failure.tokens, failure.limit, field, for_memory=failure.for_memory
            )
        case wire.GaveWay():
            return GaveWay()
        case wire.Unusable():
            field = forms.field_of(call) if failure.of_format else failure.field or field
            return BadRequest(about_field(field, failure.message), field)
        case wire.Fault():
            return WorkerFailed(Message("The engine failed: {reason}", reason=failure.message))


@contextlib.asynccontextmanager
async def _post(worker: Worker, request: EngineRequest) -> AsyncIterator[aiohttp.ClientResponse]:
    assert isinstance(worker, ServerWorker | AttachedWorker)
    with _working(worker):
        try:
            async with worker.post(
                f"/v1/{request.route}", request.data, request.key_id
            ) as response:
                if response.status != 200:
                    data = await response.read()
                    worker.stalls.answered()
                    raise _refusal(worker, request, response.status, data)
                yield response
        except aiohttp.ClientError as error:
            raise await worker.explain(error) from error


def _refusal(worker: Worker, request: EngineRequest, status: int, data: bytes) -> ConsoleError:
    reason = error_text(data)
    overflow = context_overflow(data)
    if overflow:  # an agent shortens its conversation only on our words for this
        return ContextExceeded(*overflow, request.call.protocol.prompt_field)
    engine = worker.launch.engine
    route = request.route
    is_optional = engine.is_foreign and route != "chat/completions"
    if status in (404, 405, 501) and (is_optional or reason == HTTPStatus(status).phrase):
        message = Message(
            "The engine {engine} has no /v1/{route}.", engine=engine.name, route=route
        )
        return BadRequest(message, "model")
    if status == 404:
        return NotFound(Message.quote(reason))
    if status < 500:
        field = request.call.protocol.prompt_field
        return BadRequest(about_field(field, Message.quote(reason)), field)
    return WorkerFailed(Message("The engine failed: {reason}", reason=reason))
