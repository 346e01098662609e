"""`/v1/completions`, which the engine lacks: a raw prompt in, a stream out."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Request
from fastapi.responses import StreamingResponse
from mlx_vlm import server
from mlx_vlm.server import request_normalization
from mlx_vlm.server.runtime import runtime
from mlx_vlm.server.schemas import ChatRequest

from ..hooks import Setup
from ..request_state import current


def install(setup: Setup) -> None:
    server.app.add_route("/v1/completions", complete, methods=["POST"])


async def complete(request: Request) -> StreamingResponse:
    return StreamingResponse(_stream(await request.json()), media_type="text/event-stream")


async def _stream(body: dict[str, Any]) -> AsyncIterator[str]:
    try:
        async for event in _events(body):
            yield f"data: {json.dumps(event)}\n\n"
        yield "data: [DONE]\n\n"
    except Exception as error:  # whatever the engine raises, as its own routes do
        logging.exception("A completion failed")
        yield f"data: {json.dumps({'error': {'message': str(error)}})}\n\n"


async def _events(body: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
    """Only what the console reads: it gives the client the protocol's other fields."""
    generator = runtime.response_generator
    current.get().is_raw_prompt = True
    request = ChatRequest(**body, messages=[])
    args = request_normalization._build_gen_args(request, generator.processor)
    context, tokens = await asyncio.to_thread(generator.generate, body["prompt"], args=args)
    count = cached = 0
    while True:
        token = await asyncio.to_thread(next, tokens, None)
        if not token:
            break
        count += token.token_count
        cached = token.cached_tokens
        yield {"choices": [{"text": token.text, "finish_reason": token.finish_reason}]}
    usage = {"prompt_tokens": context.prompt_tokens, "completion_tokens": count}
    yield {"usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}}}
