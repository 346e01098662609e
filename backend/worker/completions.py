"""`/v1/completions`, which the engine lacks: a raw prompt in, a stream out."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from mlx_vlm import server
from mlx_vlm.server.request_normalization import _build_gen_args
from mlx_vlm.server.runtime import runtime
from mlx_vlm.server.schemas import ChatRequest
from starlette.requests import Request
from starlette.responses import StreamingResponse

from .hooks import Setup


def install(setup: Setup) -> None:
    server.app.add_route("/v1/completions", complete, methods=["POST"])


async def complete(request: Request) -> StreamingResponse:
    body = await request.json()
    generator = runtime.response_generator
    args = _build_gen_args(ChatRequest(**body, messages=[]), generator.processor)
    context, tokens = await asyncio.to_thread(generator.generate, body["prompt"], args=args)
    return StreamingResponse(_stream(context.prompt_tokens, tokens), media_type="text/event-stream")


async def _stream(prompt_tokens: int, tokens: Any) -> AsyncIterator[str]:
    head = {"id": f"cmpl-{uuid.uuid4()}", "object": "text_completion", "created": int(time.time())}
    count = cached = 0
    while token := await asyncio.to_thread(next, tokens, None):
        count += token.token_count
        cached = token.cached_tokens
        choice = {"index": 0, "text": token.text, "finish_reason": token.finish_reason}
        yield f"data: {json.dumps({**head, 'choices': [choice]})}\n\n"
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": count,
        "total_tokens": prompt_tokens + count,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
    yield f"data: {json.dumps({**head, 'choices': [], 'usage': usage})}\n\ndata: [DONE]\n\n"
