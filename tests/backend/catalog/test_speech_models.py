"""Whisper is known in each of its layouts, and any other audio model has its reason."""

import io
import json
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save

from mlx_console.backend.catalog import speech
from mlx_console.backend.catalog.checkpoint import inspect
from mlx_console.backend.settings.saved import DEFAULTS
from mlx_console.backend.wire.hub import ModelFiles
from mlx_console.backend.worker import hub
from mlx_console.backend.worker.jobs import download

WEIGHTS = save({"encoder.conv1.weight": np.zeros(5000, np.float16)})
ORIGINAL = {
    "model_type": "whisper",
    "vocab_size": 51866,
    "encoder_layers": 32,
    "decoder_layers": 32,
}
CONVERTED = {"n_audio_ctx": 1500, "n_vocab": 51865, "n_audio_layer": 4, "n_text_layer": 4}
LARGE_V3 = ("model.safetensors", "model.fp32-00001-of-00002.safetensors", "tokenizer.json")


def npz():
    file = io.BytesIO()
    np.savez(file, weight=np.zeros(5000, np.float16))
    return file.getvalue()


def listed(folder, config, *names):
    (folder / "config.json").write_text(json.dumps(config))
    for name in names:
        by_suffix = {"safetensors": WEIGHTS, "npz": npz()}
        (folder / name).write_bytes(by_suffix.get(name.rpartition(".")[2], b"{}"))
    return inspect("model", folder, "here").under(DEFAULTS)


@pytest.mark.parametrize(
    ("config", "names"),
    [
        (ORIGINAL, LARGE_V3),
        (ORIGINAL, ("model.safetensors", "vocab.json", "merges.txt")),
        (CONVERTED, ("weights.safetensors", "tokenizer.json")),
        (CONVERTED, ("weights.npz", "tokenizer.json")),
    ],
)
def test_whisper_is_a_transcription_model_with_one_copy_of_its_weights(tmp_path, config, names):
    model = listed(tmp_path, config, *names)
    assert (model.kind, model.problem, model.dtype) == ("transcription", None, "f16")
    assert model.half_precision_bytes == model.size_bytes == pytest.approx(10_000, abs=200)


def test_a_cut_npz_is_noticed(tmp_path):
    (tmp_path / "weights.npz").write_bytes(npz()[:5000])
    assert "weights.npz is damaged" in listed(tmp_path, CONVERTED, "tokenizer.json").problem


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "wav2vec2", "architectures": ["Wav2Vec2ForCTC"]},
        {"model_type": "moonshine"},
        {"model_type": "qwen3_tts"},
        {"model_type": "vits", "sampling_rate": 16_000},
        {"preprocessor": {"sample_rate": 16_000}},
    ],
)
@pytest.mark.parametrize("tokenizer", [[], ["tokenizer.json"]])
def test_another_audio_model_is_listed_as_one(tmp_path, config, tokenizer):
    model = listed(tmp_path, config, "model.safetensors", *tokenizer)
    assert not model.may_be_unfinished
    assert model.kind is None and "only Whisper is served" in model.problem


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3n", "qwen3_omni_moe"])
def test_a_language_model_that_hears_or_speaks_stays_one(model_type):
    assert not speech.is_other_audio_model({"model_type": model_type, "audio_config": {"a": 1}})


def test_each_whisper_has_its_own_languages_and_tasks():
    english = CONVERTED | {"n_vocab": 51864}
    turbo = ORIGINAL | {"decoder_layers": 4}
    configs = (english, CONVERTED, ORIGINAL, turbo)
    assert [len(speech.languages_of(config)) for config in configs] == [1, 99, 100, 100]
    assert [speech.translates(config) for config in configs] == [False, True, True, False]


@pytest.mark.parametrize(
    ("config", "names", "fetched"),
    [
        (ORIGINAL, LARGE_V3, ["a/b/model.safetensors", "a/b/tokenizer.json"]),
        (
            CONVERTED,
            ["weights.npz"],
            [
                "a/b/weights.npz",
                "openai/whisper-tiny/tokenizer.json",
                "openai/whisper-tiny/tokenizer_config.json",
            ],
        ),
    ],
)
def test_a_download_has_the_files_that_whisper_needs(tmp_path, monkeypatch, config, names, fetched):
    def model_info(model, files_metadata):
        has = names if model == "a/b" else [*LARGE_V3, "tokenizer_config.json"]
        files = [
            SimpleNamespace(rfilename=name, size=1, lfs=None, blob_id=None)
            for name in ("config.json", *has)
        ]
        return SimpleNamespace(siblings=files, sha="main", safetensors=None)

    urls, events = [], []
    monkeypatch.setattr(hub, "HfApi", lambda: SimpleNamespace(model_info=model_info))
    monkeypatch.setattr(download, "Channel", lambda: SimpleNamespace(send=events.append))
    monkeypatch.setattr(hub, "hf_hub_url", lambda model, name, revision: f"{model}/{name}")
    monkeypatch.setattr(hub, "read", lambda *_: json.dumps(config))
    monkeypatch.setattr(download, "_fetch", lambda url, *_: urls.append(url))
    download.main("a/b", str(tmp_path / "b"))
    assert sorted(urls) == ["a/b/config.json", *fetched]
    assert events == [ModelFiles(len(urls))]
