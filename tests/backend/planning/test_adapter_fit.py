"""What is known of an adapter before any load: its refusals, its size and its identity."""

import asyncio
import json
import shutil

import numpy
import pytest

from mlx_console.backend.catalog import downloads
from mlx_console.backend.errors import BadRequest, InvalidSetting
from mlx_console.backend.home import Home
from mlx_console.backend.settings.saved import DEFAULTS
from mlx_console.backend.workspace import Workspace
from support import fake_hub, lora
from support.lab import add_fake
from support.running import command

QUERY = "language_model.model.layers.0.self_attn.q_proj"
ONES = numpy.ones((4, 4), "float32")


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own").mkdir()
    return tmp_path / "own"


@pytest.fixture
def workspace(tmp_path, tiny, own):
    return Workspace(Home(tmp_path / "home"), [tiny, own])


@pytest.fixture
def factors(tiny):
    return lora.random_factors(tiny / "text")


def plan(workspace, adapter, model="text", **settings):
    return workspace.planner.plan(model, DEFAULTS.changed({"adapter": str(adapter)} | settings))


def refusal(workspace, adapter, field="adapter", **settings):
    with pytest.raises(InvalidSetting) as caught:
        plan(workspace, adapter, **settings)
    assert caught.value.field == field
    return caught.value.message


def test_options_that_are_not_plain_lora_are_refused_by_name(workspace, own, factors):
    for write, config, named in [
        (lora.write_peft, {"use_dora": True}, "use_dora"),
        (lora.write_peft, {"peft_type": "IA3"}, "peft_type=IA3"),
        (lora.write_peft, {"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        (lora.write_peft, {"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        (lora.write_peft, {"layer_replication": [[0, 2], [1, 4]]}, "layer_replication"),
        (lora.write_peft, {"r": 8}, "the rank 8, and its matrices are 4 x 128 and 128 x 4"),
        (lora.write_peft, {"r": 0}, "no valid r."),
        (lora.write_peft, {"lora_alpha": "8"}, "no valid lora_alpha"),
        (lora.write_peft, {"lora_alpha": float("nan")}, "no valid lora_alpha"),
        (lora.write_peft, {"rank_pattern": {"(": 4}}, "no valid rank_pattern"),
        (lora.write_peft, {"alpha_pattern": [4]}, "no valid alpha_pattern"),
        (lora.write_mlx, {"fine_tune_type": "dora"}, "fine_tune_type=dora"),
        (lora.write_mlx, {"fine_tune_type": "full"}, "fine_tune_type=full"),
        (lora.write_mlx, {"lora_parameters": {"rank": 4}}, "no valid lora_parameters.scale"),
        (lora.write_mlx, {"lora_parameters": None}, "neither mlx-lm's layout nor PEFT's"),
    ]:
        assert named in refusal(workspace, write(own / "adapter", factors, **config))
        shutil.rmtree(own / "adapter")


def test_tensors_that_do_not_fit_are_refused_with_the_reason(workspace, own, factors):
    good = factors[QUERY]
    narrow = lora.Factors(good.a[:, :64], good.b)
    whole = lora.Factors(good.a.astype("int32"), good.b)
    for changed, extra, named in [
        ({}, {}, "It has no tensors."),
        (factors, {"base_model.model.lm_head.weight": ONES}, "1 of its 57 tensors would not be"),
        (factors, {f"{lora.peft_name(QUERY)}.base_layer.bias": ONES}, "q_proj.base_layer.bias"),
        (factors, {"base_model.model.lm_head.lora_A.weight": ONES}, "two matrices of lm_head"),
        ({QUERY: narrow}, {}, "q_proj of 128 x 64, and the model's is 128 x 128"),
        ({QUERY.replace("0", "4"): good}, {}, "layers.4.self_attn.q_proj, and the model has no"),
        ({"transformer.h.0.attn.c_attn": good}, {}, "no such layer"),
        ({"model.layers.0.mlp.experts.3.up_proj": good}, {}, "single expert"),
        ({QUERY: good, QUERY.replace("model.l", "l"): good}, {}, "twice"),
        ({QUERY: whole}, {}, "I32 tensors"),
    ]:
        assert named in refusal(workspace, lora.write_peft(own / "adapter", changed, extra))


def test_missing_and_damaged_files_are_refused_with_the_reason(workspace, own, factors):
    assert "no such folder" in refusal(workspace, own / "absent")
    assert "No adapter has that id" in refusal(workspace, "org/absent")
    assert "a model, and not an adapter" in refusal(workspace, "other")
    folder = lora.write_peft(own / "adapter", factors)
    file = folder / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    assert "cut short" in refusal(workspace, folder)
    file.write_bytes(b"version https://git-lfs.github.com/spec/v1")
    assert "damaged" in refusal(workspace, folder)
    (folder / "adapter_config.json").write_text("{")
    assert "not valid JSON" in refusal(workspace, folder)
    (folder / "adapter_config.json").unlink()
    assert "no adapter_config.json" in refusal(workspace, folder)
    file.rename(folder / "adapter_model.bin")
    assert "not safetensors" in refusal(workspace, folder)


def test_what_cannot_run_with_an_adapter_is_refused_by_name(workspace, tiny, own, factors):
    adapter, home = lora.write_peft(own / "adapter", factors), workspace.home
    add_fake(home.root, "fake")
    assert "fake cannot run adapter=" in refusal(workspace, adapter, engine="fake")
    assert "embedding model" in refusal(workspace, adapter, kind="embedding", pooling="mean")
    head = lora.write_peft(own / "head", lora.random_factors(tiny / "text", ".*lm_head"))
    assert "the head" in refusal(workspace, head, "speculation", speculation="lookup")


@pytest.mark.long
def test_a_group_refuses_an_adapter(workspace, own, factors):
    command(workspace.home.root, "machine", "add", "second", "--local")
    adapter = lora.write_peft(own / "adapter", factors)
    assert "cannot run on several machines" in refusal(workspace, adapter, machines=["second"])


def test_its_content_names_the_cache_and_its_place_does_not(workspace, tiny, own, factors):
    plain = workspace.planner.plan("text", DEFAULTS)
    assert "adapter" not in plain.cache_identity()
    folder = lora.write_mlx(own / "org/adapter", factors)
    first = plan(workspace, "org/adapter")
    shutil.copy(folder / "adapters.safetensors", folder / "0000100_adapters.safetensors")
    for same in (folder, folder / "0000100_adapters.safetensors"):
        assert plan(workspace, same).cache_names() == first.cache_names()
    rescaled = plan(workspace, lora.write_mlx(folder, factors, scale=3.0))
    retrained = plan(workspace, lora.write_mlx(folder, lora.random_factors(tiny / "text", seed=1)))
    launches = (plain, first, rescaled, retrained)
    assert len({launch.cache_names()[0] for launch in launches}) == 4
    assert len({launch.fingerprint for launch in launches}) == 4
    size = sum(one.a.nbytes + one.b.nbytes for one in factors.values())
    assert first.estimate() == plain.estimate() + size


def test_an_adapters_own_chat_template_is_noted(workspace, tiny, own, factors):
    folder = lora.write_peft(own / "adapter", factors)
    shutil.copy(tiny / "text/chat_template.jinja", folder)
    assert "adapter" not in plan(workspace, folder).notes
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert "model's chat template is used" in plan(workspace, folder).notes["adapter"]


def test_a_folder_is_listed_as_an_adapter_unless_it_has_a_model(workspace, tiny, own, factors):
    lora.write_peft(own / "models--org--lora/snapshots/1", factors)
    lora.write_mlx(shutil.copytree(tiny / "text", own / "fused"), factors)
    (lora.write_mlx(own / "configured", factors) / "config.json").write_text(json.dumps({}))
    listed = {model.id: (model.kind, model.problem) for model in workspace.catalog.scan()}
    assert listed["org/lora"] == listed["configured"] == ("adapter", None)
    assert listed["fused"] == ("text", None)
    assert plan(workspace, "org/lora").adapter
    with pytest.raises(BadRequest, match="is a LoRA adapter"):
        workspace.catalog.usable("org/lora")


def test_some_architectures_refuse_peft_or_speculation(workspace, architectures, tiny, own):
    lfm2 = shutil.copytree(architectures / "lfm2", own / "lfm2")
    adapter = lora.write_mlx(own / "mlx", lora.random_factors(lfm2))
    asked = {"model": "lfm2", "speculation": "lookup"}
    assert "this architecture" in refusal(workspace, adapter, "speculation", **asked)
    config = shutil.copytree(tiny / "text", own / "falcon") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "falcon_h1"}))
    adapter = lora.write_peft(own / "peft", lora.random_factors(tiny / "text"))
    assert "changes the weights" in refusal(workspace, adapter, model="falcon")


@pytest.mark.long
def test_an_adapter_can_be_downloaded(workspace, tmp_path, factors, monkeypatch):
    folder = lora.write_peft(tmp_path / "published", factors)
    with fake_hub.serving({file.name: file.read_bytes() for file in folder.iterdir()}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        asyncio.run(downloads.download("org/good", workspace.home.models, lambda *progress: None))
    assert plan(workspace, "org/good").fingerprint == plan(workspace, folder).fingerprint
