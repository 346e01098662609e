"""One request's course: its checks, its turn, the worker's reply, its end."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ..activity import Activity
from ..catalog.checkpoint import Model
from ..changes import Changes
from ..errors import (
    BadRequest,
    ConsoleError,
    ContextExceeded,
    WorkerFailed,
    about_field,
    message_of,
)
from ..messages import Message
from ..settings.saved import SavedSettings
from ..supervisor.run import LiveRun
from ..supervisor.slot import Slot
from ..watch import agent_loops
from ..worker import wire
from . import images, parameters, upstream
from .protocols.base import Call, Json
from .record import Record

LOOP_STOPPED = "repetition"
NO_CALL = Message(
    "The model made no tool call. The engine asks for one in the prompt, but cannot force it."
)


class Cancelled(ConsoleError):
    # A 4xx that the SDKs do not retry.
    status = 499


@dataclass(frozen=True)
class Services:
    """What an exchange needs of the rest of the console."""

    settings: SavedSettings
    activity: Activity
    changes: Changes
    resolve_model: Callable[[str], Awaitable[Model]]
    slot_of: Callable[[str], Slot]
    # Writes the request's end to the log, with the given status.
    conclude: Callable[["Exchange", str], Awaitable[None]]


class Exchange:
    """Runs as a task of its own, so that a slow client holds no worker's turn."""

    def __init__(self, services: Services, call: Call, record: Record) -> None:
        self.call = call
        self.record = record
        self.relay = call.protocol.relay(call, record.reply)
        self.run: LiveRun | None = None
        self.image_digests: list[str] = []
        self.error: ConsoleError | None = None
        # Set when the request has been accepted by the model, or has ended.
        self.opened = asyncio.Event()
        self.accepted = False
        # What to send a streaming client, then None.
        self.frames: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._services = services
        self._closing = False
        self._cancelled_as = "cancelled"
        self._stops_loops = False
        self._reading = asyncio.timeout(None)
        self.task = asyncio.create_task(self._run())

    def cancel(self, reason: Message, status: str = "cancelled") -> None:
        if not self._closing and self.error is None:
            self._cancelled_as, self.error = status, Cancelled(reason, code="cancelled")
            # Deferred until the task has begun: cancelled before that, it would skip its cleanup.
            asyncio.get_running_loop().call_soon(self._interrupt)

    def _interrupt(self) -> None:
        if not self._closing:
            self.task.cancel()

    async def _run(self) -> None:
        status = "failed"
        try:
            with self._services.activity.busy():
                await self._serve()
            status, self.error = "done", None
        except asyncio.CancelledError:
            self.task.uncancel()
            status = self._cancelled_as
            self.error = self.error or Cancelled(Message("The request was cancelled."))
        except ConsoleError as error:
            self.error = error
        except Exception as error:
            logging.exception("Request %d failed", self.record.row.id)
            self.error = ConsoleError(
                Message("The console failed: {cause}", cause=message_of(error))
            )
        self._closing = True
        try:
            await self._close(status)
        finally:
            self.frames.put_nowait(None)
            self.opened.set()

    async def _close(self, status: str) -> None:
        self.record.settle()
        if self.call.requires_tool and not (self.error or self.record.reply.calls):
            self.record.add_note(NO_CALL)
        if self.error:
            ending = self.call.protocol.encode(self.relay.failure(self.error))
        else:
            ending = self.call.protocol.encode(self.relay.finish()) + self.call.protocol.closing
        # The log first: a client that has seen the end will find the request there.
        await self._services.conclude(self, status)
        self.frames.put_nowait(ending)

    async def _serve(self) -> None:
        call, record, services = self.call, self.record, self._services
        try:
            model = await services.resolve_model(call.model)
            record.row.model = model.id
            parameters.check_model(call, model, services.settings.of(model.id))
            allow_remote = services.settings.console.allow_remote_images
            self.image_digests = await images.check(call.images(), allow_remote)
        finally:
            record.keep_body(call.body, call.characters + sum(len(i.url) for i in call.images()))
            record.save()
        finding = agent_loops.find(record.chat["messages"])
        if finding:
            record.flag(finding)
        slot = services.slot_of(model.id)
        arrived, loaded_before = time.perf_counter(), slot.load_clock()
        async with slot.turn(record.row.id) as run:
            loading = slot.load_clock() - loaded_before
            record.row.stages = {"queue": max(0.0, time.perf_counter() - arrived - loading)}
            if loading:
                record.row.stages["load"] = loading
            self.run, record.row.run_id = run, run.row.id
            self._stops_loops = slot.saved.stop_loops
            await self._converse(run, parameters.prepare(call, run.worker, slot.saved))

    async def _converse(self, run: LiveRun, prepared: parameters.Prepared) -> None:
        worker, row = run.worker, self.record.row
        row.parameters = prepared.used() | {"stream": self.call.stream}
        if not worker.launch.corrections:
            self.record.enter("prefill")
        tool_format = worker.report.facts.tools
        if (
            tool_format
            and self.call.body.get("tools")
            and not self.call.protocol.streams_tool_calls
        ):
            self.record.watch.withheld_after = tool_format.call_start
        try:
            async with worker.following(row.id, self._follow):
                try:
                    async with self._reading:
                        await upstream.converse(worker, row.id, prepared, self.relay, self._emit)
                except TimeoutError:
                    if not self._reading.expired():
                        raise
                finally:
                    self._closing = True
        except ConsoleError as error:
            raise self._explained(error) from error

    def _explained(self, error: ConsoleError) -> ConsoleError:
        """The engine's error, or the more exact cause that the worker or the monitor knows."""
        field = self.call.protocol.prompt_field
        refusal = self.record.summary.refusal
        if isinstance(refusal, wire.TooLong):
            return ContextExceeded(refusal.tokens, refusal.limit, field)
        if refusal:
            if refusal.of_format:
                field = self.call.protocol.format_field
            return BadRequest(about_field(field, refusal.message), field)
        if type(error) is BadRequest and error.field is None:
            return BadRequest(about_field(field, error.message), field)
        if self.run and self.run.worker.stop_reason:
            return WorkerFailed(self.run.worker.stop_reason, code="memory_limit")
        return error

    def _follow(self, event: wire.RequestEvent) -> None:
        self.record.follow(event)
        if isinstance(event, wire.Started):
            self._accept()
        self._stop_if_looping()
        self._services.changes.notify()

    def _accept(self) -> None:
        self.accepted = True
        self.opened.set()

    def _emit(self, events: list[Json]) -> None:
        record = self.record
        if record.first_token_at is None and record.reply.first_output_at:
            record.enter("decode")
            self._accept()
        if events and self.call.stream:
            self.frames.put_nowait(self.call.protocol.encode(events))
        self._stop_if_looping()

    def _stop_if_looping(self) -> None:
        record = self.record
        under_way = not (self._closing or record.reply.finish_reason)
        if self._stops_loops and record.watch.looping and under_way:
            self.relay.satisfied, record.reply.finish_reason = True, LOOP_STOPPED
            record.add_note(Message("The console stopped this reply: it was looping."))
            self._reading.reschedule(0)  # the worker may be sending nothing to wake the reader
