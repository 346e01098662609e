"""A prompt's own logprobs are those of one plain pass, however the loop came to compute it."""

import mlx.core as mx
import pytest

from mlx_console.backend import wire
from mlx_console.backend.wire.costs import Costs, KvCosts, Rates
from mlx_console.backend.wire.memory import Allowance, Pause
from mlx_console.backend.worker.engine import prompt_scores
from support import architectures as tiny_architectures
from support.checkpoints import decoder, tokenizer
from support.direct_logprobs import Direct
from support.running import prose
from support.stepped import Stepped

pytestmark = pytest.mark.usefixtures("own_engine")

COSTS = Costs(KvCosts(100, 0, 100, 1, False, 0, 0), Rates(0, 0, 0, 0, 0, 0), True, True, 0, 10**9)
AMPLE = Allowance(10**12, COSTS, 10**12, 10**5, 10**6)
IDS = tokenizer().encode(prose(200))
long = pytest.mark.long


def scored(number, ids=IDS, max_tokens=1):
    sampling = wire.Sampling(logprobs=True, top_logprobs=2)
    return wire.Generate(number, "", ids, max_tokens, sampling, scores_prompt=True)


def rows_of(worker, number):
    rows = []
    for event in worker.events_of(number, wire.PromptScored):
        assert event.start == len(rows)
        rows += event.logprobs
    return rows[1:]


def own_scores(worker, number):
    return [row[0].logprob for row in rows_of(worker, number)]


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("text", {}),
        pytest.param("hybrid", {}, marks=long),
        pytest.param("vision", {"prefix_cache": False}, marks=long),
        pytest.param("text", {"kv_bits": 8, "kv_start": 0}, marks=long),
        pytest.param("damped", {"speculation": "dflash", "draft_model": "dflash"}, marks=long),
        pytest.param("damped-hybrid", {"speculation": "mtp", "draft_model": "mtp"}, marks=long),
    ],
)
def test_in_steps_after_a_cached_start_and_across_preemptions(tmp_path, tiny, model, settings):
    worker = Stepped(tmp_path, tiny, model, prefill_step_size=32, **settings)
    worker.engine.follow(AMPLE)
    worker.take(wire.Generate(1, "", IDS[:150], 0))
    worker.finish()
    worker.take(scored(2, max_tokens=0))
    sequence = worker.take(scored(3, max_tokens=12))
    worker.run_until(lambda: sequence.computed_tokens >= 64)
    if settings.get("speculation") != "dflash":  # which has the prompt computed in one piece
        worker.engine.follow(Pause())
        worker.run_until(lambda: sequence.prompt.scored_tokens)
    worker.run_until(lambda: len(sequence.reply_ids) >= 3)
    worker.engine.follow(Pause())
    worker.run_until(lambda: sequence.prompt.written)
    assert [summary.failure for summary in worker.finish().values()] == [None] * 3

    direct = Direct(tiny / model)
    tolerance = 0.02 if "kv_bits" in settings else 1e-3
    best = mx.sort(direct.table(IDS)[:-1])[:, -1].tolist()
    for number in (2, 3):
        assert own_scores(worker, number) == pytest.approx(direct.of(IDS), abs=tolerance)
        likeliest = [row[1].logprob for row in rows_of(worker, number)]
        assert likeliest == pytest.approx(best, abs=tolerance)
    assert [len(worker.events_of(number, wire.Decoded)) for number in (1, 2, 3)] == [0, 0, 12]


@long
@pytest.mark.parametrize("name", tiny_architectures.configs())
def test_on_each_architecture(tmp_path, architectures, name):
    worker = Stepped(tmp_path, architectures, name, prefill_step_size=64)
    worker.take(scored(1))
    worker.finish()
    assert own_scores(worker, 1) == pytest.approx(Direct(architectures / name).of(IDS), abs=2e-3)


def test_a_prompt_that_cannot_be_computed_in_steps(tmp_path, tiny, monkeypatch):
    from mlx_vlm.generate import ar

    monkeypatch.setattr(ar, "_chunked_prefill_enabled", lambda *arguments, **options: False)
    worker = Stepped(tmp_path, tiny, "text")
    worker.take(scored(1, max_tokens=3))
    assert worker.finish()[1].finish_reason == "length"
    assert own_scores(worker, 1) == pytest.approx(Direct(tiny / "text").of(IDS), abs=1e-3)
    monkeypatch.setattr(prompt_scores, "MOST_UNSPLIT_BYTES", 100_000)
    worker.take(scored(2))
    assert "computes a prompt in one piece" in worker.finish()[2].failure.message


@long
def test_the_logits_of_a_large_vocabulary_stay_within_a_step_and_the_ceiling(tmp_path, monkeypatch):
    monkeypatch.setattr(prompt_scores, "MOST_STEP_BYTES", 60_000_000)
    size = 20_000
    config = decoder(1, model_type="llama", vocab_size=size, hidden_size=64)
    tiny_architectures.write(tmp_path / "models/large", config, writes=mx.ones(size))
    worker = Stepped(tmp_path / "home", tmp_path / "models", "large")
    ids = list(range(100, 900))

    def peak_of(number):
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        worker.take(scored(number, ids))
        assert worker.finish()[number].failure is None
        return mx.get_peak_memory() - before

    assert peak_of(1) < prompt_scores.MOST_STEP_BYTES < 4 * size * len(ids)
    ceiling = worker.engine._limits.gauge.held() + 20_000_000
    worker.engine.follow(Allowance(ceiling, COSTS, ceiling, 10**5, 10**6))
    assert peak_of(2) < 20_000_000
    assert own_scores(worker, 2) == pytest.approx(own_scores(worker, 1), abs=1e-3)
