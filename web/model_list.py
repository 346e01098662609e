"""GET /v1/models, in one shape that OpenAI's and Anthropic's SDKs both read."""

import asyncio
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ..backend.common.units import timestamp
from ..backend.gateway.listing import Listed
from .inputs import console_of


def list_models(request: Request) -> Response:
    entries = [_entry(listed) for listed in console_of(request).gateway.listing.all()]
    ids = [entry["id"] for entry in entries] or [None]
    page = {"has_more": False, "first_id": ids[0], "last_id": ids[-1]}
    return JSONResponse({"object": "list", "data": entries, **page})


async def get_model(request: Request) -> Response:
    return JSONResponse(_entry(await listed_as(request, request.path_params["name"])))


async def listed_as(request: Request, name: str) -> Listed:
    gateway = console_of(request).gateway
    named = await gateway.names.resolve(name)
    return await asyncio.to_thread(gateway.listing.one, name, named.model)


def _entry(listed: Listed) -> dict[str, Any]:
    return {
        "id": listed.name,
        "object": "model",
        "created": listed.changed_at,
        "owned_by": "local",
        "kind": listed.model.kind,
        "loaded": listed.is_loaded,
        "context_length": listed.context_length,
        # The rest are Anthropic's.
        "type": "model",
        "display_name": listed.name,
        "created_at": timestamp(listed.changed_at),
        "lifecycle": "active",
        "max_input_tokens": listed.context_length,
        "max_tokens": listed.max_tokens,
        "capabilities": _capabilities(listed),
    }


def _capabilities(listed: Listed) -> dict[str, Any]:
    """All that Anthropic's SDK requires, and `tool_calls`."""
    no = {"supported": False}
    chats = {"supported": listed.model.chats}
    thinks = {"supported": listed.thinks}
    types = {"adaptive": thinks, "enabled": thinks, "disabled": chats, "between_tools": chats}
    return {
        "tool_calls": {"supported": listed.calls_tools},
        "image_input": {"supported": listed.takes_images},
        "pdf_input": chats,
        "structured_outputs": chats,
        "thinking": thinks | {"types": types},
        "effort": thinks | dict.fromkeys(("low", "medium", "high", "max"), thinks),
        "server_tools": no | dict.fromkeys(("code_execution", "web_search"), no),
        **dict.fromkeys(("async_tools", "batch", "citations", "code_execution"), no),
        "context_management": no,
    }
