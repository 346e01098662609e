"""The KL divergence of a variant from its baseline, on the real engine."""

import asyncio
import json
import shutil

import pytest

from mlx_console.backend.home import Home
from mlx_console.backend.lab import questions
from mlx_console.backend.lab.running.bench import TrialBench
from mlx_console.backend.lab.running.quality import MOST_TOKENS, CannotScore, QualityMeter
from mlx_console.backend.lab.variants import with_model
from mlx_console.backend.lab.workloads.workload import Workload, expand
from mlx_console.backend.settings.saved import DEFAULTS
from mlx_console.backend.workspace import Workspace
from support import script
from support.lab import add_fake, direct_kl, trial, variants, write_workload
from support.running import command, prose


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


def compared(home, folder, model, entries, *specs):
    file = write_workload(home.parent, *entries)
    options = ["--workload", file, *variants("default", *specs), "--repeats", 1]
    return trial(home, folder, "compare", *options, model=model)


@pytest.mark.long
def test_another_checkpoint_agrees_with_a_direct_calculation(home, tiny):
    prompts = [prose(40), prose(90, seed=1)]
    entries = [{"prompt": prompt, "max_tokens": 12} for prompt in prompts]
    baseline, other = compared(home, tiny, "text", entries, "model=other")["variants"]
    (direct,) = direct_kl(tiny / "text", 12, prompts, tiny / "other")
    assert {name: other["quality"][name] for name in direct} == pytest.approx(direct, rel=0.02)
    assert other["quality"]["noise_kl"] < 1e-7 < other["quality"]["kl_mean"]
    assert [position for position, _ in other["quality"]["by_position"]] == list(range(1, 13))
    assert "quality" not in baseline and list((home / "trials").iterdir()) == []


@pytest.mark.long
def test_on_smollm_fewer_bits_diverge_more(home, public):
    prompts = ["Write a short poem about the sea.", "Explain what a hash table is."]
    entries = [{"prompt": prompt, "max_tokens": 16} for prompt in prompts]
    specs = ["default", "weight_bits=8", "weight_bits=4", "weight_bits=3"]
    report = compared(home, public, "smollm", entries, *specs)
    same, *quantized = (side["quality"] for side in report["variants"][1:])
    assert same["kl_mean"] <= same["noise_kl"] < 1e-6 and same["top_agreement"] == 1
    assert 1e-4 < quantized[0]["kl_mean"] < quantized[1]["kl_mean"] < quantized[2]["kl_mean"]
    assert "no more than noise" in report["summary"] and "little evidence" in report["summary"]


def qualities(home, folders, model, entries, *sides):
    """Each side's quality against the defaults, or why it has none."""
    bench = TrialBench(Workspace(Home(home), folders), model)
    items = [item for entry in entries for item in expand("item", entry)]
    meter = QualityMeter(bench, Workload("", items, []))

    async def quality(settings):
        try:
            return meter.quality_of(await bench.run(settings, meter.score))
        except CannotScore as failure:
            return failure.reason

    async def run():
        async with bench.reserved():
            await bench.run(DEFAULTS, meter.record)
            return [await quality(settings) for settings in sides]

    return asyncio.run(run())


@pytest.mark.long
@pytest.mark.parametrize("model", ["text", "hybrid"])
def test_kv_bits_show_and_what_only_chooses_tokens_does_not(home, tiny, model):
    entries = [{"prompt": prose(300), "max_tokens": 24}]
    changes = [{"kv_bits": 8}, {"kv_bits": 2}]
    changes += [{"speculation": "lookup", "repetition_penalty": 2, "prefix_cache": False}]
    fine, coarse, exact = qualities(home, [tiny], model, entries, *map(DEFAULTS.changed, changes))
    assert exact.kl_mean < 1e-8 < fine.kl_mean < coarse.kl_mean / 10
    assert {fine.tokens, coarse.tokens, exact.tokens} == {24}


@pytest.mark.long
def test_a_reply_with_a_form_or_a_stop_and_many_long_ones(home, tiny):
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "boolean"}}}
    entries = [{"prompt": "a", "response_format": schema}, {"prompt": "b", "stop": list("OZq")}]
    entries += [{"prompt": prose(20, seed), "max_tokens": 400} for seed in range(40)]
    (same,) = qualities(home, [tiny], "text", entries, DEFAULTS)
    assert (same.replies, same.size) == (16, "noise")
    assert MOST_TOKENS / 2 < same.tokens <= MOST_TOKENS


@pytest.mark.long
def test_another_vocabulary_or_a_server_has_no_quality(home, tiny, tmp_path):
    swapped = shutil.copytree(tiny / "text", tmp_path / "own/swapped") / "tokenizer.json"
    tokenizer = json.loads(swapped.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    letters = [token for token in vocabulary if len(token) == 1]
    vocabulary.update(zip(letters, [vocabulary[token] for token in letters][::-1], strict=True))
    swapped.write_text(json.dumps(tokenizer))
    add_fake(home, "fake")
    sides = [with_model(DEFAULTS, name) for name in ("agent", "swapped")]
    sides.append(DEFAULTS.changed({"engine": "fake"}))
    larger, same_size, server = qualities(home, [tiny, tmp_path / "own"], "text", ["hi"], *sides)
    assert "vocabulary is not the baseline's" in larger and "vocabulary" in same_size
    assert server == "The engine fake gives no logits."


@pytest.mark.long
def test_a_prompt_that_opens_reasoning_is_no_other_vocabulary(home, tiny):
    forced = DEFAULTS.changed({"thinking": "forced"})
    (quality,) = qualities(home, [tiny], "agent", [script.THINK], forced)
    assert quality.size == "large"


@pytest.mark.long
def test_a_group_is_scored_as_one_process_is(home, splittable):
    command(home, "machine", "add", "second", "--local")
    model, entries = min(splittable.glob("*llama*")).name, [{"prompt": "hi", "max_tokens": 8}]
    ranks = DEFAULTS.changed({"machines": ["second"]})
    (quality,) = qualities(home, [splittable], model, entries, ranks)
    assert not isinstance(quality, str), quality
    assert quality.tokens and quality.size == "noise"


@pytest.mark.long
def test_tool_calls_are_checked_and_compared(home, tiny):
    def asking(city):
        tool = script.TOOL | {"parameters": {"type": "object", "properties": {"city": city}}}
        return {"prompt": script.WEATHER, "tools": [{"type": "function", "function": tool}]}

    add_fake(home, "fake")
    entries = [asking({"type": "string"}), asking({"type": "string", "maxLength": 3})]
    report = compared(home, tiny, "agent", entries, "default", "engine=fake")
    _, same, silent = report["variants"]
    assert (same["output"]["valid_call_share"], same["output"]["call_agreement"]) == (0.5, 1)
    assert (silent["output"]["call_agreement"], silent["quality"]) == (0, None)
    assert "50% of its tool calls are valid" in report["summary"]


@pytest.mark.long
def test_diagnose_finds_the_setting_that_lowers_the_quality(home, tiny, tmp_path):
    file = write_workload(tmp_path, {"prompt": prose(200), "max_tokens": 16})
    options = ["--workload", file, "--symptom", "quality", "--good", "default", "--bad"]
    report = trial(home, tiny, "diagnose", *options, "kv_bits=2,speculation=lookup")
    assert report["culprit"] == {"kv_bits": 2} and report["quality"]["kl_mean"] > 1e-4
    harmless = trial(home, tiny, "diagnose", *options, "speculation=lookup")
    assert harmless["outcome"] == "not_reproduced" and "than noise" in harmless["conclusion"]


def test_the_question_about_4_bits_finds_something_to_compare(home, tiny, tmp_path):
    small = shutil.copytree(tiny / "text", tmp_path / "own/small")
    config = json.loads((small / "config.json").read_text())
    (small / "config.json").write_text(json.dumps(config | {"quantization": {"bits": 4}}))

    def sides(model, *folders):
        workspace = Workspace(Home(home), list(folders))
        return questions.variants_for("bits", workspace, workspace.catalog.get(model))

    assert sides("text", tiny) == [{"weight_bits": None}, {"weight_bits": 4}]
    assert sides("small", small.parent) == [{"model": ""}, {"model": "small"}]
    assert {"model": "small"} in sides("small", small.parent, tiny / "text")
    assert {"model": "text"} in sides("small", small.parent, tiny / "text")
