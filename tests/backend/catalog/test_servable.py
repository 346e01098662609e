"""A model that is listed can be served, and any other has its reason."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from support import embedders, public_models
from support.lab import add_fake
from support.running import image, logprobs_of, user

OWN_CODE = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.Own", None]}}


def edit(file, **changes):
    embedders.write_json(file, json.loads(file.read_text()) | changes)


def change_weights(folder, rename):
    """`rename` gives None for a tensor that is to go."""
    weights = {
        rename(name): array for name, array in load_file(folder / "model.safetensors").items()
    }
    weights.pop(None, None)
    save_file(weights, folder / "model.safetensors", {"format": "mlx"})


@pytest.fixture(scope="module")
def reasons(own_models, tiny):
    for name in ("unknown", "gpt2", "own-code", "no-vocabulary", "own-model"):
        shutil.copytree(tiny / "text", own_models / name)
    edit(own_models / "unknown/config.json", model_type="t5")
    edit(own_models / "gpt2/config.json", model_type="gpt2")
    change_weights(own_models / "gpt2", lambda name: f"transformer.h.{name}")
    edit(own_models / "own-code/config.json", model_type="llama")
    edit(own_models / "own-code/tokenizer_config.json", **OWN_CODE)
    (own_models / "no-vocabulary/tokenizer.json").unlink()
    edit(own_models / "own-model/config.json", model_file="model.py")
    for name in ("mpnet", "alibi", "no-dense", "sparse"):
        public_models.link_model("minilm", own_models / name)
    edit(own_models / "alibi/config.json", position_embedding_type="alibi")
    edit(own_models / "mpnet/config.json", model_type="mpnet")
    embedders.write_modules(own_models / "no-dense", 384, {}, [(8, "activation.Tanh")])
    (own_models / "no-dense/2_Dense/model.safetensors").unlink()
    splade = [{"path": "1_Splade", "type": "sentence_transformers.sparse_encoder.SpladePooling"}]
    embedders.write_json(own_models / "sparse/modules.json", splade)
    return {
        "unknown": "architecture 't5'",
        "gpt2": "prefix 'transformer.'",
        "own-code": "OwnTokenizer, is Python code",
        "no-vocabulary": "no vocabulary file",
        "own-model": "architecture is Python code",
        "mpnet": "architecture 'mpnet'",
        "alibi": "no 'alibi' positions",
        "no-dense": "2_Dense, has no safetensors",
        "sparse": "SpladePooling",
    }


def test_what_cannot_be_served_is_not_offered_and_has_its_reason(console, reasons):
    assert reasons.keys().isdisjoint(model.id for model in console.openai.models.list())
    for name, reason in reasons.items():
        assert reason in console.model(name)["error"]
        refused = console.post(name)
        assert refused.status_code == 400 and reason in refused.json()["error"]["message"]
    assert console.runs() == []


def test_another_engine_may_serve_what_the_built_in_one_cannot(console, reasons):
    add_fake(console.home, "fake")
    console.set("unknown", engine="fake")
    assert "unknown" in [model.id for model in console.openai.models.list()]
    assert console.post("unknown").status_code == 200


@pytest.mark.parametrize("keeps_processor", [True, False])
def test_a_conversion_without_its_vision_tower_is_a_text_model(
    console, own_models, tiny, keeps_processor
):
    folder = shutil.copytree(tiny / "hybrid", own_models / f"blind-{keeps_processor}")
    change_weights(folder, lambda name: None if name.startswith("vision") else name)
    if not keeps_processor:
        (folder / "preprocessor_config.json").unlink()
    assert console.chat(folder.name)["choices"] == console.chat("hybrid")["choices"]
    assert console.model(folder.name)["kind"] == "text"
    refused = console.post(folder.name, user([image("red")]))
    assert refused.status_code == 400 and "is a text model" in refused.text
    console.do("unload", folder.name)


def test_rope_values_are_read_where_transformers_5_writes_them(console, own_models, tiny):
    def logprobs(name, **rope):
        file = shutil.copytree(tiny / "text", own_models / name) / "config.json"
        config = json.loads(file.read_text())
        del config["rope_theta"]
        file.write_text(json.dumps(config | rope))
        answer = console.chat(name, logprobs=True)
        console.do("unload", name)
        return logprobs_of(answer)

    scaling = {"rope_type": "linear", "factor": 4.0}
    expected = logprobs("old", rope_theta=50.0, rope_scaling=scaling)
    assert logprobs("new", rope_parameters=scaling | {"rope_theta": 50.0}) == expected
    assert expected != logprobs_of(console.chat("text", logprobs=True))


def test_the_first_berts_names_are_read(console, own_models, public):
    folder = shutil.copytree(public / "minilm", own_models / "old-bert")
    change_weights(folder, lambda name: name.replace("Norm.weight", "Norm.gamma"))
    old, new = (
        console.openai.embeddings.create(model=m, input="Hi") for m in ("old-bert", "minilm")
    )
    assert old.data == new.data
