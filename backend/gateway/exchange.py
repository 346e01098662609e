"""One request's course: its checks, its turn, the worker's reply, its end."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from .. import wire
from ..common import large_bodies
from ..conversation.reply import AT_LIMIT, LOOP_STOPPED
from ..errors import Cancelled, ConsoleError, QueueFull, WorkerFailed, message_of
from ..protocols.base import AnswerWriter, Call
from ..protocols.transcript_writer import TranscriptWriter
from ..settings.schema import ModelSettings
from ..store import redaction
from ..supervisor.run import LiveRun
from ..supervisor.worker import Worker
from ..watch import agent_loops, answer_schema
from ..wire.messages import Message
from . import engine_request, output_limit, raw_prompts, upstream
from .attachments import Readable
from .engine_request import EngineRequest
from .names import Named
from .record import Record
from .reply_reader import ReplyReader, read_usage
from .rescue import Rescuer
from .services import Services, admit
from .transcription import Transcription

NO_CALL = Message("The model made no tool call, though tool_choice required one.")
# A token with its likeliest alternatives, at most.
LOGPROB_BYTES = 1500
# A long reply is looked at once in this many tokens, since a look compresses its end.
LOOK_EVERY_TOKENS = 32
# Pages follow a reply's length this often.
SHOW_SECONDS = 0.25


class Exchange:
    """Runs as a task of its own, so that a slow client holds no worker's turn."""

    def __init__(
        self,
        services: Services,
        call: Call,
        record: Record,
        conclude: Callable[["Exchange", str], Awaitable[None]],
    ) -> None:
        """`conclude` writes the request's end to the log, with the given status."""
        self.call = call
        self.record = record
        self.writer = call.protocol.writer(call, record.reply)
        self.run: LiveRun | None = None
        self.image_digests: list[str] = []
        self.error: ConsoleError | None = None
        # Set when the request has been accepted by the model, or has ended.
        self.opened = asyncio.Event()
        self.accepted = False
        # Set when it needs its model no more, which is before the log has its end.
        self.served = asyncio.Event()
        # Each is set when it gets that far, or has ended.
        self.had_turn = asyncio.Event()
        self.prefilled = asyncio.Event()
        # What to send a streaming client, then None.
        self.frames: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._services = services
        self._conclude = conclude
        self.request: EngineRequest | None = None
        self._reader: ReplyReader | None = None
        self._rescuer: Rescuer | None = None
        self._transcription: Transcription | None = None
        if isinstance(self.writer, TranscriptWriter):
            self._transcription = Transcription(self.writer, record)
        self._answer_bytes = 0
        self._closing = False
        self._cancelled_as = "cancelled"
        self._stops_loops = False
        # The length at which a reply with no limit is next looked at.
        self._next_look: int | None = None
        self._shown_at = 0.0
        self.task = asyncio.create_task(self._run())

    @property
    def may_not_fit(self) -> bool:
        """The step loop has the prompt, and has yet to find that there is memory for it."""
        if self.run is None or self.accepted:
            return False
        return self.run.worker.launch.runs_loop and self.call.protocol.generates

    def for_client(self, error: ConsoleError) -> ConsoleError:
        """A worker's last words can quote any request that it has had. The log keeps them."""
        is_shared = self.run is not None and len(self.run.key_ids) > 1
        if self.record.row.key_id and is_shared and isinstance(error, WorkerFailed):
            return type(error)(redaction.message(error.message), code=error.code)
        return error

    @property
    def answer_bytes(self) -> int:
        """Roughly. An echo and a list of tokens grow with the request."""
        reply = self.record.reply
        logprobs = len(reply.logprobs) + len(reply.prompt_logprobs)
        size = self._answer_bytes + LOGPROB_BYTES * logprobs
        return size + self.call.size if reply.tokenized or self.call.body.get("echo") else size

    async def whole(self) -> bytes:
        """The reply as one document."""
        return await large_bodies.run(self.answer_bytes, self.writer.document)

    def keep_alive(self) -> None:
        """For a stream whose headers have gone out."""
        events = [] if self._closing else self.writer.keep_alive()
        self._send(self.call.protocol.keep_alive_comment + self.call.protocol.encode(events))

    def cancel(self, error: ConsoleError, status: str = "cancelled") -> None:
        if not self._closing and self.error is None:
            self._cancelled_as = status
            self.error = error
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
            self.error = self._own_fault(error)
        self._closing = True
        self.served.set()
        try:
            await self._close(status)
        finally:
            self.frames.put_nowait(None)
            for stage in (self.opened, self.had_turn, self.prefilled):
                stage.set()

    def _own_fault(self, error: Exception) -> ConsoleError:
        logging.exception("Request %d failed", self.record.row.id)
        return ConsoleError(Message("The console failed: {cause}", cause=message_of(error)))

    async def _close(self, status: str) -> None:
        try:
            if self._transcription:
                self._transcription.close()
            if self._reader:
                self._reader.finish()
            if self.call.protocol.generates and not self.error:
                record = self.record
                await answer_schema.check(
                    self.call.conversation, record.reply, record.watch, record.row.key_id
                )
            ending = self._ending()
        except Exception as error:  # whatever happens, the request must not stay in flight
            status, self.error = "failed", self._own_fault(error)
        # The log first: a client that has seen the end will find the request there.
        await self._conclude(self, status)
        if self.error:
            self.error = self.for_client(self.error)
            # The request of several choices tells of the first failure among them.
            events = [] if self.call.choice else self.writer.failure(self.error)
            ending = self.call.protocol.encode(events)
        self.frames.put_nowait(ending)

    def _ending(self) -> bytes:
        record, protocol = self.record, self.call.protocol
        record.settle()
        if record.row.key_id and self.run and self.run.worker.launch.engine.is_foreign:
            # That server has one cache for all keys, so its hits would tell of another's prompt.
            record.reply.cached_tokens = record.reply.timings = None
        if self.error:
            return b""
        conversation = self.call.conversation
        wants_call = conversation.tool_choice == "required" and protocol.generates
        if wants_call and not record.reply.calls and conversation.options.max_tokens != 0:
            record.add_note(NO_CALL)
        if not self.call.stream:
            return b""
        self._accept()
        closing = b"" if self.call.choice else protocol.closing
        return self._news() + protocol.encode(self.writer.finish()) + closing

    async def _serve(self) -> None:
        call, record, services = self.call, self.record, self._services
        try:
            named = await services.resolve(call.model)
            model = named.model
            record.row.model = model.id
            readable = await admit(services, call, named, record.row.key_id)
        finally:
            await self._keep_body()
        if self._transcription:
            await self._transcription.admit(model)
        self.image_digests = readable.image_digests
        finding = await large_bodies.run(
            call.size, lambda: agent_loops.find(call.conversation.turns)
        )
        if finding:
            record.flag(finding)
        slot = services.slot_of(model.id)
        arrived, loaded_before = time.perf_counter(), slot.load_clock()
        has_begun = False
        # Its request has been let in, and has only this choice in the queue.
        is_later_choice = bool(call.choice and call.choice.index)
        while True:
            had_turn = bool(self.run) or is_later_choice
            try:
                async with slot.turn(record.row.id, record.row.key_id, had_turn) as run:
                    if not has_begun:
                        self._count_wait(arrived, slot.load_clock() - loaded_before)
                    self._begin_on(run)
                    with run.serving(record.row):
                        if self._transcription:
                            return await self._transcription.run(run, self._after_window)
                        if self._rescuer and has_begun:
                            return await self._rescuer.converse(
                                run.worker, self._follow, self._emit
                            )
                        return await self._take_turn(run, slot.saved, named, readable)
            except upstream.GaveWay:
                has_begun = bool(self._transcription or (self._rescuer and self._rescuer.written))
                record.note_handed_back(has_begun)
            except QueueFull:  # another key's request has taken its place
                if not is_later_choice:
                    raise

    def _count_wait(self, arrived: float, loading: float) -> None:
        row = self.record.row
        row.stages = {"queue": max(0.0, time.perf_counter() - arrived - loading)}
        if loading:
            row.stages["load"] = loading

    def _begin_on(self, run: LiveRun) -> None:
        record = self.record
        self.run = run
        self.had_turn.set()
        record.row.run_id = run.row.id
        run.keeps_texts &= record.keep_texts
        run.key_ids.add(record.row.key_id)
        self._services.share_out_memory()

    async def _take_turn(
        self, run: LiveRun, saved: ModelSettings, named: Named, readable: Readable
    ) -> None:
        call, record = self.call, self.record
        if call.protocol.task == "load":
            return
        saved = saved.under_profile(named.values)
        self._stops_loops = saved.stop_loops
        request = self.request = await engine_request.prepare(
            call,
            readable.conversation,
            run.worker,
            saved,
            key_id=record.row.key_id,
        )
        self._next_look = output_limit.UNWATCHED_TOKENS if request.is_open_ended else None
        record.row.parameters = request.used | {"stream": call.stream}
        if named.profile:
            record.row.parameters |= {"profile": named.profile}
        for note in readable.notes + request.notes:
            if note not in record.row.notes:
                record.add_note(note)
        waited = sum(record.row.stages.values())
        record.row.stages = record.row.stages | {
            "prepare": time.perf_counter() - record.began - waited
        }
        await self._ask(run.worker, request, saved.rescue_loops)

    async def _keep_body(self) -> None:
        """A cancelled request has its body in the log too, and ahead of its end."""
        call, record = self.call, self.record
        if call.size <= large_bodies.INLINE_BYTES:
            record.keep_body(call)
        else:
            keeping = asyncio.create_task(
                large_bodies.run(call.size, lambda: record.keep_body(call))
            )
            try:
                await asyncio.shield(keeping)
            finally:
                await keeping

    async def _ask(self, worker: Worker, request: EngineRequest, rescue_scope: str) -> None:
        call = self.call
        record = self.record
        if not (worker.launch.runs_loop and call.protocol.generates):  # it tells of no prefill
            record.enter("prefill")
        if isinstance(self.writer, AnswerWriter):
            await self._ask_once(worker, request, self.writer)
            return
        self._reader = ReplyReader(call, worker.dialect, record.reply, record.watch)
        self._rescuer = Rescuer(
            rescue_scope, request, self._reader, record.watch, record.add_rescue
        )
        await self._rescuer.converse(worker, self._follow, self._emit)
        if call.protocol.task == "count" and record.reply.prompt_tokens is None:
            raise WorkerFailed(Message("The engine gives no token counts."))
        if not worker.launch.runs_loop:
            raw_prompts.check_logprobs_came(call, worker.launch.engine, record.reply)

    async def _ask_once(self, worker: Worker, request: EngineRequest, writer: AnswerWriter) -> None:
        answer, self._answer_bytes = await upstream.ask_once(worker, request, self._follow)
        read_usage(self.record.reply, answer.get("usage") or {})
        await large_bodies.run(self._answer_bytes, lambda: writer.take(answer))
        self.record.reply.finish_reason = "stop"

    def _follow(self, event: wire.RequestEvent) -> None:
        self.record.follow(event)
        if isinstance(event, wire.Accepted):
            raw_prompts.check_logprobs_size(self.call, event.prompt_tokens)
        # While it may yet be refused, a stream is not begun, so that the refusal has its status.
        if isinstance(event, wire.Started) and not event.may_not_fit:
            self._accept()
        now = time.monotonic()
        if not isinstance(event, wire.Decoded) or now - self._shown_at > SHOW_SECONDS:
            self._shown_at = now
            self._services.changes.notify()

    def _after_window(self) -> None:
        self._accept()
        self._emit()
        self._services.changes.notify()

    def _accept(self) -> None:
        if self.accepted:
            return
        self.accepted = True
        self.opened.set()
        if self.call.stream:
            self._send(self.call.protocol.encode(self.writer.begin()))

    def _emit(self) -> None:
        record = self.record
        if record.reply.first_output_at or record.reply.logprobs:
            record.enter("decode")
            self.prefilled.set()
            self._accept()
        if self.call.stream:
            self._send(self._news())
        self._stop_if_looping()

    def _news(self) -> bytes:
        events = self.record.reply.take_events()
        return self.call.protocol.encode([e for event in events for e in self.writer.write(event)])

    def _send(self, frames: bytes) -> None:
        if frames:
            self.frames.put_nowait(frames)

    def _stop_if_looping(self) -> None:
        record, reader = self.record, self._reader
        if reader is None or self._closing or record.reply.finish_reason:
            return
        if self._rescuer and self._rescuer.is_rescuing:
            return
        if self._stops_loops and record.watch.looping:
            reader.stop(LOOP_STOPPED)
            record.add_note(Message("The console stopped this reply: it was looping."))
        elif self._is_long_loop(reader):
            reader.stop(AT_LIMIT)
            record.add_note(
                Message(
                    "A reply with no limit goes past {tokens:,} tokens only while it is not "
                    "looping, and this one was.",
                    tokens=output_limit.UNWATCHED_TOKENS,
                )
            )

    def _is_long_loop(self, reader: ReplyReader) -> bool:
        tokens = max(reader.pieces, self.record.row.completion_tokens or 0)
        if self._next_look is None or tokens < self._next_look:
            return False
        self._next_look = tokens + LOOK_EVERY_TOKENS
        return self.record.watch.is_looping_now()
