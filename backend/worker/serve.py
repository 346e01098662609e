"""Serve one model: the engine's app, with our additions, on a private socket."""

import asyncio
import contextlib
import faulthandler
import gc
import importlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from . import cpu_path
from .channel import Channel
from .hooks import Setup, Unavailable

# Later additions wrap earlier ones.
CORRECTIONS = (
    "tracing",
    "context_window",
    "templates",
    "completions",
    "responses_pace",
    "min_p",
    "row_seeds",
    "kv_quantization",
    "packed_kv",
    "checked_cache",
    "resumable_prefill",
    "image_reuse",
    "speculation",
    "w8a8",
)


def main(native_folder: str, mode: str = "") -> None:
    faulthandler.enable()
    os.umask(0o077)
    sockets: list[Path] = []
    channel = Channel(on_close=lambda: _leave(sockets))
    gc.disable()  # imports leave little garbage, and looking for it adds a tenth to their time
    blas = cpu_path.preload(native_folder)
    if mode == "spare":
        _import_ahead()
    setup = Setup(channel.receive(), channel)
    sockets.append(Path(setup.config["socket"]))
    os.environ.update(setup.config["environment"])
    server = importlib.import_module("mlx_vlm.server")
    gc.freeze()  # or loading a tokenizer has the collector walk all of these modules
    gc.enable()
    if mode == "spare":
        _reread_environment()
    cpu_path.install(setup, blas)
    setup.facts["additions"] = ["cpu_path"] if setup.facts["cpu_path"]["active"] else []
    if setup.config["corrections"]:
        _install_corrections(setup)
    threading.Thread(target=_report_status, args=(setup,), daemon=True).start()
    threading.Thread(target=_obey, args=(setup,), daemon=True).start()
    asyncio.run(_serve(server.app, setup))


def _leave(sockets: list[Path]) -> None:
    """The console has died, and cannot tidy up after us."""
    for socket in sockets:
        with contextlib.suppress(OSError):
            socket.unlink(missing_ok=True)
            socket.parent.rmdir()
    os._exit(0)


def _import_ahead() -> None:
    for name in ("mlx_vlm.server", "uvicorn", "transformers.models.auto.processing_auto"):
        importlib.import_module(name)


def _reread_environment() -> None:
    from mlx_vlm.server.runtime import runtime
    from mlx_vlm.server.runtime_config import RuntimeConfig

    runtime.config = RuntimeConfig.from_env()


def _install_corrections(setup: Setup) -> None:
    for name in CORRECTIONS:
        try:
            importlib.import_module(f".{name}", __package__).install(setup)
        except (ImportError, AttributeError) as error:
            # Half of the corrections would be worse than none: they depend on each other.
            raise Unavailable(f"The addition '{name}' does not fit this engine: {error}") from error
        setup.facts["additions"].append(name)


def _report_status(setup: Setup) -> None:
    import mlx.core as mx

    from .report import load_state

    previous = None
    while True:
        status = {
            "active": mx.get_active_memory(),
            "cached": mx.get_cache_memory(),
            "peak": mx.get_peak_memory(),
            **load_state(),
            **{name: read() for name, read in list(setup.gauges.items())},
        }
        if status != previous:
            setup.channel.send("status", **status)
            previous = status
        time.sleep(0.05 if status["loading"] else 0.5)


def _obey(setup: Setup) -> None:
    while True:
        command = setup.channel.receive()
        for listener in setup.listeners:
            listener(command)


async def _serve(app: Any, setup: Setup) -> None:
    import uvicorn

    from .report import report
    from .trace import TraceMiddleware

    # Each stream parks a thread while it waits for a token, and the default pool is small.
    threads = 2 * setup.settings["max_concurrent"] + 8
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(threads))
    app.add_api_route("/console/report", lambda: report(setup))
    config = uvicorn.Config(
        TraceMiddleware(app, setup.channel),
        uds=setup.config["socket"],
        access_log=False,
        timeout_keep_alive=3600,
    )
    server = uvicorn.Server(config)
    # The console drains before it stops us; the engine's own shutdown can wait without limit.
    server.capture_signals = contextlib.nullcontext  # type: ignore[method-assign,assignment]
    await server.serve()
