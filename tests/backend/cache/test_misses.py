"""Each cause of a miss, on real workers."""

import json

from support import script
from support.running import command, prose, user


def miss(console, model, messages, **fields):
    console.chat(model, messages, max_tokens=1, **fields)
    return console.last()["cache_miss"]


def dated(time, seed):
    return [
        {"role": "system", "content": f"The time is {time}. Be brief."},
        *user(prose(900, seed)),
    ]


def test_a_hit_or_an_unrelated_prompt_is_no_miss(console):
    assert miss(console, "text", prose(900, 1)) is None
    assert miss(console, "text", prose(900, 1) + " and more") is None
    assert miss(console, "text", prose(900, 2)) is None


def test_prefix_changed_shows_the_place_and_both_texts(console):
    miss(console, "text", dated("14:02", 3))
    found = miss(console, "text", dated("14:03", 3))
    request = console.last()
    recomputed = request["prompt_tokens"] - request["cached_tokens"]
    assert found["cause"] == "prefix_changed"
    assert (
        found["detail"]
        == f"the system prompt differs at '14:02' → '14:03'; {recomputed} tokens recomputed"
    )
    assert found["earlier_request"] == request["id"] - 1


def test_a_late_system_message_keeps_the_cached_prefix(console):
    history = [*dated("15:00", 4), {"role": "assistant", "content": "Done."}]
    miss(console, "text", [*history, *user("Go on.")])
    late = {"role": "developer", "content": "Hurry."}
    assert miss(console, "text", [*history, late, *user("Go on.")]) is None
    assert console.last()["cached_tokens"] > 900


def test_reordered_tools(console):
    tools = [{"type": "function", "function": tool} for tool in (script.TOOL, script.OTHER_TOOL)]
    miss(console, "agent", prose(900), tools=tools)
    found = miss(console, "agent", prose(900), tools=tools[::-1])
    assert found["cause"] == "prefix_changed"
    assert found["detail"].startswith("the tool list was reordered")


def test_a_turn_is_judged_against_its_parent_however_much_changed(console):
    def history(system, *results):
        messages = [{"role": "system", "content": system}, *user("Read all of the files.")]
        for number, result in enumerate(results):
            call = {"id": f"call_{number}", "function": {"name": "read", "arguments": "{}"}}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        return messages

    first, second, third = (prose(400, seed) for seed in (11, 12, 13))
    assert miss(console, "text", history("Be brief.", first)) is None
    assert miss(console, "text", history("Be brief.", first, second)) is None
    cleared = miss(console, "text", history("Be brief.", "[cleared]", "[cleared]", third))
    assert cleared["detail"].startswith("message 4 (tool) differs at")
    assert cleared["earlier_request"] == console.last()["id"] - 1
    replaced = miss(console, "text", history(prose(900, 14), "[cleared]", "[cleared]", "a", "b"))
    assert replaced["detail"].startswith("the system prompt differs at")
    assert console.api("GET", "conversations")["conversations"][0]["cache_misses"] == 2


def test_a_miss_is_explained_within_a_key(start):
    console = start(key="open-sesame")
    key = json.loads(command(console.home, "key", "add", "ann", "--json").stdout)["key"]
    body = console.body("text", dated("zebra-noon", 1), max_tokens=1)
    console.http.post("/v1/chat/completions", json=body, headers={"authorization": f"Bearer {key}"})
    assert (console.last()["key"], console.last()["status"]) == ("ann", "done")
    assert miss(console, "text", dated("llama-dusk", 1)) is None


def test_evicted(console):
    miss(console, "text", prose(900, 5))
    console.api("DELETE", "cache")
    assert miss(console, "text", prose(900, 5))["cause"] == "evicted"


def test_settings_changed_and_cache_off(console):
    miss(console, "other", prose(900))
    console.reload("other", kv_bits=8)
    found = miss(console, "other", prose(900))
    assert found["cause"] == "settings_changed"
    assert "KV bits: off → 8" in found["detail"]
    console.reload("other", prefix_cache=False)
    assert miss(console, "other", prose(900))["cause"] == "cache_off"


def test_engine_when_a_hybrid_has_no_checkpoint_before_a_late_change(console):
    miss(console, "hybrid", prose(900) + " first question")
    found = miss(console, "hybrid", prose(900) + " another one")
    assert found["cause"] == "engine" and "'first' → 'another'" in found["detail"]
    assert miss(console, "hybrid", prose(900) + " yet another") is None


def test_with_ssd_cache_and_bodies_off_nothing_of_a_prompt_reaches_the_disk(start):
    console = start()
    console.set("text", ssd_cache=False)
    console.set(store_bodies=False)
    miss(console, "text", dated("zebra-noon", 1))
    found = miss(console, "text", dated("zebra-dusk", 1))
    assert found["detail"].startswith("the system prompt differs at character")
    assert miss(console, "text", dated("zebra-dusk", 1)) is None
    assert console.api("GET", "requests/1")["body"] is None
    assert console.requests(q="zebra") == []
    console.stop()
    assert not (console.home / "cache").exists()
    assert not [f for f in console.home.rglob("*") if f.is_file() and b"zebra" in f.read_bytes()]
    assert not list(console.home.glob("*.gz"))
