"""Cache quantized KV in its quantized form.

For plain models the engine expands it to store it and quantizes it again on a hit. That
second rounding makes a cached answer differ from the cold one, and the entry is full size.
"""

import copy
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx_vlm import apc
from mlx_vlm.generate.ar import PromptProcessingBatch

from ..hooks import Function, Setup, wrap
from .kv_quantization import TOKEN_AXIS, arrays_of, is_quantized


def _pack(state: Any) -> Any:
    """All arrays of a state side by side, as bytes, with one row for each token."""
    rows = (array.reshape(*array.shape[: TOKEN_AXIS + 1], -1) for array in arrays_of(state))
    return mx.concatenate([row.view(mx.uint8) for row in rows], axis=-1)


def _unpack(packed: Any, like: Any) -> Any:
    def pieces() -> Iterator[Any]:
        start = 0
        for array in arrays_of(like):
            end = start + array[0, 0, 0].nbytes
            piece = mx.contiguous(packed[..., start:end]).view(array.dtype)
            yield piece.reshape(*packed.shape[:-1], *array.shape[TOKEN_AXIS + 1 :])
            start = end

    def rebuild(node: Any) -> Any:
        if not isinstance(node, tuple):
            return next(remaining)
        children = list(map(rebuild, node))
        if hasattr(node, "_fields"):
            return type(node)(*children)
        return tuple(children)

    remaining = pieces()
    return rebuild(like)


def install(setup: Setup) -> None:
    if not setup.settings.kv_bits:
        return
    # The layers of the first prompt, for their layout and their codecs.
    patterns: list[Any] = []

    @wrap(PromptProcessingBatch, "generate")
    def keep_patterns(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        batch = original(self, *args, **kwargs)
        if not patterns:
            patterns.extend(map(copy.copy, batch.prompt_cache))
        return batch

    @wrap(apc, "layer_kv_for_apc")
    def store(original: Function, layer: Any, **kwargs: Any) -> Any:
        # Prompts are prefilled one at a time, so a layer has one row and no padding.
        if is_quantized(layer):
            return tuple(map(_pack, layer.state[:2]))
        return original(layer, **kwargs)

    @wrap(apc, "make_warm_batch_kv_cache_multi")
    def restore(original: Function, picks: Any, num_layers: int, kv_quant_config: Any) -> Any:
        layers, length = original(picks, num_layers)
        if not (kv_quant_config and layers):
            return layers, length
        for index, pattern in enumerate(patterns):
            if is_quantized(pattern):
                keys, values, *positions = layers[index].state
                layers[index] = layer = copy.copy(pattern)
                layer.state = (
                    _unpack(keys, pattern.keys),
                    _unpack(values, pattern.values),
                    *positions,
                )
        return layers, length
