"""Like is compared with like. Traffic is simulated, since a test cannot rest on the clock."""

import math
import random

import pytest

from mlx_console.backend.notices import evidence
from mlx_console.backend.notices.traffic import Sample
from mlx_console.backend.store.tables import Run

GB = 10**9
LOADED = 20 * GB
KV_BYTES = 100_000


def served(
    chance, run_id, *, lengths, at_once=1, loops=0.0, slower=1, more=lambda tokens: 0, **own
):
    """25 requests to a large model, which is slower and takes more on long prompts and in company."""
    samples, history = [], 0
    for number in range(25):
        tokens = int(math.exp(chance.uniform(*map(math.log, lengths))))
        written, noise = chance.randrange(20, 400), chance.lognormvariate(0, 0.1)
        history += tokens + written
        added = KV_BYTES * (min(history, 80_000) + 2 * at_once * tokens * chance.uniform(0.8, 1))
        figures = {
            "id": 100 * run_id + number,
            "run_id": run_id,
            "prompt": f"{run_id} {number}",
            "tokens": tokens,
            "cached": 0,
            "written": written,
            "was_cut": False,
            "prefill_seconds": 0.1 + noise * at_once * tokens * (1 + tokens / 30_000) / 1000,
            "decode_seconds": noise * slower * at_once**0.7 * written * (1 + tokens / 30_000) / 60,
            "drafted_share": None,
            "has_images": False,
            "parameters": {"temperature": 0},
            "peak_bytes": int(LOADED + added + more(tokens)),
            "company": at_once - 1,
            "batch_tokens": at_once * (tokens + written),
            "history": history,
            "has_whole_history": True,
            "is_faulty": chance.random() < loops,
            "miss_cause": None,
        }
        samples.append(Sample(**figures | own))
    return samples


def worse(before, after, more_loaded=0, change="engine"):
    runs = {
        number: Run(id=number, loaded_bytes=size, facts={"weights": {}})
        for number, size in ((1, LOADED), (2, LOADED + more_loaded))
    }
    contrast = evidence.Contrast(before, after, {change: ("A", "B")}, runs)
    verdicts = {kind: judge(contrast) for kind, judge in evidence.JUDGES.items()}
    return {kind: found.worse for kind, found in verdicts.items() if found and found.worse}


def test_a_harmless_change_is_not_blamed_for_other_traffic():
    chance = random.Random(0)
    ranges = [(20, 200), (100, 3000), (2000, 20_000), (30_000, 120_000), (20, 120_000)]
    for _ in range(300):
        sides = [
            served(chance, run, lengths=chance.choice(ranges), at_once=chance.choice((1, 1, 2, 4)))
            for run in (1, 2)
        ]
        assert worse(*sides) == {}


@pytest.mark.parametrize(
    ("kind", "fault", "more_loaded"),
    [
        ("memory", {"more": lambda tokens: 350e6}, 350e6),
        ("memory", {"more": lambda tokens: 10 * GB * (tokens > 3000)}, 0),
        ("speed", {"slower": 2}, 0),
        ("loops", {"loops": 0.6}, 0),
    ],
)
def test_a_fault_is_found_in_25_varied_requests(kind, fault, more_loaded):
    chance, found = random.Random(0), []
    for _ in range(40):
        before = served(chance, 1, lengths=(200, 20_000))
        found.append(worse(before, served(chance, 2, lengths=(200, 20_000), **fault), more_loaded))
    assert sum(list(one) == [kind] for one in found) >= 36


def test_loops_that_the_traffic_brings_are_not_blamed_on_a_change():
    chance = random.Random(0)
    before = served(chance, 1, lengths=(200, 400))

    def looping(**traffic):
        return served(chance, 2, **{"lengths": (200, 400), "loops": 0.8} | traffic)

    assert "loops" in worse(before, looping())
    assert worse(before, looping(lengths=(20_000, 40_000))) == {}
    assert worse(before, looping(parameters={"temperature": 2})) == {}
    assert worse(before, looping(prompt="the same one, sent again")) == {}
    assert worse(before, looping(), change="prefill_step_size") == {}
    assert "loops" in worse(before, looping(parameters={"temperature": 2}), change="temperature")
    cut_short = served(chance, 1, lengths=(200, 400), was_cut=True, written=8)
    assert "loops" not in worse(cut_short, looping())
