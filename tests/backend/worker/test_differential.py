"""A reply is the same whatever runs beside it and whatever is cached, under any mix of options."""

import os
import random

import pytest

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
    Setup("gemma4", "uniform", "lookup", step=50),
]
LONG = list(differential.setups(SEED, 84))
ROUNDS, ROWS = 3, 8


@pytest.fixture(scope="module")
def console(tmp_path_factory, tiny, architectures):
    home = tmp_path_factory.mktemp("differential") / "home"
    console = Running(home, "--model-dir", tiny, "--model-dir", architectures)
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


@pytest.mark.long
@pytest.mark.parametrize("number", range(len(LONG)), ids=lambda n: f"{n}-{LONG[n]}")
def test_two_thousand_replies(console, number):
    play(console, LONG[number], (SEED, number), ROUNDS)
