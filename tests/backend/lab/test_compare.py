"""`mlx-console compare` and `engine`, as a user runs them."""

import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.histories import ROUTES, question, said
from support.lab import FAKE, add_fake, fake_command, trial, variants, write_workload
from support.running import COMMAND, command, environment, gone, prose, text_of, until


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def short(tmp_path):
    return [
        "--workload",
        write_workload(tmp_path, {"prompt": "a private prompt", "expect": {"contains": "well"}}),
    ]


@pytest.mark.long
def test_a_variant_against_itself_and_against_3_bit_kv(home, tiny, tmp_path):
    file = write_workload(tmp_path, *({"prompt": prose(n), "max_tokens": 40} for n in (50, 400)))
    sides = variants("default", "default", "kv_bits=3")
    report = trial(
        home, tiny, "compare", "--workload", file, *sides, "--repeats", 2, "--with-prompts"
    )
    baseline, same, damaged = report["variants"]
    assert 50e6 < baseline["loaded_bytes"] <= baseline["peak_bytes"]
    assert (
        len(baseline["samples"]["cached_ttft_seconds"])
        == len(baseline["samples"]["decode_rate"])
        == 2
    )
    assert same["verdict"]["output"] == "same"
    assert same["verdict"]["memory"] in ("same", "inconclusive")
    assert same["output"]["top_token_agreement"] == 1

    assert damaged["verdict"]["output"] == "different"
    found = damaged["output"]["divergences"][0]
    assert found["character"] == found["token"] == len(found["shared"])
    assert found["baseline"][0] != found["variant"][0]
    assert found["margin"] > 0 and damaged["output"]["top_token_agreement"] < 1
    assert report["differences"] == {"settings": {"kv_bits": [None, None, 3]}, "packages": {}}
    assert damaged["output"]["top_token_agreement"] == damaged["quality"]["top_agreement"]
    order = [step.rpartition(": ")[2] for step in report["steps"] if step.startswith("Run ")]
    assert order == ["default", "default", "kv_bits=3", "kv_bits=3", "default", "default"]
    assert list((home / "trials").iterdir()) == [] and not (home / "cache").exists()


@pytest.mark.long
def test_two_checkpoints(home, tiny, short):
    sides = variants("default", "model=other")
    report = trial(home, tiny, "compare", *short, *sides, "--repeats", 1)
    assert [side["model"] for side in report["variants"]] == ["text", "other"]
    assert report["variants"][1]["output"]["nature"] in ("changed", "damage", "repair")
    assert report["summary"].startswith("other ")
    assert "--variant model=other" in report["command"]


def test_a_command_runs_where_it_was_added_and_may_lack_a_route(start, monkeypatch):
    console = start()
    monkeypatch.chdir(FAKE.parent)
    relative = shlex.join([sys.executable, FAKE.name, "{port}"])
    command(console.home, "engine", "add", "near", "--command", relative)
    console.set("text", engine="near")
    assert text_of(console.chat("text")) == "All is quite well."
    refused = console.http.post("/v1/completions", json={"model": "text", "prompt": "hi"})
    assert "has no /v1/completions" in refused.text


@pytest.mark.long
def test_command_engines_are_measured_over_their_process_tree(home, tiny, short):
    command(home, "engine", "add", "light", "--command", fake_command("hold=1"))
    add_fake(home, "heavy", "hold=201")
    add_fake(home, "broken", "crash")
    sides = variants("engine=light", "engine=heavy", "engine=broken")
    report = trial(home, tiny, "compare", *short, *sides, "--minutes", 0.1)
    light, heavy, broken = report["variants"]
    assert heavy["verdict"]["memory"] == "higher"
    for figure in ("loaded_bytes", "peak_bytes"):
        assert heavy[figure] - light[figure] == pytest.approx(200e6, rel=0.1)
    assert heavy["verdict"]["output"] == "same"
    assert (heavy["output"]["top_token_agreement"], heavy["output"]["pass_rate"]) == (None, 1)
    assert "this build is broken" in broken["log"]
    assert (broken["peak_bytes"], set(broken["verdict"].values())) == (None, {"inconclusive"})


@pytest.mark.long
def test_the_markdown_has_no_prompts_unless_asked(home, tiny, short):
    add_fake(home, "fine")
    add_fake(home, "looping", "loop=1")
    arguments = ["compare", "--model", "text", "--model-dir", tiny, *short, "--repeats", 1]
    arguments += variants("engine=fine", "engine=looping")
    markdown = command(home, *arguments).stdout
    assert "| **Verdict: output** | baseline | **different** |" in markdown
    assert "| Top-token agreement |  | unavailable |" in markdown
    assert (
        "mlx-console compare --model text --workload workload.jsonl --variant engine=fine"
        in markdown
    )
    assert "round and round" not in markdown + (
        document := command(home, *arguments, "--json").stdout
    )
    assert "private prompt" not in markdown + document
    assert "round and round" in command(home, *arguments, "--with-prompts").stdout


@pytest.mark.long
def test_a_trial_gives_way_to_live_traffic_and_cleans_up_when_cancelled(start, tiny, short):
    console = start()
    add_fake(console.home, "slow", "slow=600")  # only the traffic ends its measurement
    add_fake(console.home, "live")
    console.set("other", engine="live")
    arguments = ["compare", "--model", "text", "--model-dir", tiny, *short, "--home", console.home]
    process = subprocess.Popen(
        [COMMAND, *map(str, arguments), *variants("engine=slow", "engine=slow")],
        stderr=subprocess.PIPE, text=True, env=environment(console.home),
    )  # fmt: skip

    def servers():
        return until(lambda: psutil.Process(process.pid).children(recursive=True)[1:])

    first = servers()
    assert "in use" in command(console.home, "engine", "remove", "slow", status=2).stderr
    assert text_of(console.chat("other")) == "All is quite well."
    until(lambda: all(gone(server.pid) for server in first))
    second = servers()
    process.send_signal(signal.SIGINT)
    assert "will be taken again" in process.communicate()[1]
    assert process.returncode == 130
    assert all(gone(server.pid) for server in second)
    assert list((console.home / "trials").iterdir()) == []
    assert "cancelled" in console.http.get("/trials/1").text
    assert console.settings("text")["saved"]["engine"] == "builtin"


def test_a_variant_that_dies_halfway_is_a_failure_not_a_small_figure(home, tiny, short):
    add_fake(home, "fine")
    add_fake(home, "dying", "die")
    sides = variants("engine=fine", "engine=dying")
    dying = trial(home, tiny, "compare", *short, *sides, "--repeats", 1)["variants"][1]
    assert "exited with status 3" in dying["error"] and dying["peak_bytes"] is None


def test_the_memory_limit_holds_in_a_trial(start, tiny, short):
    console = start()
    console.set(memory_limit_gb=0.3)
    add_fake(console.home, "small")
    add_fake(console.home, "greedy", "hold=400")
    sides = variants("engine=small", "engine=greedy")
    small, greedy = trial(console.home, tiny, "compare", *short, *sides, "--repeats", 1)["variants"]
    assert small["error"] is None and "memory limit" in greedy["error"]


def test_a_stream_that_an_engine_cuts_ends_with_an_error(start):
    console = start()
    add_fake(console.home, "cutting", "cut")
    console.set("text", engine="cutting")
    with console.stream("text") as events:
        assert "ended before the reply did" in list(events)[-1]["error"]["message"]
    assert (
        "engine setting of text"
        in command(console.home, "engine", "remove", "cutting", status=2).stderr
    )


@pytest.mark.long
def test_an_older_release_is_installed_served_and_removed(start):
    console = start()
    real_cache = {"HOME": str(Path.home())}
    added = json.loads(
        command(console.home, "engine", "add", "0.7.0", "--json", env=real_cache).stdout
    )
    assert added["packages"]["mlx-vlm"] == "0.7.0"
    refused = console.patch("text", engine="0.7.0", speculation="lookup").json()["error"]
    assert (refused["field"], "0.7.0" in refused["message"]) == ("speculation", True)
    console.reload("text", engine="0.7.0")
    assert len(text_of(console.chat("text"))) == 8
    assert console.chat("text", "word " * 250)["usage"]["prompt_tokens"] > 1000
    replies = [said(console, route, question(route, model="text", limit=8)) for route in ROUTES]
    assert replies == [replies[0]] * 3 and len(replies[0][0][1]) == 8
    assert text_of(console.chat("text", min_p=0.1, grammar='root ::= "a"')) == "a"
    assert console.settings("text")["running"]["ssd_cache"] is True
    assert console.runs()[0]["packages"] == added["packages"]
    console.set("text", engine="builtin")
    assert "in use" in command(console.home, "engine", "remove", "0.7.0", status=2).stderr
    console.do("unload", "text")
    command(console.home, "engine", "remove", "0.7.0")
    assert "0.0.999" in command(console.home, "engine", "add", "0.0.999", status=2).stderr
    assert list((console.home / "engines").iterdir()) == []


@pytest.mark.long
def test_an_environment_of_the_users_is_probed(home):
    command(home, "engine", "add", "mine", "--python", sys.executable)
    builtin, mine = json.loads(command(home, "engine", "list", "--json").stdout)["engines"]
    assert mine["found"] == builtin["found"]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (variants("default"), "two variants"),
        (variants("default", "kv_bits"), "is no variant"),
        (variants("default", "kv_bits=7"), "kv_bits"),
        (variants("default", "engine=nine"), "no engine 'nine'"),
        ([*variants("default", "saved"), "--request", "5"], "no request 5"),
    ],
)
def test_bad_input_exits_with_2(home, tiny, arguments, reason):
    done = command(
        home, "compare", "--model", "text", "--model-dir", tiny, *arguments, "--json", status=2
    )
    assert reason in done.stderr and done.stdout == ""
