"""One worker process, from its start to its first token to its end."""

import asyncio
import contextlib
import json
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import aiohttp
from pydantic_core import to_json

from ..engines.registry import Engines
from ..errors import LoadFailed, WorkerFailed
from ..home import Home
from ..processes import Child, Message, clean_environment, last_line, tail
from ..settings.schema import ConsoleSettings
from . import memory
from .launch import Launch

POLL_SECONDS = 0.01
COMMAND_START_SECONDS = 600
# macOS allows about 104 bytes of socket path.
MAX_SOCKET_FOLDER = 70
TREE_SECONDS = 0.2
TRACE_SECONDS = 1


async def spawn(python: str, home: Home, log: Path, spare: bool = False) -> Child:
    arguments = ["serve", str(home.native), *["spare"] * spare]
    return await Child.start(python, arguments, log, clean_environment())


class Worker:
    def __init__(
        self, launch: Launch, log: Path, cache_root: Path, console: ConsoleSettings
    ) -> None:
        self.launch = launch
        self.log = log
        self.child: Child | None = None
        self.status: Message = {}
        self.report: Message = {"packages": {}, "observed": {}, "notes": {}, "facts": {}}
        # What the engine wants in a request's `model`.
        self.served_name = str(launch.weights)
        # Why the console itself is stopping it, for the requests that this cuts off.
        self.stop_reason: str | None = None
        self._followers: dict[int, Callable[[Message], None]] = {}
        self.on_message: Callable[[Message], None] = lambda message: None
        self._cache_root = cache_root
        self._cache_limits = console.cache_limits()
        self._memory_limit = memory.limit(console)
        self._cleanup = contextlib.AsyncExitStack()
        self._tree: tuple[float, list[int]] = (0, [])

    async def start(self, home: Home, engines: Engines, spare: Child | None = None) -> None:
        """Returns once the model answers. Call `stop` afterwards, whatever happened."""
        try:
            if hold := engines.hold(self.launch.engine):
                self._cleanup.enter_context(hold)
            if self.launch.engine.kind == "command":
                await self._start_command()
            else:
                await self._start_engine(home, spare)
        except aiohttp.ClientError as error:
            raise LoadFailed((await self.explain(error)).message) from error
        except OSError as error:
            raise LoadFailed(
                f"The engine {self.launch.engine.name} cannot start: {error}"
            ) from error

    async def stop(self) -> None:
        if self.child:
            await self.child.stop()
        await self._cleanup.aclose()

    def memory(self) -> int | None:
        if self.child is None or self.child.exited.done():
            return None
        if self.launch.engine.kind != "command":
            return memory.of_process(self.child.pid)
        if time.monotonic() - self._tree[0] > TREE_SECONDS:  # listing processes is slow
            self._tree = time.monotonic(), memory.descendants(self.child.pid)
        return memory.of_processes(self._tree[1])

    def tell(self, command: Message) -> None:
        if self.child and self.launch.corrections:
            self.child.send(command)

    async def clear_ram_cache(self) -> None:
        if self.launch.corrections:
            self.tell({"clear_cache": True})
        elif self.child and self.launch.settings.prefix_cache:
            with contextlib.suppress(aiohttp.ClientError):  # a worker that is gone has no cache
                await self._session.post("/v1/cache/reset")

    def post(self, path: str, body: Message, options: Message | None = None) -> Any:
        headers = {
            "content-type": "application/json",
            "x-console-request": json.dumps(options or {}),
        }
        data = aiohttp.BytesPayload(to_json({**body, "model": self.served_name}))
        return self._session.post(path, data=data, headers=headers)

    @contextlib.asynccontextmanager
    async def following(
        self, request_id: int, hear: Callable[[Message], None]
    ) -> AsyncIterator[None]:
        """Pass on the worker's account of a request, to its end: it comes by another pipe."""
        ended = asyncio.Event()

        def follow(event: Message) -> None:
            hear(event)
            if event["phase"] == "end":
                ended.set()

        self._followers[request_id] = follow
        try:
            yield
        finally:
            try:
                if self.launch.corrections and self.child and not self.child.exited.done():
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(ended.wait(), TRACE_SECONDS)
            finally:
                del self._followers[request_id]

    async def explain(self, error: Exception) -> WorkerFailed:
        """Why the connection broke: usually the process has died."""
        assert self.child
        await asyncio.wait([self.child.exited], timeout=2)
        if self.child.exited.done():
            return WorkerFailed(self.death(), code="worker_stopped")
        return WorkerFailed(f"The connection to the worker broke: {error}")

    def death(self) -> str:
        assert self.child
        if self.stop_reason:
            return self.stop_reason
        message = f"The worker for {self.launch.model.id} {self.child.describe_exit()}."
        said = last_line(tail(self.log)) if self.child.exited.result() > 0 else ""
        return f"{message} {said}".strip()

    def in_effect(self) -> tuple[dict[str, Any], dict[str, str]]:
        """The settings that the worker really runs with, and why any differs from what was asked."""
        settings, observed = self.launch.settings, self.report["observed"]
        notes: dict[str, str] = self.report["notes"] | self.launch.notes
        for name, value in observed.items():
            if value != getattr(settings, name) and settings.matters(name):
                notes.setdefault(name, "The engine did not apply it to this model.")
        return settings.at_load() | observed, notes

    def _receive(self, message: Message) -> None:
        if message["event"] == "request":
            if follower := self._followers.get(message["id"]):
                follower(message)
            return
        if message["event"] == "status":
            self.status = message
        self.on_message(message)

    def _adopt(self, child: Child, url: str, connector: aiohttp.BaseConnector) -> None:
        self.child = child
        child.on_message = self._receive
        self._session = aiohttp.ClientSession(
            url, connector=connector, timeout=aiohttp.ClientTimeout(), auto_decompress=False,
            skip_auto_headers=["Accept-Encoding"],
        )  # fmt: skip
        self._cleanup.push_async_callback(self._session.close)

    async def _start_engine(self, home: Home, spare: Child | None) -> None:
        launch = self.launch
        if spare:
            spare.log = spare.log.rename(self.log)
        self.child = child = spare or await spawn(launch.engine.python, home, self.log)
        short = len(tempfile.gettempdir().encode()) <= MAX_SOCKET_FOLDER
        folder = tempfile.mkdtemp(prefix="mlx-console-", dir=None if short else "/tmp")
        self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        path = f"{folder}/socket"
        self._adopt(child, "http://worker", aiohttp.UnixConnector(path, limit=0))
        cache = {"folder": str(self._cache_root / launch.cache_name()), **self._cache_limits}
        child.send(
            {
                "socket": path,
                "kind": launch.model.kind,
                "context_length": launch.context_length,
                "corrections": launch.corrections,
                "environment": launch.environment(self._memory_limit),
                "settings": launch.settings.model_dump(),
                "cache": {**cache, "about": launch.cache_identity()},
            }
        )
        health = await self._poll("/health", lambda health: not health.get("preload_in_progress"))
        for failure in health.get("preload_failures", {}).values():
            raise LoadFailed(failure["error"])
        await self._prove()
        async with self._session.get("/console/report") as response:
            self.report = await response.json()

    async def _prove(self) -> None:
        """The engine calls itself healthy with settings under which every request fails."""
        # A drafter first works on the second token.
        body: Message = {"max_tokens": 1 if self.launch.settings.speculation == "off" else 3}
        if self.launch.model.kind == "embedding":
            path, body = "/v1/embeddings", {"input": "Hi"}
        elif self.launch.corrections:  # a raw prompt, which spares the template's tokens
            path, body["prompt"] = "/v1/completions", "1, 2,"
        else:
            path = "/v1/chat/completions"
            body |= {"messages": [{"role": "user", "content": "Hi"}], "context_management": []}
        async with self.post(path, body, {"probe": True}) as response:
            answer = await response.read()
            if response.status != 200 or b'data: {"error"' in answer:
                reason = error_text(answer.rpartition(b"data: ")[2])
                raise LoadFailed(f"The model loaded, but cannot answer: {reason}")

    async def _start_command(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        command = [
            word.replace("{port}", port).replace("{model}", self.served_name)
            for word in self.launch.engine.command
        ]
        child = await Child.start(
            sys.executable,
            ["command", self.launch.engine.folder, *command],
            self.log,
            clean_environment(),
        )
        self._adopt(
            child, f"http://127.0.0.1:{port}", aiohttp.TCPConnector(limit=0, force_close=True)
        )
        try:
            async with asyncio.timeout(COMMAND_START_SECONDS):
                listing = await self._poll("/v1/models", None)
        except TimeoutError as error:
            raise LoadFailed(
                f"GET /v1/models did not answer 200 within {COMMAND_START_SECONDS} seconds."
            ) from error
        listed = [str(entry.get("id")) for entry in listing.get("data") or []]
        known = [self.served_name, self.launch.weights.name, self.launch.model.id]
        fallback = listed[0] if len(listed) == 1 else self.served_name
        self.served_name = next((name for name in known if name in listed), fallback)
        self.report["observed"]["cpu_float32"] = False
        self.report["notes"]["cpu_float32"] = "A command engine chooses its own arithmetic."
        self._tree = (0, [])

    async def _poll(self, path: str, settled: Callable[[Message], bool] | None) -> Message:
        """Wait for a 200; or with `settled`, for any answer that satisfies it."""
        assert self.child
        while not self.child.exited.done():
            with contextlib.suppress(aiohttp.ClientError):
                async with self._session.get(path) as response:
                    answer = json_object(await response.read())
                    if settled(answer) if settled else response.status == 200:
                        return answer
            await asyncio.wait([self.child.exited], timeout=POLL_SECONDS)
        raise LoadFailed(self.death())


def json_object(data: bytes) -> Message:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(data), dict):
            return value
    return {}


def error_text(data: bytes | Message) -> str:
    """The message in an error body, in any of the shapes that engines use."""
    body = data if isinstance(data, dict) else json_object(data)
    error = body.get("error") or body.get("detail") or body.get("message")
    if isinstance(error, dict):
        return error_text(error)
    return str(error or (data.decode(errors="replace") if isinstance(data, bytes) else data))[:1000]
