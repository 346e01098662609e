"""Adapters through a running console, against checkpoints that have W + scale * B A for weights."""

import shutil

import pytest

from mlx_console.backend.settings.saved import DEFAULTS
from support import lora
from support.lab import direct_kl, trial, variants, write_workload
from support.running import image, logprobs_of, prose, text_of, user

PROMPT = "abcabcabc " + prose(300)
long = pytest.mark.long


@pytest.fixture(scope="module")
def factors(tiny, own_models):
    factors = lora.random_factors(tiny / "text")
    lora.write_mlx(own_models / "org/mlx", factors)
    lora.write_peft(own_models / "org/peft", factors)
    lora.write_merged(own_models / "merged", tiny / "text", factors, 2.0)
    return factors


def reply(console, model, prompt=PROMPT):
    return console.chat(model, prompt, temperature=0, logprobs=True, max_tokens=24)


def reloaded(console, model, prompt=PROMPT, **settings):
    console.reload(model, **DEFAULTS.at_load() | settings)
    return reply(console, model, prompt)


def assert_same(actual, expected):
    assert text_of(actual) == text_of(expected)
    assert logprobs_of(actual) == pytest.approx(logprobs_of(expected), abs=5e-4)


def cached_tokens(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_both_layouts_answer_as_the_formula_does(console, factors):
    expected = reply(console, "merged")
    assert_same(reloaded(console, "text", adapter="org/mlx"), expected)
    assert_same(reloaded(console, "text", adapter="org/peft", speculation="lookup"), expected)
    assert console.settings("text")["running"]["adapter"] == "org/peft"
    size = sum(one.a.nbytes + one.b.nbytes for one in factors.values())
    adapted, merged = (console.runs(name)[0]["facts"]["weights"] for name in ("text", "merged"))
    assert adapted["bytes"] == merged["bytes"] + size


def test_an_adapter_is_offered_and_not_served(console, factors):
    assert "org/mlx" not in [one["id"] for one in console.http.get("/v1/models").json()["data"]]
    listed = console.model("org/mlx")
    assert (listed["kind"], listed["error"]) == ("adapter", None)
    assert "is a LoRA adapter" in console.post("org/mlx").json()["error"]["message"]
    assert '<option value="org/mlx"' in console.http.get("/settings?model=other").text
    form = console.http.get("/compare", params={"model": "other", "question": "adapter"}).text
    assert 'value="org/mlx" autocomplete' in form and '<option value="org/mlx">' in form
    refused = console.patch("agent", adapter="org/mlx")
    assert refused.status_code == 422 and "the model's is" in refused.text


def test_an_adapter_that_saved_settings_name_is_not_deleted(console, factors):
    lora.write_mlx(console.home / "models/me/tuned", factors)
    console.set("other", adapter="me/tuned")
    assert (
        "name this adapter" in console.http.post("/models/delete", data={"model": "me/tuned"}).text
    )
    console.set("other", adapter=None)
    assert console.http.post("/models/delete", data={"model": "me/tuned"}).status_code == 204


@long
def test_retraining_into_the_same_folder_starts_another_cache(console, tiny, tmp_path, factors):
    adapter = str(lora.write_mlx(tmp_path, lora.random_factors(tiny / "text", seed=1)))
    prompt = prose(300, seed=5)
    reloaded(console, "text", prompt, adapter=adapter)
    assert cached_tokens(reloaded(console, "text", prompt, adapter=adapter)) > 0
    lora.write_mlx(tmp_path, factors, scale=2.0)
    assert console.settings("text")["pending"] == ["adapter"]
    retrained = reloaded(console, "text", prompt, adapter=adapter)
    assert cached_tokens(retrained) < 20 and console.settings("text")["pending"] == []
    assert_same(retrained, reply(console, "merged", prompt))


@long
def test_a_refusal_at_load_names_its_reason(console, tmp_path, factors):
    layer = "language_model.model.layers.0.self_attn.q_proj"
    adapter = lora.write_mlx(tmp_path, {layer.replace("q_proj", "qkv"): factors[layer]})
    console.set("other", adapter=str(adapter))
    assert "self_attn.qkv, and the model has no such layer" in console.post("other").text


@long
def test_with_weights_that_are_quantized_on_load(console, factors):
    exact = logprobs_of(reply(console, "merged"))[0]
    adapted = reloaded(console, "text", adapter="org/peft", weight_bits=8)
    assert 0 < abs(logprobs_of(adapted)[0] - exact) < 0.02
    assert console.settings("text")["running"]["weight_bits"] == 8


@long
@pytest.mark.parametrize(
    ("model", "method", "drafter"),
    [("damped", "dflash", "dflash"), ("damped-hybrid", "mtp", "mtp")],
)
def test_with_a_draft_model(console, tiny, own_models, model, method, drafter):
    factors = lora.random_factors(tiny / model)
    lora.write_merged(own_models / f"merged-{model}", tiny / model, factors, 0.5)
    adapter = lora.write_mlx(own_models / f"for-{model}", factors, 0.5).name
    drafted = reloaded(console, model, adapter=adapter, speculation=method, draft_model=drafter)
    assert console.last()["drafted"] > 0
    assert_same(drafted, reply(console, f"merged-{model}"))


@long
def test_peft_on_a_vision_model_and_its_tower(console, tiny, own_models):
    factors = lora.random_factors(tiny / "vision", rf"{lora.PROJECTIONS}|vision.*(qkv|fc\d)")
    assert any("merger" in layer for layer in factors)
    lora.write_merged(own_models / "merged-vision", tiny / "vision", factors, 2.0)
    lora.write_peft(own_models / "for-vision", factors, is_vision=True)
    prompt = user([image("red"), {"type": "text", "text": "What?"}])
    adapted = reloaded(console, "vision", prompt, adapter="for-vision")
    assert_same(adapted, reply(console, "merged-vision", prompt))


@long
def test_compare_measures_it_and_diagnose_finds_it(tiny, own_models, tmp_path, factors):
    file = write_workload(tmp_path, {"prompt": prose(40), "max_tokens": 12})
    options = ["--model-dir", own_models, "--workload", file]
    sides = [*variants("default", "adapter=org/peft"), "--repeats", 1]
    quality = trial(tmp_path / "home", tiny, "compare", *options, *sides)["variants"][1]["quality"]
    (direct,) = direct_kl(tiny / "text", 12, [prose(40)], own_models / "merged")
    assert quality["kl_mean"] == pytest.approx(direct["kl_mean"], rel=0.02)
    bad = ["--symptom", "quality", "--good", "default", "--bad", "adapter=org/mlx,max_concurrent=2"]
    report = trial(tmp_path / "home", tiny, "diagnose", *options, *bad)
    assert report["culprit"] == {"adapter": "org/mlx"}


@long
@pytest.mark.parametrize("name", ["gemma4", "qwen3.5-moe", "nemotron-h"])
def test_architectures_that_verify_drafts_in_their_own_way(
    console, architectures, own_models, name
):
    factors = lora.random_factors(architectures / name)
    shutil.copytree(architectures / name, own_models / name)
    lora.write_merged(own_models / f"merged-{name}", architectures / name, factors, 0.5)
    adapter = lora.write_mlx(own_models / f"for-{name}", factors, 0.5).name
    drafted = reloaded(console, name, adapter=adapter, speculation="lookup")
    assert console.last()["drafted"] > 0
    assert_same(drafted, reply(console, f"merged-{name}"))
