"""A change that makes a model worse is noticed on the traffic that it gets anyway."""

import concurrent.futures
import json
import random
import re
import shutil
import sqlite3

import pytest

from support.lab import add_fake
from support.running import prose, until

QUESTIONS = [
    f"{ask} {topic}."
    for topic in ("the sea", "bread", "a bicycle", "winter", "a library", "tea")
    for ask in ("Say one sentence about", "Give a short definition of", "Name one fact about")
]


def notices(console):
    return console.api("GET", "notices")["notices"]


def traffic(console, count, seed=0, model="text"):
    for number in range(count):
        console.chat(model, prose(random.Random(number).randrange(20, 400), seed + number))


@pytest.fixture
def heavier(quick):
    """Its engine has changed to one that takes 350 MB more."""
    add_fake(quick.home, "heavy", "hold=350")
    traffic(quick, 8)
    quick.reload("text", engine="heavy")
    assert notices(quick) == []
    traffic(quick, 8, seed=100)
    return quick


@pytest.mark.long
def test_more_memory_is_noticed_with_the_change_and_ends_with_a_roll_back(heavier):
    (notice,) = notices(heavier)
    assert (notice["kind"], notice["model"]) == ("memory", "text")
    assert notice["changes"] == {"engine": ["fake", "heavy"]}
    assert notice["message"] == "Takes 360 MB more since the engine changed from fake to heavy."
    assert notice["message"] in heavier.http.get("/").text
    assert (
        'mlx_console_notices{kind="memory",model="text"} 1.0' in heavier.http.get("/metrics").text
    )

    assert heavier.http.post(f"/api/notices/{notice['id']}/apply").status_code == 409

    heavier.reload("text", max_concurrent=3)
    traffic(heavier, 8)
    for temperature in (0.1, 0.2, 0.3, 0.4, 0.5):
        heavier.set("text", temperature=temperature)
        traffic(heavier, 1)
    heavier.restart()
    assert notices(heavier) == [notice]

    assert heavier.http.post(f"/notices/{notice['id']}/roll-back").status_code == 204
    saved = heavier.settings("text")["saved"]
    assert (saved["engine"], saved["max_concurrent"]) == ("fake", 3)
    assert notices(heavier) == []
    traffic(heavier, 8)
    assert notices(heavier) == []
    assert "mlx_console_notices{" not in heavier.http.get("/metrics").text
    assert heavier.http.post(f"/notices/{notice['id']}/roll-back").status_code == 404


def test_a_dismissed_notice_stays_away_until_the_change_is_made_again(heavier):
    assert heavier.api("DELETE", f"notices/{notices(heavier)[0]['id']}") == {"notices": []}
    heavier.restart()
    traffic(heavier, 8)
    heavier.reload("text", max_concurrent=3)
    traffic(heavier, 8)
    assert notices(heavier) == []
    for engine in ("fake", "heavy"):
        heavier.reload("text", engine=engine)
        traffic(heavier, 8)
    assert [notice["kind"] for notice in notices(heavier)] == ["memory"]


@pytest.mark.long
def test_diagnose_and_compare_run_on_the_requests_that_showed_it(heavier):
    (notice,) = notices(heavier)
    for number, action in enumerate(("diagnose", "compare"), 1):
        response = heavier.http.post(f"/notices/{notice['id']}/{action}")
        assert response.headers["location"] == f"/trials/{number}"
        until(lambda: heavier.http.get(f"/trials/{number}/report.json").is_success, pause=0.3)  # noqa: B023
    diagnosis, comparison = (heavier.http.get(f"/trials/{n}/report.json").json() for n in (1, 2))
    assert diagnosis["fix"] == {"engine": "fake"}
    assert "--variant engine=fake --variant engine=heavy" in comparison["command"]
    assert f"--request {notice['request_ids'][0]}" in comparison["command"]


def test_token_counts_do_not_use_up_the_requests_that_are_compared(quick):
    add_fake(quick.home, "heavy", "hold=350")
    traffic(quick, 4)
    quick.reload("text", engine="heavy")
    for _ in range(100):
        quick.http.post("/v1/messages/count_tokens", json=quick.body("text", "Count this."))
    traffic(quick, 4)
    assert [notice["kind"] for notice in notices(quick)] == ["memory"]


def test_a_halved_decode_rate_is_noticed(quick):
    for name, pause in (("brisk", 0.03), ("slow", 0.06)):
        add_fake(quick.home, name, f"slow={pause}")
        quick.reload("text", engine=name)
        traffic(quick, 12)
    (notice,) = notices(quick)
    assert (notice["kind"], notice["changes"]) == ("speed", {"engine": ["brisk", "slow"]})
    assert notice["message"].startswith("Decodes ")
    assert any(request["machine"] for request in quick.requests())


def test_an_upgrade_of_the_console_counts_as_a_change(heavier):
    """The first run is made to look as the released version stored it, on the same engine."""
    heavier.stop()
    with sqlite3.connect(heavier.home / "console.db") as db:
        db.execute("UPDATE request SET peak_bytes = NULL WHERE run_id = 1")
        db.execute(
            "UPDATE run SET console = NULL, asked = json_set(asked, '$.engine', 'heavy') WHERE id = 1"
        )
    db.close()
    heavier.start()
    (notice,) = notices(heavier)
    assert list(notice["changes"]) == ["console"]
    assert "more since the console changed to 0." in notice["message"]
    assert heavier.http.post(f"/notices/{notice['id']}/roll-back").status_code == 409


@pytest.mark.long
def test_a_cache_that_was_turned_off_is_noticed_and_a_client_that_spoils_it_is_not(start):
    console = start()

    def conversation(seed, stamp=""):
        for turn in range(1, 11):
            console.chat("text", stamp.format(turn) + prose(300 + 40 * turn, seed), max_tokens=1)

    conversation(1)
    console.reload("text", hot_cache_gb=1)
    conversation(2, stamp="It is {} o'clock. ")
    assert console.last()["cache_miss"]["cause"] == "prefix_changed"
    assert [notice for notice in notices(console) if notice["kind"] == "cache"] == []
    console.reload("text", prefix_cache=False)
    conversation(3)
    (notice,) = [notice for notice in notices(console) if notice["kind"] == "cache"]
    assert notice["changes"]["prefix_cache"] == [True, False]


def test_other_weights_count_as_a_change(start, tiny, tmp_path):
    folder = shutil.copytree(tiny / "agent", tmp_path / "models/swapped")
    console = start("--model-dir", folder.parent)
    add_fake(console.home, "fake", f"loop_if={folder / 'spoiled'}")
    console.set("swapped", engine="fake")
    traffic(console, 10, model="swapped")
    shutil.copy(tiny / "text/model.safetensors", folder)
    (folder / "spoiled").touch()
    console.do("reload", "swapped")
    traffic(console, 10, model="swapped")
    (notice,) = notices(console)
    assert notice["message"] == (
        "Loops or has other faults in 100% of its replies, up from 0%, since the weights changed."
    )


@pytest.mark.long
def test_two_bit_kv_makes_smollm_loop_and_is_noticed(console):
    for question in QUESTIONS:
        console.chat("smollm", question, max_tokens=120, temperature=0)
    console.reload("smollm", kv_bits=2)
    for question in random.Random(0).sample(QUESTIONS, len(QUESTIONS)):
        console.chat("smollm", question, max_tokens=120, temperature=0)
    (notice,) = [notice for notice in notices(console) if notice["kind"] == "loops"]
    assert notice["changes"] == {"kv_bits": [None, 2]}
    assert notice["message"].endswith("since KV bits changed from off to 2.")


@pytest.mark.long
def test_reloads_that_change_nothing_raise_no_notice_under_any_traffic(start, wide):
    console, chance = start("--model-dir", wide), random.Random(0)
    for number in range(20):
        console.do("reload", "wide")
        length, at_once = chance.choice((30, 300, 1200)), chance.choice((1, 4))
        prompts = [prose(length + turn, 100 * number + turn) for turn in range(8)]
        with concurrent.futures.ThreadPoolExecutor(at_once) as pool:
            list(pool.map(lambda prompt: console.chat("wide", prompt, max_tokens=12), prompts))
        assert notices(console) == []


@pytest.fixture
def crowded(start, tmp_path):
    """After a change, its engine is slower, and its machine is said to be busy."""
    reading = tmp_path / "reading.json"
    console = start(env={"STEADY_MACHINE": str(reading)})
    console.set(store_bodies=False)
    for name, pause, other_cores in (("brisk", 0.01, 0), ("slow", 0.06, 1.8)):
        reading.write_text(json.dumps({"other_cores": other_cores}))
        add_fake(console.home, name, f"slow={pause}")
        console.reload("text", engine=name)
        traffic(console, 12)
    return console


@pytest.mark.long
def test_a_slow_machine_is_a_notice_that_blames_no_change(crowded, tmp_path):
    (notice,) = notices(crowded)
    assert (notice["kind"], notice["changes"]) == ("machine", {})
    assert notice["message"].endswith("slower while other processes used 90% of the processor.")
    assert crowded.last()["machine"] == {"cores": 2, "worker_cores": 1, "other_cores": 1.8}
    assert 'mlx_console_notices{kind="machine",model="text"} 1' in crowded.http.get("/metrics").text
    overview = crowded.http.get("/").text
    assert re.findall(rf"/notices/{notice['id']}/([\w-]+)", overview) == ["dismiss"]
    for action in ("roll-back", "compare", "diagnose"):
        response = crowded.http.post(f"/notices/{notice['id']}/{action}")
        assert response.status_code == 409
        assert "The machine was slow, and no change caused that" in response.text

    (tmp_path / "reading.json").unlink()
    traffic(crowded, 12)
    assert [notice["kind"] for notice in notices(crowded)] == ["speed"]


@pytest.mark.long
def test_a_reply_has_a_true_reading_of_the_machine(start):
    console = start(env={"STEADY_MACHINE": ""})
    console.chat("text", max_tokens=300, logit_bias={"2": -100})
    reading = console.last()["machine"]
    assert 0 <= reading["other_cores"] < reading["cores"]
    assert reading["worker_cores"] > 0
    assert reading["probe_seconds"] > 0
