"""`mlx-console serve`."""

import asyncio
import contextlib
import errno
import logging
import os
import resource
import socket
from pathlib import Path
from typing import Annotated

import typer
import uvicorn
import uvloop

from ...backend.catalog import downloads
from ...backend.client import contact
from ...backend.common import large_bodies
from ...backend.console import Console
from ...backend.errors import BadRequest, Conflict, ConsoleError
from ...backend.home import Home
from ...backend.hub import preview
from ...backend.supervisor.supervisor import outcome
from ...backend.wire.messages import Message
from ...backend.workspace import Workspace
from ..access import Access, is_loopback
from ..app import create_app
from .common import DEFAULT_HOME, HomeOption, ModelDirs, progress_bar, run, say

OPEN_FILES = 10_240
DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8700
ModelOption = Annotated[
    str | None, typer.Option(help="Load this model, and download it first if need be.")
]
HostOption = Annotated[str, typer.Option(help="Anything but loopback needs --api-key.")]
PortOption = Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")]
KeyOption = Annotated[
    str | None, typer.Option(envvar="MLX_CONSOLE_API_KEY", help="Guards the API and the pages.")
]
KeyFileOption = Annotated[
    Path | None, typer.Option(help="Holds the key, in place of --api-key, which `ps` would show.")
]


def serve(
    model: ModelOption = None,
    model_dir: ModelDirs = None,
    host: HostOption = DEFAULT_HOST,
    port: PortOption = DEFAULT_PORT,
    api_key: KeyOption = None,
    home: HomeOption = DEFAULT_HOME,
    api_key_file: KeyFileOption = None,
) -> None:
    """Run the console and its inference API."""
    api_key = checked_key(api_key, api_key_file, host)
    _allow_more_sockets()
    folders = list(model_dir or [])
    if model and is_folder(model):
        folders.insert(0, Path(model).resolve())
        model = folders[0].name
    place = Home(home).create()
    with place.serving(), listen(host, port) as listener:
        workspace = Workspace(place, folders)
        if model:
            _obtain(workspace, model)
        access = Access(api_key, host, listener.getsockname()[1])
        url, needs_key = _address(listener), api_key is not None
        with (
            contextlib.suppress(KeyboardInterrupt),
            contact.published(place, url, access.token, needs_key),
        ):
            uvloop.run(_serve(workspace, access, listener, model))


def is_folder(model: str) -> bool:
    return os.sep in model and Path(model, "config.json").is_file()


def checked_key(key: str | None, file: Path | None, host: str) -> str | None:
    if file:
        try:
            key = file.expanduser().read_text("utf-8-sig", "replace").strip()
        except OSError as error:
            raise BadRequest(
                Message(
                    "--api-key-file {file} cannot be read: {cause}.",
                    file=file,
                    cause=error.strerror,
                )
            ) from error
    if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
        raise BadRequest(
            Message("--api-key must be ASCII without spaces, and not empty: it goes in a header.")
        )
    if key is None and not is_loopback(host):
        raise BadRequest(
            Message(
                "--host {host} would open the console to the network: add --api-key.", host=host
            )
        )
    return key


def _allow_more_sockets() -> None:
    """macOS starts a process with 256 open files, which a few full queues use up."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise Conflict(
                Message("Port {port} is already in use; choose another with --port.", port=port)
            ) from error
        raise BadRequest(
            Message(
                "Cannot listen on {host}:{port}: {cause}.",
                host=host,
                port=port,
                cause=error.strerror,
            )
        ) from error


def _address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _obtain(workspace: Workspace, name: str) -> None:
    is_attached = workspace.catalog.server_of(name) is not None
    if not is_attached and downloads.is_needed(name, workspace.catalog.models.get(name)):
        run(preview.check_before_download(name, workspace.home.models, workspace.settings))
        with progress_bar(f"Downloading {name}") as progress:
            run(
                downloads.download(
                    name, workspace.home.models, progress, workspace.settings.console.stall_seconds
                )
            )
        workspace.catalog.scan()
    workspace.catalog.usable(name)


class Server(uvicorn.Server):
    def __init__(self, console: Console, access: Access, model: str | None) -> None:
        super().__init__(
            uvicorn.Config(
                create_app(console, access),
                http="httptools",
                ws="none",
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                timeout_keep_alive=75,
                timeout_graceful_shutdown=2,
            )
        )
        self._console = console
        self._model = model

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        assert sockets
        address = _address(sockets[0])
        print(f"The console is at {address}, and its API at {address}/v1", flush=True)
        if self._model:
            load = self._console.supervisor.slot(self._model).load()
            self._loading = asyncio.create_task(self._report(load))

    async def _report(self, load: asyncio.Task[None]) -> None:
        say(f"Loading {self._model}")
        try:
            await outcome(load)
            say(f"{self._model} is ready")
        except ConsoleError as error:
            say(f"{self._model} did not load: {error.message}")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._console.gateway.close()  # so that open streams end with their error event
        await super().shutdown(sockets)
        # On SIGTERM, uvicorn ends the process before `serve` can tidy up.
        self._console.workspace.home.contact.unlink(missing_ok=True)


async def _serve(
    workspace: Workspace, access: Access, listener: socket.socket, model: str | None
) -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    # A late failure of a JSON answer leaves it unfinished on purpose; see inference.py.
    logging.getLogger("uvicorn.error").addFilter(
        lambda log: "without completing" not in str(log.msg)
    )
    large_bodies.share_one_heap()
    await Server(Console(workspace), access, model).serve([listener])
