"""A model as several ranks on this machine, on the real engine."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from mlx_console.backend.home import PROJECT
from mlx_console.backend.machines.registry import THIS_MACHINE
from mlx_console.backend.portable.bounds import memory_of
from support import hostile
from support.running import (
    Running,
    command,
    gone,
    logprobs_of,
    processes_of,
    prose,
    text_of,
    until,
    user,
)

TWO, FOUR = ["second"], ["second", "third", "fourth"]
GREEDY = {"temperature": 0, "logprobs": True, "max_tokens": 12}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
long = pytest.mark.long


@pytest.fixture(scope="module")
def console(tmp_path_factory, tiny, splittable, public, own_models):
    home = tmp_path_factory.mktemp("groups") / "home"
    for name in FOUR:
        command(home, "machine", "add", name, "--local")
    folders = [
        word for one in (tiny, splittable, public, own_models) for word in ("--model-dir", one)
    ]
    console = Running(home, *folders, forked=True)
    yield console
    console.stop()


@pytest.fixture
def pair(console):
    """`qwen3` is loaded as two ranks."""
    console.set("qwen3", machines=TWO)
    console.do("load", "qwen3")
    return console


def pids_of(console, model="qwen3"):
    return [rank["pid"] for rank in console.model(model)["ranks"]]


@pytest.mark.parametrize(
    ("model", "machines"),
    [
        ("llama", TWO),
        pytest.param("gpt-oss", FOUR, marks=long),
        pytest.param("llama", FOUR, marks=long),
        pytest.param("qwen3", TWO, marks=long),
        pytest.param("qwen3", FOUR, marks=long),
        pytest.param("gpt-oss", TWO, marks=long),
        pytest.param("glm4-moe", TWO, marks=long),
        pytest.param("glm4-moe", FOUR, marks=long),
    ],
)
def test_ranks_write_what_one_process_does(console, model, machines):
    console.set(model, machines=[])
    prompt = prose(300)  # more than one prefill step
    alone = console.chat(model, prompt, **GREEDY)
    assert console.model(model)["ranks"] == []
    console.reload(model, machines=machines)
    together, pids = console.chat(model, prompt, **GREEDY), pids_of(console, model)
    assert [rank["machine"] for rank in console.model(model)["ranks"]][1:] == machines
    assert text_of(together) == text_of(alone)
    assert logprobs_of(together) == pytest.approx(logprobs_of(alone), abs=1e-4)
    console.do("unload", model)
    assert len(set(pids)) == len(machines) + 1 and all(map(gone, pids))


@long
def test_each_of_two_ranks_holds_less_than_one_process(console, own_models):
    building = [sys.executable, "-m", "support.splittable", own_models, "large"]
    subprocess.run(building, cwd=PROJECT / "tests", check=True)
    alone = text_of(console.chat("large", **GREEDY))
    whole = console.model("large")["memory_bytes"]
    console.reload("large", machines=TWO)
    assert text_of(console.chat("large", **GREEDY)) == alone
    shares = [rank["memory_bytes"] / whole for rank in console.model("large")["ranks"]]
    assert len(shares) == 2 and max(shares) < 0.8
    console.do("unload", "large")


@long
def test_quantized_weights_and_kv_are_split_too(console):
    options = {"weight_bits": 8, "weight_group_size": 32, "kv_bits": 8, "kv_group_size": 32}
    console.set("dated", **options)
    alone = console.chat("dated", **GREEDY)
    console.reload("dated", machines=TWO)
    assert logprobs_of(console.chat("dated", **GREEDY)) == pytest.approx(
        logprobs_of(alone), abs=0.01
    )
    assert console.settings("dated")["running"].items() >= options.items()
    console.do("unload", "dated")


@pytest.mark.long
def test_a_group_scores_a_prompt_as_it_scored_its_own_reply(pair):
    def complete(**fields):
        asked = {"model": "qwen3", "temperature": 0, "echo": True, "logprobs": 1}
        return pair.openai.completions.create(**asked, **fields).choices[0]

    written = complete(prompt="Once upon a time", max_tokens=30)
    scored = complete(prompt=written.text, max_tokens=0)
    expected = pytest.approx(written.logprobs.token_logprobs[1:], abs=0.01)
    assert scored.logprobs.token_logprobs[1:] == expected


@pytest.mark.long
def test_a_group_speaks_every_protocol_and_calls_tools(pair):
    said = text_of(pair.chat("qwen3", temperature=0))
    asked = {"model": "qwen3", "temperature": 0}
    assert (
        pair.openai.responses.create(**asked, input="hello", max_output_tokens=8).output_text
        == said
    )
    answer = pair.http.post(
        "/v1/messages", json=asked | {"messages": user("hello"), "max_tokens": 8}
    )
    assert answer.json()["content"][0]["text"] == said
    counted = pair.anthropic.messages.count_tokens(model="qwen3", messages=user("hello"))
    usage = answer.json()["usage"]
    assert counted.input_tokens == usage["input_tokens"] + usage["cache_read_input_tokens"]
    assert (
        len(pair.openai.completions.create(**asked, prompt="a", max_tokens=5).choices[0].text) == 5
    )

    tool = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
    called = pair.chat("qwen3", tools=[tool], tool_choice="required", max_tokens=200)
    call = called["choices"][0]["message"]["tool_calls"][0]["function"]
    assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "Oslo"})
    logged, (run,) = pair.last(), pair.runs("qwen3")[:1]
    assert logged["run_id"] == run["id"] and logged["stages"]["prefill"] > 0
    assert logged["cache_miss"] is None
    assert run["facts"]["group"]["backend"] == "ring"


@long
def test_the_loop_watch_stops_a_groups_reply(pair):
    pair.set("qwen3", stop_loops=True)
    grammar = 'root ::= ("The same thing again, and again. "){300}'
    answer = pair.chat("qwen3", grammar=grammar, max_tokens=5000)
    pair.set("qwen3", stop_loops=False)
    assert answer["choices"][0]["finish_reason"] == "repetition"


def test_clients_that_sample_leave_and_are_refused_do_not_break_the_group(pair):
    pids, sampled = pids_of(pair), {"temperature": 1, "min_p": 0.01, "max_tokens": 20}
    expected = text_of(pair.chat("qwen3", seed=5, **sampled))

    def leave(seed):
        pause = random.Random(seed).choice([0, 0.005, 0.03, 0.2])
        with pair.connect("qwen3", prose(40 * seed), stream=True, **sampled | {"max_tokens": 900}):
            time.sleep(pause)

    with ThreadPoolExecutor(6) as pool:
        staying = [pool.submit(pair.chat, "qwen3", seed=5, **sampled) for _ in range(2)]
        list(pool.map(leave, range(1, 25)))
    assert [text_of(one.result()) for one in staying] == [expected] * 2
    assert pair.post("qwen3", prose(17_000)).json()["error"]["code"] == "context_length_exceeded"
    assert pair.post("qwen3", "break the template").status_code == 400
    assert text_of(pair.chat("qwen3", seed=5, **sampled)) == expected
    assert pids_of(pair) == pids


@long
@pytest.mark.parametrize("model", ["qwen3", "text"], ids=["in a group", "in one process"])
def test_a_grammar_with_no_way_on_fails_its_own_request_alone(pair, model):
    endless = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"$ref": "#"}}}
    forms = {"grammar": 'root ::= "ab" rest\nrest ::= rest', "response_format": endless}
    with pair.stream(model, max_tokens=300, temperature=0) as events:
        next(events)
        for field, form in forms.items():
            refused = pair.post(model, temperature=0, **{field: form})
            assert refused.status_code == 400 and refused.json()["error"]["param"] == field
        assert list(events)[-1]["choices"][0]["finish_reason"] == "length"


@long
def test_all_ranks_give_up_a_costly_grammar_together(pair):
    pair.chat("qwen3")
    pids = pids_of(pair)
    for form in ({"grammar": hostile.AMBIGUOUS_GRAMMAR}, {"json_schema": hostile.chain(20_000)}):
        assert pair.post("qwen3", max_tokens=5000, **form).status_code == 400
    assert text_of(pair.chat("qwen3", grammar='root ::= "yes"')) == "yes"
    assert pids_of(pair) == pids


@long
def test_a_console_that_was_suspended_is_told_why_its_group_has_ended(pair):
    pids = pids_of(pair)
    pair.process.send_signal(signal.SIGSTOP)
    try:
        until(lambda: all(map(gone, pids)), 40)
    finally:
        pair.process.send_signal(signal.SIGCONT)
    assert "heard nothing from the console" in until(lambda: pair.model("qwen3")["error"])


def test_what_a_group_cannot_do_is_shown_as_off_with_the_reason(pair):
    view = pair.settings("qwen3")
    assert view["saved"]["w8a8"] != "off" and view["running"]["w8a8"] == "off"
    assert view["notes"]["w8a8"].startswith("Switched off on several machines: ")
    assert view["running"]["prefix_cache"] and view["running"]["ssd_cache"]
    assert view["running"]["machines"] == TWO and view["pending"] == []


def test_memory_is_shown_by_rank_and_forecast_for_each(pair):
    model = pair.model("qwen3")
    held = [rank["memory_bytes"] for rank in model["ranks"]]
    real = list(map(memory_of, pids_of(pair)))
    assert held == pytest.approx(real, rel=0.2)
    assert model["memory_bytes"] == pytest.approx(sum(held), rel=0.2)
    forecast = pair.api("GET", "forecast", model="qwen3", tokens=100)
    assert forecast["peak_bytes"] == pytest.approx(held[0], rel=0.25)
    for page in ("/", "/machines"):
        assert "rank 2 of 2" in pair.http.get(page).text
    assert "- on second" in command(pair.home, "status").stdout
    assert "One machine, or several?" in pair.http.get("/compare?model=qwen3").text


@pytest.mark.long
def test_ranks_hit_the_cache_in_ram_and_after_a_reload(pair):
    def ask(text):
        answer = pair.chat("qwen3", text, logprobs=True)
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"], logprobs_of(answer)

    text = prose(600, seed=30)
    cached, cold = ask(text)
    assert cached < 20
    cached, from_ram = ask(text)
    assert cached > 600 and from_ram == pytest.approx(cold, abs=1e-4)
    pair.do("reload", "qwen3")
    cached, from_ssd = ask(text)
    assert cached > 600 and from_ssd == pytest.approx(cold, abs=1e-4)

    # What one rank has lost, all compute again.
    pair.do("unload", "qwen3")
    lost = list(pair.home.glob("cache/*-1/rows-*.safetensors"))
    assert lost
    for file in lost:
        file.unlink()
    cached, again = ask(text)
    assert cached == 0 and again == pytest.approx(cold, abs=1e-4)


def test_ranks_accept_no_connections_and_show_no_secrets(pair):
    for pid in pids_of(pair):
        process = psutil.Process(pid)
        connections = process.net_connections()
        assert {(one.status, one.raddr.ip) for one in connections} == {("ESTABLISHED", "127.0.0.1")}
        for one in (process, process.parent()):
            assert not any("KEY" in name for name in one.environ().keys() - os.environ.keys())
            words = {word for word in one.cmdline() if not os.path.exists(word)}
            assert words <= {"-P", "serve", "keep", "here", THIS_MACHINE.name, *TWO}


def test_a_prompt_that_cannot_fit_is_refused_and_the_group_goes_on(pair):
    pids = pids_of(pair)
    pair.set(memory_limit_gb=(pair.model("qwen3")["memory_bytes"] + 40e6) / 1e9)
    refused = pair.post("qwen3", prose(16_000))
    pair.set(memory_limit_gb=None)
    assert "that fits in the memory limit" in refused.json()["error"]["message"]
    assert pair.post("qwen3").status_code == 200 and pids_of(pair) == pids


def test_a_machine_in_use_cannot_be_removed(pair):
    assert (
        "machines setting of" in command(pair.home, "machine", "remove", "second", status=2).stderr
    )
    for model in ("qwen3", "llama", "gpt-oss", "glm4-moe", "dated", "large"):
        pair.patch(model, machines=[])
    assert "by a loaded model" in command(pair.home, "machine", "remove", "second", status=2).stderr


@pytest.mark.parametrize(
    ("rank", "number", "cause"),
    [
        (1, signal.SIGKILL, "was killed by SIGKILL"),
        pytest.param(1, signal.SIGSTOP, "has hung", marks=long),
        pytest.param(0, signal.SIGKILL, "was killed by SIGKILL", marks=long),
        pytest.param(0, signal.SIGSTOP, "has hung", marks=long),
    ],
)
def test_a_rank_that_dies_or_hangs_is_named_and_ends_its_group(pair, rank, number, cause):
    ranks = pair.model("qwen3")["ranks"]
    with pair.stream("qwen3") as events:
        next(events)
        os.kill(ranks[rank]["pid"], number)
        error = list(events)[-1]["error"]["message"]
    assert f"the machine {ranks[rank]['machine']}: its rank {cause}" in error
    until(lambda: pair.model("qwen3")["state"] == "failed")
    assert all(gone(one["pid"]) for one in ranks)
    assert pair.runs("qwen3")[0]["error"] == error
    assert pair.post("qwen3").status_code == 200


@long
def test_a_group_that_fails_to_start_is_rolled_back(console):
    console.reload("llama", machines=[])
    console.set("llama", machines=TWO)
    console.operate("reload", "llama", wait=False)
    os.kill(until(lambda: next(iter(pids_of(console, "llama")[1:]), None)), signal.SIGKILL)
    until(lambda: console.model("llama")["state"] == "ready")
    assert "because of the machine second" in until(lambda: console.model("llama")["error"])
    assert console.settings("llama")["saved"]["machines"] == []
    console.do("unload", "llama")


@long
def test_a_stall_names_the_rank_that_the_others_wait_for(pair):
    pair.set(stall_seconds=6)
    os.kill(pids_of(pair)[1], signal.SIGSTOP)
    failed = pair.post("qwen3")
    pair.set(stall_seconds=300)
    assert "second: the others waited for its rank" in failed.json()["error"]["message"]


@pytest.mark.parametrize(
    ("model", "changes", "field", "reason"),
    [
        ("hybrid", {}, "machines", "cannot shard its architecture, qwen3_5"),
        ("text", {}, "machines", "Its 1 KV heads (num_key_value_heads) do not divide by 2"),
        ("minilm", {}, "machines", "does not apply to an embedding model"),
        ("llama", {"speculation": "lookup"}, "speculation", "cannot run on several machines"),
        ("llama", {"w8a8": "on"}, "w8a8", "cannot run on several machines"),
        ("llama", {"machines": ["fifth"]}, "machines", "There is no machine 'fifth'"),
        ("llama", {"machines": TWO * 2}, "machines", "named twice"),
        pytest.param("llama", {"machines": FOUR[:2]}, "machines", "divide by 3", marks=long),
        ("llama", {"machines": FOUR, "weight_bits": 4, "weight_group_size": 128}, "machines", "whole groups of 128"),
    ],
)  # fmt: skip
def test_a_save_that_a_group_cannot_run_is_refused(console, model, changes, field, reason):
    before = console.settings(model)["saved"]
    refused = console.patch(model, **{"machines": TWO} | changes)
    assert refused.status_code == 422 and refused.json()["error"]["field"] == field
    assert reason in refused.json()["error"]["message"]
    assert console.settings(model)["saved"] == before


def test_a_share_that_does_not_fit_is_refused(console):
    console.do("unload", "qwen3")
    console.set("llama", machines=[])
    console.set(memory_limit_gb=0.3)
    refused = console.patch("llama", machines=TWO)
    console.set(memory_limit_gb=None)
    assert "its memory limit is 300 MB" in refused.json()["error"]["message"]


@long
def test_compare_sets_one_machine_against_two(console, splittable, tmp_path):
    workload = tmp_path / "prompts.jsonl"
    workload.write_text(json.dumps({"messages": user("hello"), "max_tokens": 6}))
    words = ["--model", "qwen3", "--model-dir", splittable, "--workload", workload, "--repeats", 1]
    variants = ["--variant", "default", "--variant", "machines=second"]
    report = json.loads(command(console.home, "compare", *words, *variants, "--json").stdout)
    alone, together = report["variants"]
    assert together["error"] is None and together["verdict"]["output"] == "same"
    assert (
        together["settings"]["machines"] == TWO and together["loaded_bytes"] > alone["loaded_bytes"]
    )
    assert together["settings"]["prefix_cache"] and report["switched_off"] == {}


@pytest.mark.long
def test_no_rank_outlives_a_console_that_is_killed(pair):
    os.kill(pids_of(pair)[1], signal.SIGSTOP)
    pair.process.kill()
    until(lambda: not processes_of(pair.home), 30)
