"""Where inference requests come in, and are accounted for when they end."""

import asyncio
import contextlib
import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import replace

from ..cache.disk import DiskCache
from ..cache.misses import Misses
from ..cache.recent_prompts import Seen
from ..common import large_bodies
from ..common.units import GB
from ..errors import Cancelled, ConsoleError, NotFound, ShuttingDown, StoreUnavailable, Unauthorized
from ..process.activity import Activity
from ..protocols import choices, limits
from ..protocols.base import Call, Protocol
from ..protocols.responses import Responses
from ..protocols.responses_writer import ResponsesWriter
from ..store.keys import Key
from ..store.tables import Request
from ..store.upkeep import INTERRUPTED
from ..store.writer import Writer
from ..supervisor.loop_worker import LoopWorker
from ..supervisor.run import LiveRun
from ..supervisor.supervisor import Supervisor
from ..wire.messages import Message
from ..workspace import Workspace
from . import rendering
from .attempts import Attempts
from .choices import Choices
from .earlier_responses import EarlierResponses
from .exchange import Exchange
from .listing import Listing
from .logged_items import token_of
from .names import Names
from .record import Record
from .services import Services
from .work_ahead import WorkAhead

# A command revokes a key by changing a file, which is read this often while a named key is in use.
REVOCATION_SECONDS = 0.25


class Gateway:
    def __init__(
        self,
        workspace: Workspace,
        supervisor: Supervisor,
        writer: Writer,
        cache: DiskCache,
        activity: Activity,
    ) -> None:
        self.settings = workspace.settings
        self.in_flight: dict[int, Exchange] = {}
        self.misses = Misses(workspace.home.root / "recent-prompts.gz")
        self.on_end: Callable[[Request], None] = lambda request: None
        # Takes the size of each body that has been dealt with.
        self.on_body: Callable[[int], None] = lambda size: None
        self.names = Names(workspace, supervisor)
        self.listing = Listing(self.names, workspace.settings, supervisor)
        self.earlier_responses = EarlierResponses(workspace.home.root, workspace.requests)
        self._writer = writer
        self._cache = cache
        self._supervisor = supervisor
        self._keys = workspace.keys
        self._named_key_arrived = asyncio.Event()
        self._with_choices: set[Choices] = set()
        self._attempts = Attempts()
        self._ahead = WorkAhead()
        self._ids = itertools.count(workspace.requests.last_id() + 1)
        self._services = Services(
            settings=workspace.settings,
            activity=activity,
            changes=supervisor.changes,
            resolve=self.names.resolve,
            slot_of=supervisor.slot,
            share_out_memory=supervisor.room.share_out,
        )

    async def begin(
        self,
        protocol: Protocol,
        data: bytes | ConsoleError,
        client: str,
        key: Key | None = None,
        is_resent: bool = False,
    ) -> Exchange | Choices:
        """Log the request and start it. One that is malformed is logged too, and raises.

        `is_resent` says that the client's library is trying again, and no person has asked for it.
        """
        record = self._new_record(protocol, client, key)
        row = record.row
        try:
            if isinstance(data, ConsoleError):
                raise data
            await self._writer.room_for(len(data))
            call = await self._read(protocol, data, record)
            # After any error in a stream, Claude Code sends the request again without one.
            if is_resent or (client.startswith("claude-cli/") and not call.stream):
                await self._attempts.refuse_if_final(row.key_id, call)
        except ConsoleError as error:
            self.on_body(len(data) if isinstance(data, bytes) else limits.MAX_BODY_BYTES)
            record.close("failed", error)
            self.on_end(row)
            await self._writer.flush()
            error.request_id = row.id
            raise
        row.route = call.protocol.route
        if choices.count(call) == 1:
            return self._start(call, record)

        def start_choice(one: Call) -> Exchange:
            assert one.choice
            note = Message(
                "It is choice {index:,} of request {first}, which asked for {count:,}.",
                index=one.choice.index,
                first=row.id,
                count=one.choice.count,
            )
            own = self._new_record(protocol, client, key) if one.choice.index else record
            own.row.model = row.model
            return self._start(replace(one, notes=[note, *one.notes]), own)

        several = Choices(call, start_choice)
        self._with_choices.add(several)
        several.task.add_done_callback(lambda task: self._with_choices.discard(several))
        return several

    def _new_record(self, protocol: Protocol, client: str, key: Key | None) -> Record:
        row = Request(
            id=next(self._ids),
            created_at=time.time(),
            model="",
            route=protocol.route,
            status="queued",
            client=client,
            key=key.name if key else None,
            key_id=key.id if key else "",
        )
        return Record(row, self._writer, self.settings.console.store_bodies)

    def _start(self, call: Call, record: Record) -> Exchange:
        row = record.row
        call.token = token_of(row)
        row.notes = list(call.notes)
        self._ahead.give_way(row.key_id, call.conversation.turns)
        self.in_flight[row.id] = exchange = Exchange(self._services, call, record, self._conclude)
        if row.key_id:
            self._named_key_arrived.set()
        return exchange

    async def end_revoked(self) -> None:
        """End each request whose key is revoked, for as long as the console runs."""
        while True:
            await self._named_key_arrived.wait()
            await asyncio.sleep(REVOCATION_SECONDS)
            named = [one for one in self.in_flight.values() if one.record.row.key_id]
            if not named:
                self._named_key_arrived.clear()
            with contextlib.suppress(StoreUnavailable):  # an unreadable file revokes nobody
                accepted = {key.id for key in self._keys.all()}
                for exchange in named:
                    if exchange.record.row.key_id not in accepted:
                        message = Message("Its key was revoked while this request ran.")
                        exchange.cancel(Unauthorized(message, code="invalid_api_key"))

    async def render(self, protocol: Protocol, data: bytes) -> rendering.Rendered:
        """The prompt that this request would give. It loads the model, and is not logged."""
        try:
            return await rendering.render(self._services, await self._read(protocol, data))
        finally:
            self.on_body(len(data))

    async def _read(self, protocol: Protocol, data: bytes, record: Record | None = None) -> Call:
        notes: list[Message] = []

        def read() -> Call:
            body, characters = protocol.parse(data, notes)
            try:
                return protocol.validate(body, characters)
            except ConsoleError:
                if record:
                    record.note_refused(body.get(protocol.prompt_field))
                raise
            finally:
                if record and isinstance(body.get("model"), str):
                    record.row.model = body["model"][:200]

        call = await large_bodies.run(len(data), read)
        call.size = len(data)
        if isinstance(protocol, Responses):
            call = await self.earlier_responses.completed(call, record.row.key_id if record else "")
        call.notes += notes
        return call

    def cancel(self, request_id: int) -> None:
        """A request with several choices has its first one's number, also once that has ended."""
        with_choices = {several.record.row.id: several for several in self._with_choices}
        request = self.in_flight.get(request_id) or with_choices.get(request_id)
        if request is None:
            raise NotFound(Message("Request {number} is not in flight.", number=request_id))
        message = Message("The admin cancelled this request.")
        request.cancel(Cancelled(message, code="cancelled"))

    async def _conclude(self, exchange: Exchange, status: str) -> None:
        record, run = exchange.record, exchange.run
        row = record.row
        row.finish_reason = exchange.writer.finish_reason()
        try:
            if isinstance(exchange.writer, ResponsesWriter):
                await self.earlier_responses.keep(exchange.writer, row.key_id, status == "done")
            choice = exchange.call.choice
            if not (choice and choice.index):  # or choices would pass for retries of each other
                await self._attempts.link(row, exchange.call, status)
            if exchange.error:
                error = exchange.for_client(exchange.error)
                await self._attempts.note_error(row.key_id, exchange.call, error)
            could_hit = row.prefilled_tokens and not record.conversation.scores_prompt
            if run and record.summary.prompt is not None and could_hit:
                record.judge_cache = functools.partial(
                    self.misses.judge,
                    now=_seen(exchange, run, record.summary.prompt),
                    turns=record.conversation.turns,
                    lost_at=self._cache.lost_at,
                )
        finally:
            try:
                record.close(status, exchange.error, run.seconds_saved(row) if run else 0)
            finally:
                del self.in_flight[row.id]
                self._services.changes.notify()
            if run:
                run.count(row)
            if run and status == "done" and exchange.call.protocol.generates:
                self._supervisor.learning.take_from_outside(run, row)
            self.on_end(row)
            self.on_body(exchange.call.size)
        if status == "done" and run and exchange.request and isinstance(run.worker, LoopWorker):
            self._ahead.add(run.worker, exchange.request, record.reply)
        if not self.in_flight:
            self._ahead.start()
        await self._writer.flush()

    def wait_of(self, exchange: Exchange) -> tuple[str, int | None] | None:
        """Why it is held up, if it is, and the number of the request that it waits for."""
        row = exchange.record.row
        if exchange.run is None:
            slot = self._supervisor.slots.get(row.model)
            if slot is None:
                return None
            return "place" if slot.run and slot.run.row.ready_at else "load", None
        waits = exchange.record.waits
        if waits is None or waits.reason is None:
            return None
        for other in list(self.in_flight.values()):
            if other.run is exchange.run and other.request and other.request.id == waits.other_id:
                return waits.reason, other.record.row.id
        return (waits.reason, None) if waits.other_id is None else None

    def up_to_date(self, rows: list[Request]) -> list[Request]:
        """With the figures so far of those in flight, whose rows are saved only now and then."""
        in_flight = dict(self.in_flight)
        return [in_flight[row.id].record.so_far() if row.id in in_flight else row for row in rows]

    async def close(self) -> None:
        for several in self._with_choices:  # so that they begin no more
            several.cancel(ShuttingDown(INTERRUPTED), "interrupted")
        exchanges = list(self.in_flight.values())
        for exchange in exchanges:
            exchange.cancel(ShuttingDown(INTERRUPTED), "interrupted")
        await asyncio.gather(*(exchange.task for exchange in exchanges), return_exceptions=True)
        self._ahead.stop()


def _seen(exchange: Exchange, run: LiveRun, prompt: str) -> Seen:
    record, settings = exchange.record, run.row.settings
    row, tokens = record.row, record.row.prompt_tokens or 0
    ended_at = row.created_at + (row.ttft_seconds or row.total_seconds or 0)
    kv = run.worker.report.facts.kv
    size = tokens * kv.bytes_per_token + kv.fixed_bytes if kv else 0
    return Seen(
        request_id=row.id,
        key_id=row.key_id or None,
        run_id=run.row.id,
        began_at=ended_at - row.stages.get("prefill", 0),
        ended_at=ended_at,
        prompt=prompt,
        images=exchange.image_digests,
        tools=[tool.name for tool in record.conversation.described_tools],
        tokens=tokens,
        cached=row.cached_tokens or 0,
        computed=row.prefilled_tokens or 0,
        identity=run.worker.launch.cache_identity(),
        prefix_cache=settings["prefix_cache"],
        ssd_cache=settings["ssd_cache"],
        fits_in_ram=settings["hot_cache_gb"] is None or size <= settings["hot_cache_gb"] * GB,
        ram_evictions=record.summary.ram_evictions,
        had_no_room_to_read=record.summary.had_no_room_to_read,
        may_store_text=record.keep_texts,
    )
