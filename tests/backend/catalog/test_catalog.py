"""Finding models."""

import json
import shutil

import pytest

from mlx_console.backend.catalog.catalog import Catalog
from mlx_console.backend.planning import drafters


@pytest.fixture
def scan(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return lambda *folders: Catalog(list(folders), tmp_path / "downloads").models


def test_models_are_found_wherever_people_keep_them(scan, tiny, tmp_path):
    repository = tmp_path / "hub/models--org--cached"
    for place in (
        ".lmstudio/models/org/studio",
        ".omlx/models/flat",
        "我的 模型/团队/小 模型",
        repository / "snapshots/b",
    ):
        shutil.copytree(tiny / "text", tmp_path / place)
    (repository / "snapshots/a").mkdir()
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("b")
    (tmp_path / "我的 模型/linked").symlink_to(tiny / "vision")
    (tmp_path / "我的 模型/circle").symlink_to(tmp_path / "我的 模型/circle")
    models = scan(tmp_path / "我的 模型")
    usable = {name: model.kind for name, model in models.items() if not model.problem}
    assert usable == dict.fromkeys(["org/cached", "org/studio", "flat", "团队/小 模型"], "text") | {
        "linked": "vision"
    }
    assert models["linked"].context_length == 16384
    assert models["flat"].size_bytes == pytest.approx(
        (tiny / "text/model.safetensors").stat().st_size, rel=0.01
    )


def test_the_hub_cache_is_where_the_hubs_own_library_puts_it(start, tiny, tmp_path):
    shutil.copytree(tiny / "text", tmp_path / "disk/hub/models--org--cached/snapshots/a")
    console = start(env={"HF_HUB_CACHE": "$MODELS/hub", "MODELS": str(tmp_path / "disk")})
    assert console.model("org/cached")["source"] == "Hugging Face cache"


def test_kinds_and_fitting_drafters(scan, tiny, public):
    models = scan(tiny, public)
    assert [models[name].kind for name in ("minilm", "mtp", "smolvlm")] == [
        "embedding",
        "drafter",
        "vision",
    ]
    assert [d.id for d in drafters.fitting(models["hybrid"], models.values())] == [
        "dflash",
        "dflash-hybrid",
        "mtp",
    ]
    assert drafters.fitting(models["smollm"], models.values()) == []


def test_what_is_unusable_is_listed_with_its_reason(scan, tiny, tmp_path):
    root = tmp_path / "models"
    for name in ("fine", "cut", "shards", "bad-json", "no-weights", "4-bit"):
        shutil.copytree(tiny / "text", root / name)
    weights = (tiny / "text/model.safetensors").read_bytes()
    (root / "cut/model.safetensors").write_bytes(weights[: len(weights) // 2])
    (root / "shards/model.safetensors").rename(root / "shards/model-00001-of-00002.safetensors")
    (root / "bad-json/config.json").write_text("{")
    (root / "no-weights/model.safetensors").unlink()
    (root / "4-bit/config.json").write_text(
        json.dumps({"model_type": "qwen3", "quantization": {"bits": 4}, "text_config": 3})
    )
    (root / "dangling").symlink_to(tmp_path / "unplugged")
    (root / "org/gguf").mkdir(parents=True)
    (root / "org/gguf/model.Q4.gguf").touch()
    models = scan(root)
    reasons = {
        "cut": "cut short",
        "shards": "1 of its 2",
        "bad-json": "not valid JSON",
        "no-weights": "no safetensors",
        "dangling": "unplugged",
        "org/gguf": "only GGUF",
    }
    assert {name for name, model in models.items() if model.problem} == reasons.keys()
    assert all(reason in models[name].problem for name, reason in reasons.items())
    assert (models["4-bit"].quantization, models["4-bit"].context_length) == ("4-bit", None)


@pytest.mark.parametrize("nested", [True, False])
def test_a_config_gets_its_architectures_defaults(scan, tiny, tmp_path, nested):
    """Gemma 3's published configs leave out these three values."""
    shutil.copytree(tiny / "text", tmp_path / "models/gemma")
    config = {"model_type": "gemma3_text", "hidden_size": 3840, "num_attention_heads": 16}
    if nested:
        config = {"model_type": "gemma3", "text_config": config, "vision_config": {"depth": 1}}
    (tmp_path / "models/gemma/config.json").write_text(json.dumps(config))
    model = scan(tmp_path / "models")["gemma"]
    assert model.context_length == 131_072
    assert model.text_value("head_dim") == 256
    assert model.text_value("vocab_size") in (262_144, 262_208)


def test_weights_that_are_shipped_twice_count_once(scan, tiny, tmp_path):
    folder = tmp_path / "models/mistral"
    shutil.copytree(tiny / "text", folder)
    size = scan(tmp_path / "models")["mistral"].size_bytes
    shutil.copy(folder / "model.safetensors", folder / "consolidated.safetensors")
    assert scan(tmp_path / "models")["mistral"].size_bytes == size


def test_only_the_word_embedding_in_a_name_makes_an_embedding_model(scan, tiny, tmp_path):
    kinds = {"Qwen3-Embedding-4B": "embedding", "embedded-coder": "text", "embed/chat": "text"}
    for name in kinds:
        shutil.copytree(tiny / "text", tmp_path / "models" / name)
    assert {name: model.kind for name, model in scan(tmp_path / "models").items()} == kinds
