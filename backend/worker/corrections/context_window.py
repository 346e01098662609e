"""Refuse a prompt past the context window, where the engine would run on or cut it."""

from typing import Any

from mlx_vlm.server import embeddings
from mlx_vlm.server.generation import ResponseGenerator

from ..hooks import Function, Setup, wrap
from ..request_state import current

# The engine cuts embedding input here, whatever the model allows.
ENGINE_EMBEDDING_LIMIT = 8192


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

    @wrap(embeddings, "_embed")
    def check_texts(original: Function, model: Any, processor: Any, texts: list[str]) -> Any:
        tokenizer = getattr(processor, "tokenizer", processor)
        allowed = min(tokenizer.model_max_length or 512, ENGINE_EMBEDDING_LIMIT)
        if limit:
            allowed = min(allowed, limit)
        longest = max(len(ids) for ids in tokenizer(texts)["input_ids"])
        if longest > allowed:
            raise current.get().refuse_length(longest, allowed)
        return original(model, processor, texts)
