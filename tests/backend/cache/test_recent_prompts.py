"""Whose prompts a request is compared with, and what is kept of them."""

import gzip
import itertools
import json
import time
from dataclasses import asdict

import pytest

from mlx_console.backend.cache import recent_prompts
from mlx_console.backend.cache.misses import Misses, drop_quotes
from mlx_console.backend.cache.recent_prompts import Seen
from mlx_console.backend.store import conversations
from mlx_console.backend.store.conversations import Parent
from mlx_console.backend.store.database import Database
from mlx_console.backend.store.requests import RequestLog
from mlx_console.backend.store.tables import Link, Request
from support.running import prose

NUMBERS = itertools.count(1)


def seen(prompt, key_id=None, model="m", **fields):
    """A prompt of which nothing was cached."""
    return Seen(
        request_id=next(NUMBERS),
        key_id=key_id,
        run_id=1,
        began_at=time.time(),
        ended_at=time.time(),
        prompt=prompt,
        images=[],
        tools=[],
        tokens=len(prompt),
        cached=0,
        computed=len(prompt),
        identity={"model": model},
        prefix_cache=True,
        ssd_cache=True,
        fits_in_ram=True,
        ram_evictions=0,
        **fields,
    )


def about(word):
    return f"The word is {word}. {prose(900)}"


def logged(database, number, **fields):
    row = Request(id=number, created_at=0, model="m", route="", **{"status": "done"} | fields)
    with database.writing() as session:
        session.add(row)
    return row


@pytest.fixture
def file(tmp_path):
    return tmp_path / "recent-prompts.gz"


@pytest.fixture
def misses(file):
    return Misses(file)


@pytest.fixture
def database(tmp_path):
    return Database(tmp_path / "console.db")


def explain(misses, now, parent=None):
    return misses.explain(now, parent and Parent(parent.request_id, "m", parent.computed), [], 0)


@pytest.mark.parametrize(("first", "second"), [("ann", "bob"), ("ann", None), (None, "bob")])
def test_another_keys_prompt_is_never_compared(misses, first, second):
    earlier = seen(about("zebra"), first)
    explain(misses, earlier)
    assert explain(misses, seen(about("okapi"), second)) is None
    found = explain(misses, seen(about("llama"), first))
    assert (found["earlier_request"], found["words"]) == (earlier.request_id, ["zebra", "llama"])


def test_a_keys_many_or_long_prompts_push_out_only_its_own(misses, monkeypatch):
    monkeypatch.setattr(recent_prompts, "KEPT_CHARACTERS", 10_000)
    explain(misses, seen(about("zebra"), "ann"))
    for number, length in enumerate([100] * 40 + [4000] * 5 + [20_000] * 2):
        explain(misses, seen(f"{number} {'x' * length}", "bob"))
    assert explain(misses, seen(about("llama"), "ann"))["words"] == ["zebra", "llama"]
    assert misses.add(seen("", "bob")) == []


def test_a_forgotten_prompt_is_neither_quoted_nor_saved(misses, file):
    earlier = seen(about("zebra"))
    explain(misses, earlier)
    misses.forget([earlier.request_id])
    assert explain(misses, seen(about("llama"))) is None
    misses.save(0)
    saved = gzip.decompress(file.read_bytes())
    assert b"llama" in saved and b"zebra" not in saved


def test_a_prompt_that_came_with_bodies_off_is_neither_quoted_nor_saved_later(misses, file):
    explain(misses, seen(about("zebra"), may_store_text=False))
    found = explain(misses, seen(about("llama")))
    assert found["cause"] == "prefix_changed" and "zebra" not in json.dumps(found)
    misses.save(0)
    assert b"zebra" not in gzip.decompress(file.read_bytes())


def test_only_prompts_that_the_log_has_and_whose_key_is_known_are_restored(misses, file, database):
    admins, anns, deleted = (asdict(seen(about(word))) for word in ("one", "two", "three"))
    bobs = asdict(seen(about("four"), "bob"))
    del admins["key_id"], anns["key_id"]  # as a release wrote them
    for entry, key in ((admins, None), (anns, "ann"), (bobs, "bob")):
        logged(database, entry["request_id"], key=key)
    state = {"lost_at": 7, "seen": [admins, anns, deleted, bobs]}
    file.write_bytes(gzip.compress(json.dumps(state).encode()))
    assert misses.restore(1, RequestLog(database)) == 7 and not file.exists()
    assert [one.prompt for one in misses.add(seen(""))] == [about("one")]
    assert [one.prompt for one in misses.add(seen("", "bob"))] == [about("four")]


def test_a_deleted_requests_words_leave_the_misses_that_quoted_it(misses, database):
    earlier, now = seen(about("zebra")), seen(about("llama"))
    explain(misses, earlier)
    logged(database, now.request_id, cache_miss=explain(misses, now))
    with database.writing() as session:
        drop_quotes(session.connection())
    with database.engine.connect() as db:
        stored = str(db.exec_driver_sql("SELECT * FROM request").all())
    assert "zebra" not in stored and "differs from that of a deleted request" in stored


def test_a_branch_is_judged_by_the_prompt_that_superseded_its_parents(misses):
    parent = seen(about("zebra"))
    explain(misses, parent)
    explain(misses, seen(about("zebra") + " And then?"))
    found = explain(misses, seen(f"The word is llama. {'new ' * 300}"), parent)
    assert (found["words"], found["recomputed_tokens"]) == (["zebra", "llama"], parent.computed)


@pytest.mark.parametrize(("model", "cause"), [("m", "unknown"), ("other", "settings_changed")])
def test_a_parent_whose_prompt_is_not_at_hand_still_shows_the_miss(misses, model, cause):
    parent = seen(about("zebra"))
    found = explain(misses, seen(about("llama"), model=model), parent)
    assert (found["cause"], found["earlier_request"]) == (cause, parent.request_id)


@pytest.mark.parametrize(
    ("relation", "between", "parent_id"),
    [
        ("next", {"prefilled_tokens": 70}, 2),
        ("quote", {"prefilled_tokens": 70}, 2),
        ("retry", {"status": "failed"}, 1),
        ("sub-agent", {"prefilled_tokens": 70}, None),
        ("branch", {"prefilled_tokens": 70, "status": "prefill"}, None),
        ("next", {"prefilled_tokens": 70, "key_id": "bob"}, None),
    ],
)
def test_the_turn_that_a_request_is_judged_against(database, relation, between, parent_id):
    logged(database, 1, prefilled_tokens=60)
    logged(database, 2, **between)
    row = logged(database, 3)
    with database.writing() as session:
        session.add(Link(request_id=2, parent_id=1, relation="next"))
        session.add(Link(request_id=3, parent_id=2, relation=relation))
        session.flush()
        parent = conversations.parent_of(session.connection(), row)
    assert (parent and parent.request_id) == parent_id
