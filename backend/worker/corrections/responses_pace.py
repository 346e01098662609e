"""The engine's /v1/responses sleeps 10 ms after each token, which caps it at 100 a second."""

import asyncio
import importlib
from types import SimpleNamespace

from ..hooks import Setup

ENGINE_PAUSE_SECONDS = 0.01


async def _sleep(seconds: float) -> None:
    await asyncio.sleep(0 if seconds == ENGINE_PAUSE_SECONDS else seconds)


def install(setup: Setup) -> None:
    routes = importlib.import_module("mlx_vlm.server.openai")
    vars(routes)["asyncio"] = SimpleNamespace(**vars(asyncio) | {"sleep": _sleep})
