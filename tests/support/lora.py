"""Random LoRA adapters, saved as each trainer saves them, and the weights that they should act as."""

import json
import re
import shutil
from dataclasses import dataclass

import numpy
from safetensors.numpy import load_file, save_file

RANK = 4
PROJECTIONS = r"language_model\..*layers\..*proj\w*"


@dataclass
class Factors:
    """As PEFT has them: rank by inputs, and outputs by rank."""

    a: numpy.ndarray
    b: numpy.ndarray


def random_factors(model, pattern=PROJECTIONS, seed=0, rank=RANK):
    """For the layers of a tiny checkpoint whose names match."""
    random, factors = numpy.random.default_rng(seed), {}
    for name, weight in sorted(load_file(model / "model.safetensors").items()):
        layer = name.removesuffix(".weight")
        if layer != name and weight.ndim in (2, 3) and re.fullmatch(pattern, layer):
            *experts, outputs, inputs = weight.T.shape if "embed_tokens" in name else weight.shape
            a = random.normal(0, 0.06, (*experts, rank, inputs))
            b = random.normal(0, 0.06, (*experts, outputs, rank))
            factors[layer] = Factors(a.astype("float32"), b.astype("float32"))
    return factors


def merged_weights(weights, factors, scale):
    """W + scale * B A."""
    merged = dict(weights)
    for layer, one in factors.items():
        change = scale * one.b @ one.a
        merged[f"{layer}.weight"] = weights[f"{layer}.weight"] + (
            change.T if "embed_tokens" in layer else change
        )
    return merged


def write_merged(folder, model, factors, scale):
    shutil.copytree(model, folder)
    weights = merged_weights(load_file(model / "model.safetensors"), factors, scale)
    save_file(weights, folder / "model.safetensors", {"format": "mlx"})
    return folder


def save(folder, file, tensors, config):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: numpy.ascontiguousarray(one) for name, one in tensors.items()}, folder / file)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def write_mlx(folder, factors, scale=2.0, prefix="", **config):
    """As mlx-lm, or with the prefix `language_model.` as mlx-vlm."""
    tensors = {}
    for layer, one in factors.items():
        name = prefix + layer.removeprefix("language_model.")
        tensors[f"{name}.lora_a"] = one.a.T if one.a.ndim == 2 else one.a
        tensors[f"{name}.lora_b"] = one.b.T if one.b.ndim == 2 else one.b
    parameters = {"rank": RANK, "scale": scale, "dropout": 0.1}
    usual = {"fine_tune_type": "lora", "num_layers": 16, "lora_parameters": parameters}
    return save(folder, "adapters.safetensors", tensors, usual | config)


def peft_name(layer, is_vision=False):
    """As Transformers names it."""
    if is_vision:
        layer = layer.replace("language_model.model", "model.language_model")
    return "base_model.model." + layer.removeprefix("language_model.").replace(
        "vision_tower", "model.visual"
    )


def write_peft(folder, factors, extra=None, is_vision=False, **config):
    """Its scale is 2, unless `config` changes that."""
    tensors = dict(extra or {})
    for layer, one in factors.items():
        form = "{}.lora_embedding_{}" if "embed_tokens" in layer else "{}.lora_{}.weight"
        tensors[form.format(peft_name(layer, is_vision), "A")] = one.a
        tensors[form.format(peft_name(layer, is_vision), "B")] = one.b
    usual = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK, "init_lora_weights": True}
    return save(folder, "adapter_model.safetensors", tensors, usual | config)
