"""A request for several choices. Each is an `Exchange` of its own, and they share one answer.

A choice begins only when the one before it has its turn. So a request has at most one place in its
model's queue, and other requests get their turns between its choices.
"""

import asyncio
import logging
from collections.abc import Callable

from pydantic_core import to_json

from ..common import large_bodies
from ..conversation.turns import Json
from ..errors import Cancelled, ConsoleError, message_of
from ..protocols import choices, sse
from ..protocols.base import Call
from ..protocols.chat_writer import ChoiceWriter, Usage
from ..wire.messages import Message
from .exchange import Exchange

# An attached server gives every request a turn, and has a queue of its own.
MOST_AT_ONCE = 16
OTHER_FAILED = Message("Another choice of its request has failed or was cancelled.")


class Choices:
    """To the route that sends its answer, it is as an `Exchange` is."""

    def __init__(self, call: Call, start: Callable[[Call], Exchange]) -> None:
        """`start` logs one choice and starts it."""
        self.call = call
        self.error: ConsoleError | None = None
        self.opened = asyncio.Event()
        self.frames: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._start = start
        self._calls = choices.split(call)
        self._running: dict[Exchange, asyncio.Task[None]] = {}
        self._usage = Usage()
        # By their indexes, if it is not streamed.
        self._finished: dict[int, Json] = {}
        self._answer_bytes = 0
        self._first = self._begin(next(self._calls))
        self.record = self._first.record
        self.writer = _writer_of(self._first)
        self.task = asyncio.create_task(self._run())

    @property
    def accepted(self) -> bool:
        return self._first.accepted

    @property
    def may_not_fit(self) -> bool:
        return any(exchange.may_not_fit for exchange in self._running)

    async def whole(self) -> bytes:
        in_order = [self._finished[index] for index in sorted(self._finished)]
        answer = self.writer.with_choices(in_order, self._usage)
        return await large_bodies.run(self._answer_bytes, lambda: to_json(answer))

    def keep_alive(self) -> None:
        """A choice that has ended gets no more events."""
        running = next(iter(self._running), None)
        if running:
            running.keep_alive()
        else:
            self.frames.put_nowait(sse.KEEP_ALIVE)

    def cancel(self, error: ConsoleError, status: str = "cancelled") -> None:
        if not self.task.done():
            self.error = self.error or error
            for exchange in self._running:
                exchange.cancel(error, status)

    def _begin(self, call: Call) -> Exchange:
        exchange = self._start(call)
        self._running[exchange] = asyncio.create_task(self._follow(exchange))
        return exchange

    async def _run(self) -> None:
        try:
            await self._first.opened.wait()
            if self.accepted:
                self.opened.set()
            await self._begin_the_rest()
        except Exception as error:
            self._fail_by_own_fault(error)
        await asyncio.gather(*self._running.values())
        protocol = self.call.protocol
        if self.error:
            self.frames.put_nowait(protocol.encode(self.writer.failure(self.error)))
        else:
            ending = protocol.encode(self.writer.usage_chunks(self._usage))
            self.frames.put_nowait(ending + protocol.closing)
        self.frames.put_nowait(None)
        self.opened.set()

    async def _begin_the_rest(self) -> None:
        latest = self._first
        for call in self._calls:
            assert call.choice and latest.call.choice
            if call.choice.repeats_prompt and not latest.call.choice.repeats_prompt:
                await latest.prefilled.wait()  # the cache then has the prompt for the others
            await latest.had_turn.wait()
            while len(self._running) >= MOST_AT_ONCE:
                await asyncio.wait(self._running.values(), return_when=asyncio.FIRST_COMPLETED)
            if latest.error and latest in self._running:
                await self._running[latest]
            if self.error:
                return
            latest = self._begin(call)

    async def _follow(self, exchange: Exchange) -> None:
        watcher = asyncio.create_task(self._end_others_if_it_fails(exchange))
        try:
            while (frames := await exchange.frames.get()) is not None:
                if frames:
                    self.frames.put_nowait(frames)
            if exchange.error:
                self._fail(self._naming_its_prompt(exchange.error, exchange))
            else:
                await self._keep(exchange)
        except Exception as error:
            self._fail_by_own_fault(error)
        finally:
            watcher.cancel()
            del self._running[exchange]

    async def _end_others_if_it_fails(self, exchange: Exchange) -> None:
        """At once, or a choice that waits would load a model that was just unloaded."""
        await exchange.served.wait()
        if exchange.error:
            self._fail(self._naming_its_prompt(exchange.for_client(exchange.error), exchange))

    async def _keep(self, exchange: Exchange) -> None:
        writer = _writer_of(exchange)
        self._usage.add(writer)
        if not self.call.stream:
            size = exchange.answer_bytes
            self._answer_bytes += size
            self._finished[writer.index] = await large_bodies.run(size, writer.choice)

    def _naming_its_prompt(self, error: ConsoleError, exchange: Exchange) -> ConsoleError:
        choice = exchange.call.choice
        assert choice
        if error.field == "prompt" and choice.count > self.call.body.get("n", 1):
            error.field = f"prompt[{choice.prompt_index}]"
        return error

    def _fail(self, error: ConsoleError) -> None:
        if self.error is None:
            self.error = error
            self.cancel(Cancelled(OTHER_FAILED, code="cancelled"))

    def _fail_by_own_fault(self, error: Exception) -> None:
        logging.exception("Request %d failed", self.record.row.id)
        self._fail(ConsoleError(Message("The console failed: {cause}", cause=message_of(error))))


def _writer_of(exchange: Exchange) -> ChoiceWriter:
    assert isinstance(exchange.writer, ChoiceWriter)
    return exchange.writer
