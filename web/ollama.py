"""Ollama's API under /ollama, for the apps that speak nothing else."""

import functools
import hashlib
import time
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route

from ..backend.common.units import timestamp
from ..backend.common.version import console_version
from ..backend.console import Console
from ..backend.errors import BadRequest, Forbidden, TooLarge
from ..backend.gateway.listing import Listed
from ..backend.process import macos
from ..backend.protocols import PROTOCOLS, limits
from ..backend.protocols.base import Protocol
from ..backend.protocols.ollama import ROOT, asks_for_no_reply
from ..backend.protocols.ollama_writer import without_reply
from ..backend.wire.messages import Message
from . import inference
from .access import key_of
from .inputs import console_of, read_body
from .model_list import listed_as

# Apps turn features on by this. It is the release whose API is served.
API_VERSION = "0.33.0"
# A request that has no prompt is far smaller.
SMALL_BODY_BYTES = 10_000
NO_TIME = (0, "0", "0s", "0m", "0h")
# Ollama's command shows any time past 20 years as "Forever".
FOREVER_SECONDS = 100 * 365 * 86_400
DOWNLOAD = Message("Download a model on the Models page, or with `mlx-console download`.")
MAKE = Message("A profile or an alias gives a model other defaults or another name.")
REFUSED = {
    "pull": DOWNLOAD,
    "push": Message("The console uploads nothing."),
    "create": MAKE,
    "copy": MAKE,
    "blobs/{digest}": MAKE,
    "delete": Message("Delete a model on the Models page."),
}


async def heartbeat(request: Request) -> Response:
    return PlainTextResponse("Ollama is running")  # apps look for these very words


def version(request: Request) -> Response:
    return JSONResponse({"version": API_VERSION, "mlx_console": console_version()})


def tags(request: Request) -> Response:
    return JSONResponse({"models": [_entry(listed) for listed in _usable(console_of(request))]})


def ps(request: Request) -> Response:
    console = console_of(request)
    entries = []
    for listed in _usable(console):
        if listed.is_loaded and listed.name == listed.model.id:
            status = console.status_of(listed.name)
            memory = status.memory_bytes or listed.model.size_bytes
            running = {
                "size": memory,
                "size_vram": memory if macos.ON_MACOS else 0,
                "context_length": status.context_length or listed.context_length,
                "expires_at": timestamp(time.time() + _seconds_left(console, listed.name)),
            }
            entries.append(_entry(listed) | running)
    return JSONResponse({"models": entries})


def _seconds_left(console: Console, model_id: str) -> float:
    settings = console.settings.of(model_id)
    if settings.pinned or not settings.idle_unload_minutes:
        return FOREVER_SECONDS
    idle = console.status_of(model_id).idle_seconds
    return max(0, 60 * settings.idle_unload_minutes - idle)


async def show(request: Request) -> Response:
    body, _ = limits.parse(await read_body(request, SMALL_BODY_BYTES))
    listed = await listed_as(request, _model_in(body))
    model, entry = listed.model, _entry(listed)
    family = entry["details"]["family"]
    facts = {
        "general.architecture": family,
        "general.basename": model.id.rpartition("/")[2],
        f"{family}.context_length": listed.context_length,
        f"{family}.embedding_length": model.text_value("hidden_size"),
        f"{family}.block_count": model.text_value("num_hidden_layers"),
    }
    return JSONResponse(
        {
            **{name: entry[name] for name in ("details", "capabilities", "modified_at")},
            **dict.fromkeys(("modelfile", "parameters", "license"), ""),
            "template": model.chat_template,
            "model_info": {name: value for name, value in facts.items() if value is not None},
        }
    )


def _model_in(body: dict[str, Any]) -> str:
    name = body.get("model") or body.get("name")
    if not isinstance(name, str):
        raise BadRequest(Message("model is missing."), "model")
    return name


def _usable(console: Console) -> list[Listed]:
    """An app would offer any other kind for chat."""
    listed = console.gateway.listing.all()
    return [one for one in listed if one.model.chats or one.model.kind == "embedding"]


def _entry(listed: Listed) -> dict[str, Any]:
    model = listed.model
    family = str(model.config.get("model_type", "unknown"))
    identity = repr((model.id, model.size_bytes, listed.changed_at))
    abilities = {
        "completion": model.chats,
        "tools": listed.calls_tools,
        "vision": listed.takes_images,
        "thinking": listed.thinks,
        "embedding": model.kind == "embedding",
    }
    return {
        "name": listed.name,
        "model": listed.name,
        "modified_at": timestamp(listed.changed_at),
        "size": model.size_bytes,
        "digest": hashlib.sha256(identity.encode()).hexdigest(),
        "details": {
            "parent_model": "",
            "format": "" if model.is_attached else "safetensors",
            "family": family,
            "families": [family],
            "parameter_size": "",
            "quantization_level": model.quantization or (model.dtype or "").upper(),
        },
        "capabilities": [name for name, has in abilities.items() if has],
    }


async def reply_or_unload(protocol: Protocol, request: Request) -> Response:
    data = await inference.body_of(request)
    name = None if isinstance(data, TooLarge) else _model_to_unload(data)
    if name is None:
        return await inference.answer(protocol, request, data)
    if key_of(request):
        raise Forbidden(Message("This key is for inference only: it cannot unload a model."))
    console = console_of(request)
    named = await console.gateway.names.resolve(name)
    await (await console.operate("unload", named.model.id))
    return JSONResponse(without_reply(name, "unload"))


def _model_to_unload(data: bytes) -> str | None:
    if len(data) > SMALL_BODY_BYTES:
        return None
    try:
        body, _ = limits.parse(data)
        if asks_for_no_reply(body) and body.get("keep_alive") in NO_TIME:
            return _model_in(body)
    except BadRequest:
        pass  # the gateway logs it, and says what is wrong
    return None


async def refuse(remedy: Message, request: Request) -> Response:
    action = request.scope["path"].removeprefix(f"{ROOT}/api/").partition("/")[0]
    raise BadRequest(
        Message("Ollama's '{action}' is not served. {remedy}", action=action, remedy=remedy)
    )


def _protocol_route(route: str, endpoint: Any) -> Route:
    protocol = PROTOCOLS[route]
    return Route(protocol.path, functools.partial(endpoint, protocol), methods=["POST"])


routes = [
    Route(ROOT, heartbeat),
    Route(f"{ROOT}/", heartbeat),
    Route(f"{ROOT}/api/version", version),
    Route(f"{ROOT}/api/tags", tags),
    Route(f"{ROOT}/api/ps", ps),
    Route(f"{ROOT}/api/show", show, methods=["POST"]),
    _protocol_route("ollama/chat", reply_or_unload),
    _protocol_route("ollama/generate", reply_or_unload),
    _protocol_route("ollama/embed", inference.infer),
    _protocol_route("ollama/embeddings", inference.infer),
    *(
        Route(
            f"{ROOT}/api/{action}",
            functools.partial(refuse, remedy),
            methods=["DELETE" if action == "delete" else "POST"],
        )
        for action, remedy in REFUSED.items()
    ),
    # Ollama has these too, and some apps list the models in one API and chat in the other.
    Mount(f"{ROOT}/v1", routes=inference.routes_under("")),
]
