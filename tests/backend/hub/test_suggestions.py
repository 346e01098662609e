"""The suggested models: the engine builds each, and each fits the machine that it is offered on."""

import json
from typing import get_args

import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

from mlx_console.backend.catalog import engine_support
from mlx_console.backend.conversation import families
from mlx_console.backend.hub import suggestions
from mlx_console.backend.planning import memory
from support import real_models
from support.context_table import GIB, MAC_DEFAULTS, MACS
from support.running import command

ENTRIES = {entry.id: entry for entry in suggestions.entries()}
PURPOSES = get_args(suggestions.Purpose)
# Each config's chat template, by its name in the trl wheel.
TEMPLATES = {
    "Qwen3.8": "qwen3_8",
    "Qwen3.6": "qwen3_6",
    "Qwen3.5": "qwen3_5_think",
    "gpt-oss": "gptoss",
    "gemma-4": "gemma4",
    "SmolLM2": "smollm2",
    "SmolVLM": "smolvlm",
}
each_entry = pytest.mark.parametrize("entry", ENTRIES.values(), ids=lambda entry: entry.config)


@pytest.fixture
def on_a_mac(monkeypatch):
    monkeypatch.setattr(memory, "ON_MACOS", True)
    monkeypatch.setattr(suggestions, "DEFAULTS", suggestions.DEFAULTS.changed(MAC_DEFAULTS))
    suggestions.suggest.cache_clear()
    yield
    suggestions.suggest.cache_clear()


def quantization_of(model_id):
    def for_layer(path, layer):
        if not hasattr(layer, "to_quantized") or layer.weight.shape[-1] % 64:
            return False
        if "MXFP4-Q8" not in model_id:
            return {"group_size": 64, "bits": 4}
        if ".experts." in path:
            return {"group_size": 32, "bits": 4, "mode": "mxfp4"}
        return {"group_size": 64, "bits": 8}

    return for_layer


@pytest.mark.long
@each_entry
def test_the_engine_builds_it_at_the_listed_size(entry):
    model = real_models.build(entry.as_model().config)
    if entry.id.startswith("mlx-community/"):
        nn.quantize(model.language_model, class_predicate=quantization_of(entry.id))
    arrays = [array for _, array in tree_flatten(model.parameters())]
    half = sum(array.nbytes for array in arrays if array.itemsize == 2)
    built = sum(array.nbytes for array in arrays)
    if entry.config == "all-MiniLM-L6-v2":  # it is published in float32
        built, half = 2 * built, 0
    assert entry.size_bytes == pytest.approx(built, rel=0.02)
    assert entry.needs_gpu or entry.half_precision_bytes == half


@each_entry
def test_the_catalog_would_list_it_as_servable(entry, tmp_path):
    (tmp_path / "tokenizer.json").touch()
    config = entry.as_model().config
    assert engine_support.problem(tmp_path, config, entry.kind, frozenset()) is None


def test_only_models_whose_real_template_calls_tools_are_offered_for_agents(real_templates):
    for entry in ENTRIES.values():
        if entry.kind != "embedding":
            (name,) = [name for start, name in TEMPLATES.items() if entry.config.startswith(start)]
            assert (families.recognise(real_templates[name]) is not None) == (
                "agent" in entry.purposes
            )
        assert ("vision" in entry.purposes) == ("vision_config" in entry.as_model().config)


@pytest.mark.long
@pytest.mark.parametrize("size", MACS)
def test_on_each_mac_the_weights_and_the_engines_own_cache_stay_under_the_limit(on_a_mac, size):
    limit = int(size * GIB * MACS[size])
    for purpose in PURPOSES:
        offered = suggestions.suggest(purpose, limit)
        assert 2 <= len(offered) <= 5
        for one in offered:
            cache = 0
            if purpose != "embedding":
                kv = real_models.kv_size(ENTRIES[one.id].as_model().config)
                cache = kv.fixed_bytes + kv.bytes_per_token * one.context_tokens
            assert one.size_bytes + cache < limit, one


@pytest.mark.parametrize(
    ("size", "first"),
    [(8, "Qwen3.5-4B-MLX-4bit"), (16, "Qwen3.5-9B-4bit"), (32, "Qwen3.8-27B-4bit")],
)
def test_a_larger_mac_is_offered_a_larger_model(on_a_mac, size, first):
    offered = suggestions.suggest("agent", int(size * GIB * 2 / 3))
    assert offered[0].id == f"mlx-community/{first}"
    assert offered[-1].id == "mlx-community/Qwen3.5-4B-MLX-4bit"
    assert all(one.context_tokens >= 40_000 for one in offered)


@pytest.mark.long
def test_the_command_needs_no_console_and_follows_the_saved_limit(tmp_path, start):
    def suggested(home, purpose):
        return json.loads(command(home, "suggest", "--for", purpose, "--json").stdout)["models"]

    smallest = suggested(tmp_path / "absent", "embedding")[-1]
    assert (smallest["size_bytes"], smallest["context_tokens"]) == (91_567_913, 256)
    assert not (tmp_path / "absent").exists()
    console = start()
    console.set(memory_limit_gb=2)
    assert [one["id"] for one in suggested(console.home, "chat")] == [
        "HuggingFaceTB/SmolLM2-135M-Instruct"
    ]
    assert "None of the suggested models fits" in command(console.home, "suggest").stdout
