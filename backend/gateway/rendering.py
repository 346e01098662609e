"""The exact text that a request would give its model."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from .. import wire
from ..conversation.reply import Reply
from ..errors import BadRequest
from ..protocols.base import Call
from ..watch.reply_watch import ReplyWatch
from ..wire.messages import Message
from . import engine_request, upstream
from .reply_reader import ReplyReader
from .services import Services, admit

# It is not in the log, so it takes its turn under a number that no request has.
_numbers = itertools.count(-1, -1)


@dataclass(frozen=True)
class Rendered:
    prompt: str
    tokens: int | None
    notes: Sequence[str]


async def render(services: Services, call: Call) -> Rendered:
    named = await services.resolve(call.model)
    model = named.model
    readable = await admit(services, call, named)
    slot = services.slot_of(model.id)
    events: list[wire.RequestEvent] = []
    async with slot.turn(next(_numbers)) as run:
        worker = run.worker
        if not worker.launch.runs_loop:
            raise BadRequest(
                Message(
                    "The engine {engine} does not show its prompts. The built-in one does.",
                    engine=worker.launch.engine.name,
                ),
                "model",
            )
        settings = slot.saved.under_profile(named.values)
        request = await engine_request.prepare(
            call, readable.conversation, worker, settings, render_only=True
        )
        watch = ReplyWatch()
        reader = ReplyReader(call, worker.dialect, Reply(watch), watch)
        await upstream.converse(worker, request, reader, events.append)
    notes = call.notes + readable.notes + request.notes
    prompt = next((event.summary.prompt for event in events if isinstance(event, wire.Ended)), None)
    return Rendered(prompt or "", reader.reply.prompt_tokens, notes)
