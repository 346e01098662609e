"""Refuse a prompt past the context window, where the engine would run on."""

from typing import Any

from mlx_vlm.server.generation import ResponseGenerator

from ..hooks import Function, Setup, wrap
from ..request_state import current


def install(setup: Setup) -> None:
    limit = setup.config.context_length

    @wrap(ResponseGenerator, "_preprocess_request")
    def check_prompt(original: Function, *args: Any, **kwargs: Any) -> Any:
        inputs = original(*args, **kwargs)
        state = current.get()
        request = state.generation_args
        if request is None:  # only counting tokens
            return inputs
        tokens = state.prompt_tokens
        if limit and tokens >= limit:
            raise state.refuse_length(tokens, limit)
        if limit and tokens + request.max_tokens > limit:
            request.max_tokens = limit - tokens
            state.summary.max_tokens = request.max_tokens
        state.tell_accepted()
        return inputs
