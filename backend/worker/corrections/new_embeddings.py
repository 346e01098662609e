"""After a cache hit, embed only the new tokens. The engine embeds the whole prompt, and cuts that."""

import functools
from typing import Any

import mlx.core as mx
from mlx_vlm.generate.ar import PromptProcessingBatch
from mlx_vlm.server.runtime import runtime

from ..hooks import Function, Setup, wrap
from ..request_state import by_uid

# Those of a model's inputs that have a vector for each token.
PER_TOKEN = ("inputs_embeds", "per_layer_inputs")


def _embedded(ids: list[int]) -> dict[str, Any]:
    """Nothing is computed until it is used."""
    tokens = mx.array([ids])
    model = runtime.response_generator.model
    inputs = model.get_input_embeddings(tokens, None, mask=mx.ones_like(tokens)).to_dict()
    return {name: inputs[name] for name in PER_TOKEN if inputs.get(name) is not None}


@functools.cache
def _embeds_each_token_alone() -> bool:
    """Some models mix in a token's position, or its neighbours."""
    ids = list(range(40, 72))
    whole, end = _embedded(ids), _embedded(ids[16:])
    return all(mx.allclose(whole[name][:, 16:], end[name]).item() for name in whole)


def install(setup: Setup) -> None:
    @wrap(PromptProcessingBatch, "__init__")
    def embed_the_rest(original: Function, self: Any, **kwargs: Any) -> None:
        state = by_uid.get(kwargs["uids"][0])
        if state and not state.has_images and kwargs.get("warm_cache") is not None:
            language_model = kwargs["model"]
            # Some models note a prompt's positions on themselves as they embed it.
            items, attributes = dict(language_model), dict(vars(language_model))
            if _embeds_each_token_alone():
                rest = _embedded(kwargs["input_ids"][0])
                kwargs["inputs_embeds"] = rest.pop("inputs_embeds")
                kwargs["prompt_kwargs"] |= rest
            for holder, before in ((language_model, items), (vars(language_model), attributes)):
                dict.clear(holder)
                dict.update(holder, before)
        original(self, **kwargs)
