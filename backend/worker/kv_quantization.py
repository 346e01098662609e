"""KV quantization that starts at the same length in both schemes, and its measured size.

The engine's uniform scheme ignores the starting length, and TurboQuant forgets it on a cache
hit. Here the engine always starts at 0, and shorter prompts run in a batch without it.
"""

from typing import Any

from mlx.utils import tree_flatten
from mlx_vlm.generate.ar import BatchGenerator, PromptProcessingBatch
from mlx_vlm.server.generation import ResponseGenerator
from mlx_vlm.speculative.cache_state import iter_leaf_caches

from .hooks import Function, Setup, wrap
from .trace import Trace

TOKEN_AXIS = 2
UNQUANTIZED_SALT = 0x5EED


def install(setup: Setup) -> None:
    @wrap(PromptProcessingBatch, "generate")
    def measure_once(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        batch = original(self, *args, **kwargs)
        if "kv" not in setup.facts:
            _measure(list(iter_leaf_caches(batch.prompt_cache)), setup)
        return batch

    if setup.settings["kv_bits"] and setup.settings["kv_start"]:
        _start_at(setup.settings["kv_start"])


def _start_at(start: int) -> None:
    def is_short(trace: Trace) -> bool:
        return trace.prompt_tokens < start and "probe" not in trace.options

    @wrap(ResponseGenerator, "_batch_key")
    def batch_key(original: Function, self: Any, request: Any) -> Any:
        if short := is_short(request.args.trace):
            request.args.trace.notes.append(
                f"The KV cache was not quantized: the prompt is under {start:,} tokens."
            )
        return (*original(self, request), short)

    @wrap(ResponseGenerator, "_new_batch")
    def new_batch(original: Function, self: Any, args: Any) -> Any:
        batch = original(self, args)
        if is_short(args.trace):
            batch.kv_bits = batch.kv_key_bits = batch.kv_value_bits = None
        return batch

    @wrap(BatchGenerator, "_apc_extra_hash")
    def keep_apart(original: Function, self: Any, prompt_kwargs: Any) -> Any:
        return original(self, prompt_kwargs) ^ (0 if self.kv_bits else UNQUANTIZED_SALT)


def arrays_of(state: Any) -> list[Any]:
    return [array for _, array in tree_flatten(state) if hasattr(array, "nbytes")]


def is_quantized(layer: Any) -> bool:
    return hasattr(layer, "dequantize_for_apc")


def _measure(layers: list[Any], setup: Setup) -> None:
    growing = fixed = 0.0
    for layer in layers:
        if getattr(layer, "keys", None) is None:  # recurrent state, of constant size
            fixed += sum(array.nbytes for array in arrays_of(layer.state))
            continue
        arrays = [a for a in arrays_of([layer.keys, layer.values]) if a.ndim > TOKEN_AXIS]
        per_token = sum(array.nbytes / array.shape[TOKEN_AXIS] for array in arrays)
        if window := getattr(layer, "max_size", None):
            fixed += per_token * window
        else:
            growing += per_token
    quantized = [layer for layer in layers if is_quantized(layer)]
    setup.facts["kv"] = {
        "bytes_per_token": round(growing),
        "fixed_bytes": round(fixed),
        "layers": len(layers),
        "quantized_layers": len(quantized),
    }
    observed = setup.facts.setdefault("observed", {})
    observed["kv_bits"] = quantized[0].bits if quantized else None
    if quantized:
        turbo = "Turbo" in type(quantized[0]).__name__
        observed["kv_scheme"] = "turboquant" if turbo else "uniform"
        for name in ("key_bits", "value_bits"):
            if turbo and setup.settings[f"kv_{name}"]:
                observed[f"kv_{name}"] = int(getattr(quantized[0], name))
    elif setup.settings["kv_bits"]:
        setup.notes["kv_bits"] = "The engine quantizes none of this model's cache layers."
