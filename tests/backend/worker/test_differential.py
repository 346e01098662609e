"""A reply is the same whatever runs beside it and whatever is cached, under any mix of options."""

import os
import random
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from support import differential
from support.differential import Setup
from support.running import Running

SEED = int(os.environ.get("DIFFERENTIAL_SEED", 0))
SHORT = [
    Setup("hybrid", "uniform", step=50),
    Setup("qwen3.5-moe", "turboquant"),
    Setup("damped", "turboquant", "lookup", step=50),
    Setup("damped-hybrid", "uniform", "mtp", "mtp", 16),
    Setup("vision", "plain", "lookup", step=16),
    Setup("gemma4", "uniform", step=50),
]
# A drafted reply has no logprobs to compare. On an undamped model, its text shows a small fault too.
UNDAMPED = [
    ("text", "dflash", "dflash"),
    ("hybrid", "dflash", "dflash-hybrid"),
    ("hybrid", "mtp", "mtp"),
]
LONG = [
    *differential.setups(SEED, 84),
    *(Setup(model, kv, *method, 50) for model, *method in UNDAMPED for kv in differential.KV),
]
ROUNDS, ROWS = 3, 8


def calm_attention(file):
    """Gemma 4 leaves the scale of its scores to learned weights. Unscaled, one rounding moves 0.2 nats."""
    weights = load_file(file)
    weights |= {name: array / 8 for name, array in weights.items() if "q_norm" in name}
    save_file(weights, file, {"format": "mlx"})


@pytest.fixture(scope="module")
def console(tmp_path_factory, tiny, architectures):
    folder = tmp_path_factory.mktemp("differential")
    models = shutil.copytree(architectures, folder / "models")
    for file in models.glob("gemma4*/model.safetensors"):
        calm_attention(file)
    console = Running(folder / "home", "--model-dir", tiny, "--model-dir", models)
    yield console
    console.stop()


def play(console, setup, seed, rounds):
    chance, faults, logged = random.Random(f"{seed} {setup}"), [], []
    setup.load(console)
    for number in range(rounds):
        speculates = setup.speculation != "off" and number < 2
        found, rows = differential.play_round(console, setup, chance, ROWS, speculates)
        faults += found
        logged += rows
    console.do("unload", setup.model)
    assert not faults, "\n".join(faults)
    return logged


@pytest.mark.parametrize("setup", SHORT, ids=str)
def test_a_reply_in_company_is_the_lone_reply(console, setup):
    logged = play(console, setup, 0, rounds=2)
    assert any(row["cached_tokens"] for row in logged)
    assert any(row["drafted"] for row in logged) == (setup.speculation != "off")


@pytest.mark.parametrize("model", ["nemotron-h", "lfm2"])
def test_a_model_that_cannot_draft_on_quantized_kv_answers_without(console, model):
    logged = play(console, Setup(model, "uniform", "lookup"), 0, rounds=1)
    assert {row["drafted"] for row in logged} == {None}
    assert "cannot run with a quantized KV" in console.runs(model)[0]["notes"]["speculation"]


@pytest.mark.long
@pytest.mark.parametrize("number", range(len(LONG)), ids=lambda n: f"{n}-{LONG[n]}")
def test_two_thousand_replies(console, number):
    play(console, LONG[number], (SEED, number), ROUNDS)
