"""Apply a LoRA adapter: all of its layers, or the load fails.

The engine's own loader passes over the tensors whose names it does not know. The matrices stay
beside each weight, since adding them to a 16-bit or quantized one would round much of them away.
"""

import collections
from collections.abc import Container
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten

from ...wire.adapters import (
    EMBEDDINGS,
    HEAD,
    AdaptedLayer,
    AdapterConfig,
    digest_of,
    no_such_layer,
    other_shape,
    plain_name,
)
from ...wire.messages import Message

LINEAR = (nn.Linear, nn.QuantizedLinear)
EMBEDDING = (nn.Embedding, nn.QuantizedEmbedding)
# By name, since their module is not the same in all versions of the engine.
EXPERTS = ("SwitchLinear", "QuantizedSwitchLinear")
PACKED_BITS = 32
UNKNOWN_HEAD = Message(
    "It adapts the embeddings, the model's head is a copy of them, and nothing says whether the "
    "head was trained along."
)


class Update(nn.Module):  # type: ignore[misc]
    """scale * B A, with A as rank by inputs and B as outputs by rank."""

    def __init__(self, a: Any, b: Any, scale: float) -> None:
        super().__init__()
        self.a = mx.contiguous(a)
        self.b = mx.contiguous(b)
        self.scale = scale

    def __call__(self, x: Any) -> Any:
        return (self.scale * (x @ self.a.T)) @ self.b.T

    def of_tokens(self, ids: Any) -> Any:
        return (self.scale * self.a.T[ids]) @ self.b.T

    def backwards(self, x: Any) -> Any:
        return (self.scale * (x @ self.b)) @ self.a

    def of_experts(self, x: Any, indices: Any, sorted_indices: bool) -> Any:
        a, b = self.a.swapaxes(-1, -2), self.b.swapaxes(-1, -2)
        low = mx.gather_mm(x, a, rhs_indices=indices, sorted_indices=sorted_indices)
        return mx.gather_mm(self.scale * low, b, rhs_indices=indices, sorted_indices=sorted_indices)


class AdaptedLinear(nn.Module):  # type: ignore[misc]
    def __init__(self, base: Any, change: Update) -> None:
        super().__init__()
        self.base = base
        self.change = change

    def __call__(self, x: Any) -> Any:
        y = self.base(x)
        return y + self.change(x).astype(y.dtype)

    @property
    def weight(self) -> Any:
        """For models that ask for its type. Nothing is computed unless they use its values."""
        if "scales" in self.base:
            raise AttributeError("weight")
        weight, change = self.base.weight, self.change
        return (weight + change.scale * (change.b @ change.a)).astype(weight.dtype)


class AdaptedExperts(AdaptedLinear):
    def __call__(self, x: Any, indices: Any, sorted_indices: bool = False) -> Any:  # type: ignore[override]
        y = self.base(x, indices, sorted_indices=sorted_indices)
        return y + self.change.of_experts(x, indices, sorted_indices).astype(y.dtype)


class AdaptedEmbedding(nn.Module):  # type: ignore[misc]
    """Many models have no head of their own, and use this as one."""

    def __init__(self, base: Any, adapts_both_uses: bool) -> None:
        super().__init__()
        self.base = base
        self.adapts_both_uses = adapts_both_uses
        self.change: Update | None = None
        self.head_change: Update | None = None

    def __call__(self, ids: Any) -> Any:
        y = self.base(ids)
        if self.change is None:
            return y
        return y + self.change.of_tokens(ids).astype(y.dtype)

    def as_linear(self, x: Any) -> Any:
        y = self.base.as_linear(x)
        if self.change is not None and self.adapts_both_uses:
            y += self.change.backwards(x).astype(y.dtype)
        if self.head_change is not None:
            y += self.head_change(x).astype(y.dtype)
        return y


def apply(model: Any, adapter: AdapterConfig, as_float32: bool) -> None:
    tensors = _load(adapter, as_float32)
    modules = dict(model.named_modules())
    paths = collections.defaultdict(list)
    for path in modules:
        paths[plain_name(path)].append(path)
    adapted: dict[str, Any] = {}
    for layer in adapter.layers:
        is_tied_head = plain_name(layer.name) == HEAD and not _has_head(modules, paths, layer)
        found = paths.get(EMBEDDINGS if is_tied_head else plain_name(layer.name), [])
        if layer.name in found:
            found = [layer.name]
        if len(found) != 1:
            raise _refusal(no_such_layer(layer))
        (path,) = found
        base = modules[path]
        _check_fit(layer, base, is_tied_head)
        if not adapter.is_peft and _is_copied_as_head(base, modules, paths.get(HEAD, [])):
            raise _refusal(UNKNOWN_HEAD)
        if layer.saved_weight:
            base = _with_weight(base, tensors[layer.saved_weight], layer)
        a, b = tensors.pop(layer.a), tensors.pop(layer.b)
        change = Update(a.T, b.T, layer.scale) if layer.is_transposed else Update(a, b, layer.scale)
        if type(base) in EMBEDDING:
            embedding = adapted.setdefault(path, AdaptedEmbedding(base, not adapter.is_peft))
            setattr(embedding, "head_change" if is_tied_head else "change", change)
        elif isinstance(base, LINEAR):
            adapted[path] = AdaptedLinear(base, change)
        else:
            adapted[path] = AdaptedExperts(base, change)
    model.update_modules(tree_unflatten(list(adapted.items())))
    model.eval()
    mx.eval([module.parameters() for module in adapted.values()])


def _load(adapter: AdapterConfig, as_float32: bool) -> dict[str, Any]:
    tensors: dict[str, Any] = mx.load(adapter.file)
    if as_float32:
        tensors = {name: tensor.astype(mx.float32) for name, tensor in tensors.items()}
    mx.eval(tensors)
    # A trainer may be saving into the folder, and the cache is named after what was there before.
    if digest_of(adapter.file) != adapter.digest:
        raise _refusal(Message("Its file changed during the load. Load the model again."))
    for name, tensor in tensors.items():
        if not mx.isfinite(tensor).all().item():
            raise _refusal(Message("{tensor} has values that are not finite.", tensor=name))
    return tensors


def _shape_of(module: Any) -> list[int]:
    *outer, width = module.weight.shape
    if "scales" in module:
        width = width * PACKED_BITS // module.bits
    return [*outer, width]


def _has_head(modules: dict[str, Any], names: Container[str], head: AdaptedLayer) -> bool:
    """Of its own, by whatever name."""
    linear = [module for module in modules.values() if isinstance(module, LINEAR)]
    return HEAD in names or any(_shape_of(module) == head.shape for module in linear)


def _is_copied_as_head(base: Any, modules: dict[str, Any], heads: list[str]) -> bool:
    """As the engine does for Gemma 3, where mlx-lm may have had one layer for both."""
    if type(base) not in EMBEDDING:
        return False
    return any(mx.array_equal(base.weight, modules[path].weight).item() for path in heads)


def _check_fit(layer: AdaptedLayer, base: Any, is_tied_head: bool) -> None:
    is_embedding = type(base) in EMBEDDING
    if not (is_embedding or isinstance(base, LINEAR) or type(base).__name__ in EXPERTS):
        raise _refusal(
            Message(
                "It adapts {layer}, which is a {kind} in the engine, and not a linear layer.",
                layer=layer.name,
                kind=type(base).__name__,
            )
        )
    shape = _shape_of(base)
    if is_embedding and not is_tied_head:  # its inputs are the tokens
        shape.reverse()
    if shape != layer.shape:
        raise _refusal(other_shape(layer, shape))


def _with_weight(base: Any, weight: Any, layer: AdaptedLayer) -> Any:
    """An unquantized layer in the place of this one."""
    shape = _shape_of(base)
    if list(weight.shape) != shape or len(shape) != 2:
        raise _refusal(
            Message("{tensor} has another shape than its layer.", tensor=layer.saved_weight)
        )
    if "scales" not in base:
        base.weight = weight.astype(base.weight.dtype)
        return base
    plain = nn.Embedding(1, 1) if type(base) in EMBEDDING else nn.Linear(1, 1, bias=False)
    # The type in which the model computes.
    row = mx.dequantize(
        base.weight[:1],
        base.scales[:1],
        None if base.get("biases") is None else base.biases[:1],
        group_size=base.group_size,
        bits=base.bits,
        mode=base.mode,
    )
    plain.weight = weight.astype(row.dtype)
    if "bias" in base:
        plain.bias = base.bias
    return plain


def _refusal(problem: Message) -> ValueError:
    return ValueError(Message("The adapter cannot be applied. {problem}", problem=problem))
