"""The search for a culprit. Faults that no real setting has come from a scripted bench."""

import asyncio
import random
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_console.backend.catalog.checkpoint import Model
from mlx_console.backend.lab import variants
from mlx_console.backend.lab.plans.diagnose import search
from mlx_console.backend.lab.plans.diagnose.diagnosis import Diagnosis
from mlx_console.backend.lab.running.answers import Answer
from mlx_console.backend.lab.running.measures import Pass
from mlx_console.backend.lab.workloads.workload import Workload, expand
from mlx_console.backend.settings.saved import DEFAULTS
from mlx_console.web import languages, rendering, templating
from support.lab import add_fake, as_json, trial, write_workload
from support.running import command, until, user

CHANGES = {"kv_bits": 4, "speculation": "lookup", "max_concurrent": 2, "prefill_step_size": 64}
WORKLOAD = Workload("one prompt", expand("item 1", "hello"), [])


class ScriptedBench:
    """`loops(settings, warm, chance)` decides each reply."""

    def __init__(self, loops, seed=0):
        self.loops, self.chance = loops, random.Random(seed)
        self.say = self.announce = self.count = lambda step: None
        self.model = Model("text", Path("text"), "folder")
        catalog = SimpleNamespace(usable=lambda name: self.model, scan_if_stale=list)
        self.workspace = SimpleNamespace(catalog=catalog)

    def align(self, sides):
        pass

    async def run(self, settings, work):
        asked = set()

        async def ask(item, seed, stop_loops):
            warm = item.name in asked and settings.prefix_cache
            asked.add(item.name)
            fault = self.loops(settings, warm, self.chance.random())
            if fault == "silence":
                return Answer("")
            return Answer("Hi.", findings=["loop"] if fault else [])

        async def clear_cache():
            asked.clear()

        return await work(SimpleNamespace(ask=ask, clear_cache=clear_cache))


def result_of(loops, seed=0):
    return asyncio.run(
        Diagnosis(ScriptedBench(loops, seed), WORKLOAD, "output", DEFAULTS.changed(CHANGES)).run()
    )


def diagnose(loops):
    return as_json(result_of(loops))


def test_one_setting():
    report = diagnose(lambda s, warm, chance: s.kv_bits)
    assert (report["culprit"], report["fix"]) == ({"kv_bits": 4}, {"kv_bits": None})
    assert report["conclusion"] == (
        "The cause is kv_bits=4. With kv_bits=4, 8 of 8 replies are bad, against 0 of 8 with "
        "everything optional off. The commonest fault is a loop. The other 3 changes do not bring it on."
    )


def test_an_empty_reply_is_bad_output():
    report = diagnose(lambda s, warm, chance: s.kv_bits and "silence")
    assert "The commonest fault is an empty reply." in report["conclusion"]


def test_a_pair_that_fails_only_together():
    report = diagnose(lambda s, warm, chance: s.speculation == "lookup" and s.max_concurrent == 2)
    assert report["culprit"] == {"speculation": "lookup", "max_concurrent": 2}
    assert "together" in report["conclusion"]


def test_an_option_is_named_without_the_default_that_it_hangs_on():
    report = diagnose(lambda s, warm, chance: s.prefix_cache and s.ssd_cache)
    assert (report["culprit"], report["fix"]) == ({"ssd_cache": True}, {"ssd_cache": False})


@pytest.mark.parametrize(
    "change", [{"repetition_penalty": 0.3}, {"thinking": "on"}, {"max_tokens": 2}]
)
def test_a_reply_setting(change):
    bench = ScriptedBench(lambda s, warm, chance: change.items() <= s.model_dump().items())
    bad = DEFAULTS.changed(CHANGES | change)
    assert asyncio.run(Diagnosis(bench, WORKLOAD, "output", bad).run()).culprit == change


def test_the_weights_are_named_among_other_changes():
    bench = ScriptedBench(lambda s, warm, chance: s.model == "text-2bit")
    bad = variants.parse("model=text-2bit,kv_bits=4,top_k=3", None, "text")
    report = as_json(asyncio.run(Diagnosis(bench, WORKLOAD, "output", bad, good=DEFAULTS).run()))
    assert (report["culprit"], report["fix"]) == ({"model": "text-2bit"}, {"model": "text"})


def test_another_conversion_is_tried_where_no_setting_is_the_cause():
    bench = ScriptedBench(lambda s, warm, chance: variants.model_of(s, "text") == "text")
    bench.workspace.catalog.scan_if_stale = lambda: [Model("text-8bit", Path("other"), "folder")]
    report = as_json(asyncio.run(Diagnosis(bench, WORKLOAD, "output", DEFAULTS).run()))
    assert report["culprit"] == {"model": "text"}
    assert (
        "With text, 8 of 8 replies are bad, against 0 of 8 with text-8bit." in report["conclusion"]
    )


@pytest.mark.long
def test_the_penalty_that_makes_smollm_repeat_its_prompt(console):
    console.set("smollm", repetition_penalty=0.3)
    try:
        messages = [{"role": "system", "content": "Be brief."}, *user("Name two colours.")]
        console.chat("smollm", messages, max_tokens=12)
    finally:
        console.set("smollm", repetition_penalty=None)
    path = console.http.post(f"/requests/{console.last()['id']}/diagnose").headers["location"]
    until(lambda: console.http.get(f"{path}/report.json").is_success, timeout=500)
    assert console.http.get(f"{path}/report.json").json()["culprit"] == {"repetition_penalty": 0.3}
    console.do("unload", "smollm")


def test_two_causes_are_both_fixed():
    report = diagnose(lambda s, warm, chance: s.kv_bits or s.prefill_step_size == 64)
    assert report["fix"].keys() == {"kv_bits", "prefill_step_size"}


def test_a_fault_that_needs_a_warm_cache():
    report = diagnose(lambda s, warm, chance: warm and s.kv_bits)
    assert report["culprit"] == {"kv_bits": 4, "prefix_cache": True}
    assert "only from a warm cache" in report["conclusion"]


@pytest.mark.parametrize(
    ("loops", "chinese"),
    [
        (lambda s, warm, chance: s.kv_bits, "8 条回复中有 8 条异常"),
        (lambda s, warm, chance: warm and s.kv_bits, "问题仅在缓存命中时出现。"),
        (lambda s, warm, chance: s.kv_bits or s.prefill_step_size == 64, "=64 也会引起此问题。"),
        (lambda s, warm, chance: False, "24 条回复均无异常。"),
    ],
)
def test_a_conclusion_is_worded_in_the_readers_language(loops, chinese):
    words = rendering.environment(languages.CHINESE).get_template("reports/diagnosis_words.html")
    conclusion = templating.line(words.module.conclusion(result_of(loops)))
    assert chinese in conclusion and not re.search("[a-z]+ [a-z]+", conclusion)


def test_a_step_names_the_persons_changes_and_counts_the_defaults():
    bench, steps = ScriptedBench(lambda s, warm, chance: s.kv_bits), []
    bench.say = steps.append
    asyncio.run(Diagnosis(bench, WORKLOAD, "output", DEFAULTS.changed({"kv_bits": 4})).run())
    assert any("With 4 of the defaults" in step for step in steps) and "w8a8" not in str(steps)


def test_a_long_step_counts_its_replies():
    bench, counts = ScriptedBench(lambda s, warm, chance: True), []
    bench.count = counts.append
    asyncio.run(Diagnosis(bench, WORKLOAD, "output", DEFAULTS).run())
    assert counts[3] == "Replies so far: 3. Bad ones: 3."


def test_a_fault_in_one_reply_of_three_is_found_whatever_the_luck():
    found = [
        result_of(lambda s, warm, chance: s.max_concurrent == 2 and chance < 1 / 3, seed)
        for seed in range(100)
    ]
    assert sum(result.culprit == {"max_concurrent": 2} for result in found) >= 97


@pytest.mark.parametrize(
    ("loops", "words"),
    [
        (lambda s, warm, chance: False, "Could not reproduce"),
        (lambda s, warm, chance: True, "also fails with everything optional off"),
        (lambda s, warm, chance: chance < 0.4, "also fails with everything optional off"),
    ],
)
def test_no_culprit_is_an_honest_answer(loops, words):
    report = diagnose(loops)
    assert report["culprit"] is None and words in report["conclusion"]


@settings(derandomize=True)
@given(
    st.integers(1, 12).flatmap(
        lambda n: st.tuples(st.just(n), st.sets(st.integers(0, n - 1), min_size=1))
    )
)
def test_the_search_finds_exactly_the_needed_changes(case):
    count, needed = case

    async def shows(chosen):
        return needed <= set(chosen)

    assert set(asyncio.run(search.smallest(list(range(count)), shows))) == needed


@pytest.mark.long
def test_a_memory_step_at_the_fifth_of_eight_engines(tmp_path, tiny):
    home, names = tmp_path / "home", [f"v{number}" for number in range(1, 9)]
    for number, name in enumerate(names, 1):
        add_fake(home, name, f"hold={150 if number >= 5 else 10}", f"mark={tmp_path / name}")
    options = ["--workload", write_workload(tmp_path, "hello"), "--engines", ",".join(names)]
    report = trial(home, tiny, "diagnose", *options, "--symptom", "memory")
    assert (report["culprit"], report["fix"]) == ({"engine": "v5"}, {"engine": "v4"})
    assert sum((tmp_path / name).exists() for name in names) <= 5


@pytest.mark.long
def test_an_engine_that_cannot_start_is_stepped_over(tmp_path, tiny):
    home = tmp_path / "home"
    faults = {"a": [], "b": [], "c": ["crash"], "d": ["loop=3"], "e": ["loop=3"], "f": ["crash"]}
    for name, options in faults.items():
        add_fake(home, name, *options)
    file = write_workload(
        tmp_path, {"prompt": "Greet {name}.", "vars": {"name": ["Ling", "Mei", "Ana"]}}
    )
    report = trial(home, tiny, "diagnose", "--workload", file, "--engines", ",".join(faults))
    assert (report["culprit"], report["skipped"]) == ({"engine": "d"}, ["c"])


def test_engines_that_could_not_be_tried_are_named_when_nothing_is_found(tmp_path, tiny):
    home = tmp_path / "home"
    for name, options in {"a": [], "b": [], "c": ["crash"]}.items():
        add_fake(home, name, *options)
    options = ["--workload", write_workload(tmp_path, {"prompt": "Hi", "expects": "x"})]
    report = trial(home, tiny, "diagnose", *options, "--engines", "a,b,c")
    assert (report["outcome"], report["skipped"]) == ("not_reproduced", ["c"])
    assert report["conclusion"].endswith("The engine c could not be tried.")
    assert report["workload"]["note"] == "Ignored in the workload: expects."
    assert "--model-dir" in report["command"]


def test_an_engine_with_no_token_counts_is_not_taken_for_slow(tmp_path, tiny):
    home = tmp_path / "home"
    for name, options in {"a": [], "b": ["uncounted"]}.items():
        add_fake(home, name, *options)
    options = ["--workload", write_workload(tmp_path, "Hi"), "--symptom", "speed"]
    report = trial(home, tiny, "diagnose", *options, "--engines", "a,b")
    assert report["culprit"] is None and "no token counts" in " ".join(report["steps"])


def test_less_speed():
    class SlowedBench(ScriptedBench):
        async def run(self, settings, work):
            rate = (60 if settings.prefill_step_size == 64 else 100) * self.chance.gauss(1, 0.02)
            return Pass([], [], [], [], {"prefill_rate": rate, "decode_rate": 20}, [], None)

    plan = Diagnosis(SlowedBench(None), WORKLOAD, "speed", DEFAULTS.changed(CHANGES))
    report = as_json(asyncio.run(plan.run()))
    assert report["culprit"] == {"prefill_step_size": 64}
    assert re.search(r"Prefill is \S+ tok/s with prefill_step_size=64", report["conclusion"])


def test_a_request_whose_body_was_not_stored_is_refused(start, tiny):
    console = start()
    add_fake(console.home, "fake")
    console.set(store_bodies=False)
    console.set("text", engine="fake")
    console.chat("text")
    done = command(
        console.home, "diagnose", "--model", "text", "--model-dir", tiny, "--request", 1, status=2
    )
    assert "its body was not stored" in done.stderr
    assert "its body was not stored" in console.http.post("/requests/1/replay").text
