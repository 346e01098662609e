"""How PEFT, mlx-lm and mlx-vlm save a LoRA adapter. What cannot be applied exactly is refused."""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import regex

from ..wire.adapters import EMBEDDINGS, HEAD, AdaptedLayer, plain_name
from ..wire.messages import Message
from .files import Unusable

CONFIG = "adapter_config.json"
PEFT_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(?P<layer>.+)\."
    r"(?P<part>lora_(?:embedding_)?[AB]|base_layer)(?:\.default)?(?:\.weight)?"
)
# A and B are the names in mlx-vlm's first trainer.
MLX_TENSOR = re.compile(r"(?P<layer>.+)\.(?P<part>lora_[ab]|[AB])")
FIRST_TRAINERS_ALPHA = 0.1
# With any of these, PEFT computes something other than W + scale * B A.
PEFT_VARIANTS = (
    "use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "arrow_config",
    "kasa_config", "monteclora_config", "layer_replication", "target_parameters",
    "trainable_token_indices",
)  # fmt: skip
# These take the adapter's first values out of the model's weights.
WEIGHT_CHANGING_STARTS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
PATTERN_SECONDS = 1

Shapes = dict[str, list[int]]
# A layer's rank and scale, by its name.
Recipe = Callable[[str], tuple[float, float]]


@dataclass
class _Tensors:
    """The names of one layer's."""

    a: str = ""
    b: str = ""
    saved_weight: str | None = None


def is_peft(config: dict[str, Any]) -> bool:
    return "peft_type" in config or "lora_alpha" in config


def layers_of(config: dict[str, Any], shapes: Shapes) -> list[AdaptedLayer]:
    """Every tensor belongs to one of them. Raises `Unusable`."""
    recipe = _peft_recipe(config) if is_peft(config) else _mlx_recipe(config)
    if not shapes:
        raise Unusable(Message("It has no tensors."))
    grouped = _by_layer(shapes, PEFT_TENSOR if is_peft(config) else MLX_TENSOR)
    if config.get("ensure_weight_tying") and {EMBEDDINGS, HEAD} & set(map(plain_name, grouped)):
        raise _not_plain("ensure_weight_tying")
    for name, count in Counter(map(plain_name, grouped)).items():
        if count > 1:
            raise Unusable(Message("It adapts {layer} twice, under two names.", layer=name))
    return [_layer(name, tensors, shapes, recipe) for name, tensors in grouped.items()]


def _by_layer(shapes: Shapes, pattern: re.Pattern[str]) -> dict[str, _Tensors]:
    grouped: dict[str, _Tensors] = {}
    unused = []
    for name in sorted(shapes):
        found = pattern.fullmatch(name)
        if found is None:
            unused.append(name)
            continue
        tensors = grouped.setdefault(found["layer"], _Tensors())
        role = "saved_weight" if found["part"] == "base_layer" else found["part"][-1].lower()
        if getattr(tensors, role):
            unused.append(name)
        setattr(tensors, role, name)
    if unused:
        raise Unusable(
            Message(
                "{count} of its {total} tensors would not be used, such as {tensor}. Only LoRA's "
                "two matrices are applied, and no whole layers or biases.",
                count=len(unused),
                total=len(shapes),
                tensor=unused[0],
            )
        )
    return grouped


def _layer(name: str, tensors: _Tensors, shapes: Shapes, recipe: Recipe) -> AdaptedLayer:
    if not (tensors.a and tensors.b):
        raise Unusable(Message("It lacks one of the two matrices of {layer}.", layer=name))
    a, b = shapes[tensors.a], shapes[tensors.b]
    is_transposed = len(a) == 2 and not PEFT_TENSOR.fullmatch(tensors.a)
    if is_transposed:
        a, b = a[::-1], b[::-1]
    rank, scale = recipe(name)
    if not (len(a) == len(b) in (2, 3) and a[:-2] == b[:-2] and a[-2] == b[-1] == rank):
        raise Unusable(
            Message(
                "{file} gives {layer} the rank {rank}, and its matrices are {a} and {b}.",
                file=CONFIG,
                layer=name,
                rank=rank,
                a=" x ".join(map(str, shapes[tensors.a])),
                b=" x ".join(map(str, shapes[tensors.b])),
            )
        )
    shape = [*b[:-1], a[-1]]
    return AdaptedLayer(
        name, tensors.a, tensors.b, scale, is_transposed, shape, tensors.saved_weight
    )


def _mlx_recipe(config: dict[str, Any]) -> Recipe:
    kind = config.get("fine_tune_type", "lora")
    if kind != "lora":
        raise _not_plain(f"fine_tune_type={kind}")
    if config.get("use_dora"):
        raise _not_plain("use_dora")
    parameters = config.get("lora_parameters")
    if isinstance(parameters, dict):
        rank = _rank(parameters.get("rank"), "lora_parameters.rank")
        scale = _number(parameters.get("scale"), "lora_parameters.scale")
    elif "rank" in config:
        rank = _rank(config["rank"], "rank")
        scale = _number(config.get("alpha", FIRST_TRAINERS_ALPHA), "alpha") / rank
    else:
        raise Unusable(
            Message("{file} is in neither mlx-lm's layout nor PEFT's.", file=CONFIG),
        )
    return lambda layer: (rank, scale)


def _peft_recipe(config: dict[str, Any]) -> Recipe:
    """`fan_in_fan_out` tells how PyTorch holds W, and changes neither A nor B."""
    kind = config.get("peft_type") or "LORA"
    if kind != "LORA":
        raise _not_plain(f"peft_type={kind}")
    for name in PEFT_VARIANTS:
        if config.get(name):
            raise _not_plain(name)
    start = str(config.get("init_lora_weights"))
    if start.lower().startswith(WEIGHT_CHANGING_STARTS):
        raise _not_plain(f"init_lora_weights={start}")
    rank_of = _by_pattern(config, "rank_pattern", config.get("r"))
    alpha_of = _by_pattern(config, "alpha_pattern", config.get("lora_alpha"))

    def recipe(layer: str) -> tuple[float, float]:
        rank = _rank(rank_of(layer), "r")
        alpha = _number(alpha_of(layer), "lora_alpha")
        return rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)

    return recipe


def _by_pattern(config: dict[str, Any], field: str, otherwise: object) -> Callable[[str], object]:
    """The first pattern that matches the last steps of a layer's name decides."""
    try:
        patterns = {
            regex.compile(rf"(?:.*\.)?(?:{pattern})"): value
            for pattern, value in (config.get(field) or {}).items()
        }
    except (regex.error, AttributeError, RecursionError) as error:
        raise _invalid(field) from error

    def value_of(layer: str) -> object:
        try:
            for pattern, value in patterns.items():
                if pattern.fullmatch(layer, timeout=PATTERN_SECONDS):
                    return value
        except TimeoutError as error:
            raise _invalid(field) from error
        return otherwise

    return value_of


def _number(value: object, field: str) -> float:
    if not isinstance(value, int | float) or not abs(value) < 1e30:  # also NaN
        raise _invalid(field)
    return value


def _rank(value: object, field: str) -> float:
    rank = _number(value, field)
    if rank < 1:
        raise _invalid(field)
    return rank


def _invalid(field: str) -> Unusable:
    return Unusable(Message("{file} has no valid {field}.", file=CONFIG, field=field))


def _not_plain(option: str) -> Unusable:
    return Unusable(
        Message(
            "It was trained with {option}, and only plain LoRA can be applied. Merge it into its "
            "model with the tool that trained it, and serve the result.",
            option=option,
        )
    )
