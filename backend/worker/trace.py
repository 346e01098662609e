"""One request's passage through the worker, reported to the console as it happens."""

import asyncio
import contextlib
import json
import time
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from .channel import Channel, Message

HEADER = b"x-console-request"
TEXT_INTERVAL_SECONDS = 0.25


class Trace:
    def __init__(self, channel: Channel, options: Message) -> None:
        self._channel = channel
        self.options = options
        self.stages: dict[str, float] = {}
        self.summary: Message = {}
        self.notes: list[str] = []
        self.prompt_tokens = 0
        self.closed = False
        self.stop_work: Callable[[], None] | None = None
        self.prefill_began: float | None = None
        # Whatever an addition must remember about this request.
        self.scratch: dict[str, Any] = {}
        self._tokens = 0
        self._unsent_text: list[str] = []
        self._text_sent_at = 0.0

    def send(self, phase: str, **fields: Any) -> None:
        if "id" in self.options:
            self._channel.send("request", id=self.options["id"], phase=phase, **fields)

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.stages[name] = self.stages.get(name, 0.0) + time.perf_counter() - began

    def refuse(self, message: str, **fields: Any) -> ValueError:
        """The engine reports any exception as a 500; this tells the console that it is a 400."""
        self.summary["refusal"] = {"message": message, **fields}
        return ValueError(message)

    def add_text(self, text: str, tokens: int) -> None:
        """Keep the text as generated: the engine's parsers swallow tags."""
        self._tokens += tokens
        self._unsent_text.append(text)
        if time.monotonic() - self._text_sent_at > TEXT_INTERVAL_SECONDS:
            self._send_text()

    def _send_text(self) -> None:
        pieces, self._unsent_text = self._unsent_text, []
        self._text_sent_at = time.monotonic()
        self.send("decode", tokens=self._tokens, text="".join(pieces))

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        if self.stop_work:
            self.stop_work()
            self.stop_work = None
        if self._unsent_text:
            self._send_text()
        self.send("end", stages=dict(self.stages), notes=self.notes, **self.summary)


current: ContextVar[Trace] = ContextVar("trace")
# The engine's generation thread knows a request only by its uid.
by_uid: weakref.WeakValueDictionary[int, Trace] = weakref.WeakValueDictionary()


class TraceMiddleware:
    """Gives each POST a trace, and stops its work as soon as the console hangs up."""

    def __init__(self, app: Any, channel: Channel) -> None:
        self._app = app
        self._channel = channel

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
            return
        trace = Trace(self._channel, json.loads(dict(scope["headers"]).get(HEADER, b"{}")))
        messages: asyncio.Queue[Any] = asyncio.Queue()

        async def listen() -> None:
            while (message := await receive())["type"] != "http.disconnect":
                messages.put_nowait(message)
            trace.close()
            messages.put_nowait(message)

        async def relay() -> Any:
            message = await messages.get()
            if message["type"] == "http.disconnect":
                messages.put_nowait(message)  # every listener must hear it
            return message

        listener = asyncio.create_task(listen())
        token = current.set(trace)
        try:
            await self._app(scope, relay, send)
        finally:
            current.reset(token)
            listener.cancel()
            trace.close()
