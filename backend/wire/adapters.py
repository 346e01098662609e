"""A LoRA adapter as a worker is told of it, and how its layers are matched with a model's."""

import hashlib
from dataclasses import dataclass

from .messages import Message

# Each library puts its own of these before the same layer's name.
WRAPPERS = ("model", "language_model", "text_model", "backbone")
TOWERS = ("visual", "vision_tower", "vision_model")
VISION = "vision"
EMBEDDINGS = "embed_tokens"
HEAD = "lm_head"


@dataclass(frozen=True)
class AdaptedLayer:
    """Its weight W acts as W + scale * B A."""

    name: str
    # The names of A and B in the file.
    a: str
    b: str
    scale: float
    # The file has A as inputs by rank and B as rank by outputs, and not the other way round.
    is_transposed: bool
    # W's shape: outputs and inputs, after the number of experts if it has any.
    shape: list[int]
    # PEFT saves W too for the embeddings and the head, and loads it in place of the model's.
    saved_weight: str | None = None


@dataclass(frozen=True)
class AdapterConfig:
    file: str
    # Of the file, as the cache's identity has it.
    digest: str
    layers: list[AdaptedLayer]
    # Where the embeddings serve as the head too, mlx-lm adapts both uses, and PEFT only the first.
    is_peft: bool


def digest_of(file: str) -> str:
    with open(file, "rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def plain_name(name: str) -> str:
    """A layer's name, the same in Transformers, mlx-lm and mlx-vlm."""
    steps = name.split(".")
    is_in_tower = False
    while len(steps) > 1 and steps[0] in (*WRAPPERS, *TOWERS):
        is_in_tower |= steps.pop(0) in TOWERS
    return ".".join([VISION, *steps] if is_in_tower else steps)


def no_such_layer(layer: AdaptedLayer) -> Message:
    if ".experts." in layer.name:
        return Message(
            "It adapts the single expert {layer}, and the engine holds a layer's experts as one. "
            "Merge it into the model first.",
            layer=layer.name,
        )
    return Message("It adapts {layer}, and the model has no such layer.", layer=layer.name)


def other_shape(layer: AdaptedLayer, shape: list[int]) -> Message:
    return Message(
        "It was made for a {layer} of {expected}, and the model's is {actual}.",
        layer=layer.name,
        expected=" x ".join(map(str, layer.shape)),
        actual=" x ".join(map(str, shape)),
    )
