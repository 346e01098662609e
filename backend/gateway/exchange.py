"""One request's course: its checks, its turn, the worker's reply, its end."""

import asyncio
import logging
import time
from typing import TYPE_CHECKING

from ..errors import BadRequest, ConsoleError, ContextExceeded, WorkerFailed
from ..processes import Message
from ..supervisor.run import LiveRun
from ..watch import agent_loops
from . import images, parameters, upstream
from .protocols.base import Call, Json
from .record import Record

if TYPE_CHECKING:
    from .gateway import Gateway

LOOP_STOPPED = "repetition"
NO_CALL = "The model made no tool call. The engine asks for one in the prompt, but cannot force it."


class Cancelled(ConsoleError):
    # A 4xx that the SDKs do not retry.
    status = 499


class Exchange:
    """Runs as a task of its own, so that a slow client holds no worker's turn."""

    def __init__(self, gateway: "Gateway", call: Call, record: Record) -> None:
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
        self._gateway = gateway
        self._closing = False
        self._cancelled_as = "cancelled"
        self._stops_loops = False
        self._reading = asyncio.timeout(None)
        self.task = asyncio.create_task(self._run())

    def cancel(self, reason: str, status: str = "cancelled") -> None:
        if not self._closing and self.error is None:
            self._cancelled_as, self.error = status, Cancelled(reason, code="cancelled")
            # Soon, not now: a task that has not begun would end without running its cleanup.
            asyncio.get_running_loop().call_soon(self._interrupt)

    def _interrupt(self) -> None:
        if not self._closing:
            self.task.cancel()

    async def _run(self) -> None:
        status = "failed"
        try:
            with self._gateway.activity.busy():
                await self._serve()
            status, self.error = "done", None
        except asyncio.CancelledError:
            self.task.uncancel()
            status = self._cancelled_as
            self.error = self.error or Cancelled("The request was cancelled.")
        except ConsoleError as error:
            self.error = error
        except Exception as error:
            logging.exception("Request %d failed", self.record.row.id)
            self.error = ConsoleError(f"The console failed: {type(error).__name__}: {error}")
        self._closing = True
        try:
            await self._close(status)
        finally:
            self.frames.put_nowait(None)
            self.opened.set()

    async def _close(self, status: str) -> None:
        self.record.settle()
        if self.call.requires_tool and not (self.error or self.record.reply.calls):
            self.record.row.notes = [*self.record.row.notes, NO_CALL]
        if self.error:
            ending = self.call.protocol.encode(self.relay.failure(self.error))
        else:
            ending = self.call.protocol.encode(self.relay.finish()) + self.call.protocol.closing
        # The log first: a client that has seen the end will find the request there.
        await self._gateway.conclude(self, status)
        self.frames.put_nowait(ending)

    async def _serve(self) -> None:
        call, record, gateway = self.call, self.record, self._gateway
        try:
            model = await gateway.resolve(call.model)
            record.row.model = model.id
            parameters.check_model(call, model, gateway.settings.of(model.id))
            allow_remote = gateway.settings.console.allow_remote_images
            self.image_digests = await images.check(call.images(), allow_remote)
        finally:
            record.keep_body(call.body, call.characters + sum(len(i.url) for i in call.images()))
            record.save()
        if finding := agent_loops.find(record.chat["messages"]):
            record.flag(finding)
        slot = gateway.supervisor.slot(model.id)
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
        if self.call.body.get("tools") and not self.call.protocol.streams_tool_calls:
            self.record.watch.withheld_after = worker.report["facts"].get("tool_call_start")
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
        field = self.call.protocol.prompt_field
        refusal = self.record.trace.get("refusal")
        if refusal and "tokens" in refusal:
            return ContextExceeded(refusal["tokens"], refusal["limit"], field)
        if refusal:
            field = self.call.protocol.format_field if "format" in refusal else field
            return BadRequest(f"{field}: {refusal['message']}", field)
        if type(error) is BadRequest and error.field is None:
            return BadRequest(f"{field}: {error.message}", field)
        if self.run and self.run.worker.stop_reason:
            return WorkerFailed(self.run.worker.stop_reason, code="memory_limit")
        return error

    def _follow(self, event: Message) -> None:
        self.record.follow(event)
        if event["phase"] == "started":
            self._accept()
        self._stop_if_looping()
        self._gateway.changes.notify()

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
            record.row.notes = [
                *record.row.notes,
                "The console stopped this reply: it was looping.",
            ]
            self._reading.reschedule(0)  # the worker may be sending nothing to wake the reader
