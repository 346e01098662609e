"""With an adapter, a model's logits are those of W + scale * B A."""

import json
import shutil

import mlx.core as mx
import mlx.nn as nn
import numpy
import pytest
from mlx.utils import tree_flatten
from mlx_vlm.models.cache import make_prompt_cache
from mlx_vlm.trainer.peft import get_peft_model
from mlx_vlm.trainer.peft.utils import save_adapter
from mlx_vlm.utils import load_model
from safetensors.numpy import load_file, save_file

from mlx_console.backend.catalog import adapters as files
from mlx_console.backend.worker.engine import adapters
from support import lora

HEAD, EMBEDDINGS = "language_model.lm_head", "language_model.model.embed_tokens"
long = pytest.mark.long


def logits(model):
    """Of a prompt, and of a token after it."""
    cache = make_prompt_cache(model.language_model)
    steps = [mx.arange(40, 80)[None], mx.array([[90]])]
    rows = [model.language_model(ids, cache=cache).logits[0] for ids in steps]
    return numpy.array(mx.concatenate(rows).astype(mx.float32))


def applied(model, adapter):
    adapters.apply(model, files.read(adapter).config, as_float32=False)
    return model


def with_weights(folder, weights):
    model = load_model(folder)
    model.load_weights([(name, mx.array(weight)) for name, weight in weights.items()])
    return model


def by_formula(folder, factors, scale=2.0, weights=None):
    weights = weights or {
        name: numpy.array(array) for name, array in tree_flatten(load_model(folder).parameters())
    }
    return logits(with_weights(folder, lora.merged_weights(weights, factors, scale)))


def assert_same(actual, expected, plain):
    assert abs(actual - expected).max() < 1e-4 < 1e-2 < abs(plain - expected).max()


def check(folder, adapter, expected):
    assert_same(logits(applied(load_model(folder), adapter)), expected, logits(load_model(folder)))


def quantized(folder, **scheme):
    """The model, and the weights that its packed ones stand for."""
    model, weights = load_model(folder), load_file(folder / "model.safetensors")
    nn.quantize(model, **scheme)
    for path, module in model.named_modules():
        if "scales" in module:
            packed = (module.weight, module.scales, module.get("biases"))
            weights[f"{path}.weight"] = numpy.array(mx.dequantize(*packed, **scheme))
    return model, weights


@pytest.fixture
def tied(tiny, tmp_path):
    """`text`, with its embeddings for a head."""
    folder = shutil.copytree(tiny / "text", tmp_path / "tied")
    weights = load_file(folder / "model.safetensors")
    del weights[f"{HEAD}.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "mlx"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    return folder


@pytest.mark.parametrize("write", [lora.write_mlx, lora.write_peft])
@pytest.mark.parametrize("name", ["text", "hybrid"])
def test_every_kind_of_layer_in_both_layouts(tiny, tmp_path, name, write):
    factors = lora.random_factors(tiny / name, f"{lora.PROJECTIONS}|{HEAD}|{EMBEDDINGS}")
    check(tiny / name, write(tmp_path, factors), by_formula(tiny / name, factors))


@pytest.mark.parametrize(
    "name",
    [
        "gpt-oss",
        *(
            pytest.param(name, marks=long)
            for name in ("llama", "gemma3", "gemma4-shared", "qwen3.5-moe", "glm4-moe")
        ),
        *(pytest.param(name, marks=long) for name in ("deepseek-v3", "lfm2", "nemotron-h")),
    ],
)
def test_architectures_with_their_experts(architectures, tmp_path, name):
    factors = lora.random_factors(architectures / name)
    check(
        architectures / name,
        lora.write_mlx(tmp_path, factors),
        by_formula(architectures / name, factors),
    )


@pytest.mark.parametrize("bits", [3, 4])
def test_a_quantized_base_gets_the_change_unrounded(architectures, tmp_path, bits):
    folder = architectures / "gpt-oss"
    factors = lora.random_factors(folder, f"{lora.PROJECTIONS}|{HEAD}|{EMBEDDINGS}")
    model, weights = quantized(folder, group_size=32, bits=bits)
    plain = logits(model)
    actual = logits(applied(model, lora.write_mlx(tmp_path, factors)))
    assert_same(actual, by_formula(folder, factors, weights=weights), plain)


def test_a_16_bit_model_stays_16_bit(tiny, tmp_path):
    factors = lora.random_factors(tiny / "text")
    model = load_model(tiny / "text")
    model.set_dtype(mx.bfloat16)
    applied(model, lora.write_peft(tmp_path, factors))
    assert model.language_model(mx.array([[1, 2]])).logits.dtype == mx.bfloat16
    assert abs(logits(model) - by_formula(tiny / "text", factors)).max() < 0.05


def test_each_layer_has_the_scale_that_peft_gives_it(tiny, tmp_path):
    folder = tiny / "text"
    queries = lora.random_factors(folder, r".*q_proj", rank=9)
    first = lora.random_factors(folder, r".*\.0\.mlp\.up_proj")
    others = lora.random_factors(folder, r".*\.[1-3]\.mlp\.up_proj")
    config = {"use_rslora": True, "fan_in_fan_out": True, "rank_pattern": {"q_proj": 9}}
    config["alpha_pattern"] = {"proj": 99, r"^model\.layers\.0\.mlp\..*": 2}
    adapter = lora.write_peft(tmp_path, queries | first | others, **config)
    weights = lora.merged_weights(load_file(folder / "model.safetensors"), queries, 8 / 3)
    weights = lora.merged_weights(weights, first, 2 / 2)
    check(folder, adapter, by_formula(folder, others, 8 / 2, weights))


@pytest.mark.parametrize("legacy", [False, True])
def test_an_adapter_that_the_engines_trainer_saved(tiny, tmp_path, legacy):
    trained = get_peft_model(load_model(tiny / "vision"), rank=4, alpha=8, legacy=legacy)
    mx.random.seed(0)
    for name, array in tree_flatten(trained.trainable_parameters()):
        trained.load_weights([(name, 0.06 * mx.random.normal(array.shape))], strict=False)
    trained.eval()
    save_adapter(trained, tmp_path / "adapters.safetensors")
    check(tiny / "vision", tmp_path, logits(trained))


def test_tied_embeddings_are_adapted_in_both_uses_by_mlx_lm(tied, tmp_path):
    factors = lora.random_factors(tied, EMBEDDINGS)
    check(tied, lora.write_mlx(tmp_path / "adapter", factors), by_formula(tied, factors))


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("layers", [EMBEDDINGS, HEAD, f"{EMBEDDINGS}|{HEAD}"])
def test_peft_adapts_each_use_apart_and_brings_the_weight(
    tiny, tied, tmp_path, layers, is_quantized
):
    model, weights = load_model(tied), load_file(tied / "model.safetensors")
    if is_quantized:
        model, weights = quantized(tied, group_size=64, bits=4)
    saved = 1.5 * weights[f"{EMBEDDINGS}.weight"]
    weights |= {f"{EMBEDDINGS}.weight": saved, f"{HEAD}.weight": saved}
    factors = lora.random_factors(tiny / "text", layers)
    extra = {f"{lora.peft_name(layer)}.base_layer.weight": saved for layer in factors}
    plain = logits(model)
    actual = logits(applied(model, lora.write_peft(tmp_path / "adapter", factors, extra)))
    assert_same(actual, by_formula(tiny / "text", factors, weights=weights), plain)


def test_what_only_the_loaded_model_shows_is_refused(tiny, tmp_path):
    def refusal(factors):
        with pytest.raises(ValueError, match="The adapter cannot be applied") as caught:
            applied(load_model(tiny / "text"), lora.write_mlx(tmp_path, factors))
        return str(caught.value)

    ((layer, good),) = lora.random_factors(tiny / "text", r".*\.0\.self_attn\.k_proj").items()
    assert "no such layer" in refusal({layer: good, layer.replace("k_proj", "qkv_proj"): good})
    assert "is a RMSNorm" in refusal({layer.replace("k_proj", "k_norm"): good})
    turned = lora.Factors(good.b.T, good.a.T)
    assert "of 128 x 64, and the model's is 64 x 128" in refusal({layer: turned})
    assert "not finite" in refusal({layer: lora.Factors(good.a, good.b * numpy.nan)})


def test_embeddings_that_the_engine_copies_for_a_head_are_refused(architectures, tmp_path):
    folder = architectures / "gemma3"
    adapter = lora.write_mlx(tmp_path, lora.random_factors(folder, EMBEDDINGS))
    with pytest.raises(ValueError, match="head is a copy"):
        applied(load_model(folder), adapter)


def test_a_file_that_changed_after_it_was_planned_is_refused(tiny, tmp_path):
    planned = files.read(lora.write_mlx(tmp_path, lora.random_factors(tiny / "text")))
    lora.write_mlx(tmp_path, lora.random_factors(tiny / "text", seed=1))
    with pytest.raises(ValueError, match="changed during the load"):
        adapters.apply(load_model(tiny / "text"), planned.config, as_float32=False)
