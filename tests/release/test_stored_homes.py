"""A home that a release wrote opens whole. See make_fixture.py."""

import contextlib
import csv
import io
import itertools
import json
import shutil
import sqlite3

import pytest
from markupsafe import escape
from sqlmodel import SQLModel

from mlx_console.backend.settings.saved import DEFAULTS
from mlx_console.backend.settings.schema import ConsoleSettings
from mlx_console.backend.store.database import Database
from mlx_console.backend.wire.messages import Message
from mlx_console.web import languages
from release import scenario
from release.make_fixture import FIXTURES
from support.running import command, until

# What a release answered wrongly, and the right answer. 97a6ed1 exported a tool call as no reply.
CORRECTED = {
    "/requests/export.csv": (
        ' Paris?",""\r\n',
        ' Paris?","get_weather({""city"": ""Paris""})"\r\n',
    ),
    "/trials/1/report.md?prompts=1": (" 1 requests.", " 1 request."),
    "/trials/2/report.md": (" 1 requests.", " 1 request."),
}
# The lines of a comparison's Markdown that are worded otherwise today.
REWORDED = ("The console's additions to the engine", "**engine=looping** parts from the baseline")
# The fixtures were made on Linux.
FORMER_DEFAULTS = {"thinking": "off", "max_tokens": 8192, "prefill_step_size": 256}


@pytest.fixture(scope="module", params=sorted(FIXTURES.iterdir()), ids=lambda path: path.name)
def fixture(request):
    return request.param


@pytest.fixture(scope="module")
def stored(fixture):
    return json.loads((fixture / "stored.json").read_text())


@pytest.fixture(scope="module")
def opened(fixture, tmp_path_factory, tiny, public):
    home = shutil.copytree(fixture / "home", tmp_path_factory.mktemp("released") / "home")
    console = scenario.start(home, tiny, public)
    yield console
    console.stop()


def without_additions(today, released):
    """Today's answer, less the keys that have been added since."""
    if isinstance(today, dict) and isinstance(released, dict):
        return {
            key: without_additions(today[key], released[key]) for key in released if key in today
        }
    if isinstance(today, list) and isinstance(released, list) and len(today) == len(released):
        return list(map(without_additions, today, released))
    return today


def rows_of(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.row_factory = sqlite3.Row
        tables = db.execute(
            "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'request_text*' "
            "AND name NOT IN ('alembic_version', 'sqlite_sequence')"
        ).fetchall()
        return {name: list(map(dict, db.execute(f"SELECT * FROM {name}"))) for (name,) in tables}


def test_the_migrations_keep_every_column_of_every_row(fixture, tmp_path):
    copy = tmp_path / "console.db"
    shutil.copy(fixture / "home/console.db", copy)
    released = rows_of(copy)
    Database(copy).engine.dispose()
    today = rows_of(copy)
    # A revision may lose only values that were defaults.
    defaults = (DEFAULTS.model_dump() | ConsoleSettings().model_dump()) | FORMER_DEFAULTS
    for before, after in zip(released["revision"], today["revision"], strict=True):
        values = json.loads(before.pop("values"))
        assert without_additions(defaults | json.loads(after["values"]), values) == values
    assert without_additions(today, released) == released
    for table, rows in released.items():
        for row in rows[:1]:
            assert row.keys() <= set(SQLModel.metadata.tables[table].columns.keys()), table


def parsed(path, answer):
    """An export's values, whatever its layout. A run's stages are found by their names."""
    if path.endswith(".csv"):
        return list(csv.DictReader(io.StringIO(answer, newline="")))
    if path.endswith(".jsonl"):
        return [json.loads(line) for line in answer.splitlines()]
    if path.endswith("/curl"):
        command_line, body, end = answer.splitlines()
        return [command_line, json.loads(body), end]
    if path == "/api/runs":
        runs = answer["runs"]
        return [run | {"stages": {one["stage"]: one for one in run["stages"]}} for run in runs]
    return answer


def test_the_api_and_the_exports_say_what_the_release_said(opened, stored):
    today = scenario.read_stored(opened)
    # The releases left the prompts out of the Markdown "with prompts".
    markdown = "/trials/1/report.md?prompts=1"
    today[markdown], _, prompts = today[markdown].partition("\n### Prompts")
    assert "0 19919 33232" in prompts
    for path, released in stored.items():
        if path in CORRECTED:
            released = released.replace(*CORRECTED[path])
        if path == markdown:
            kept = [line for line in released.splitlines() if not line.startswith(REWORDED)]
            assert [line for line in today[path].splitlines() if line in kept and line] == [
                line for line in kept if line
            ]
            assert "**engine=looping**: In item 1, the replies part" in today[path]
            continue
        released = parsed(path, released)
        if path == "/api/settings?model=text":  # nobody chose these, so they are today's defaults
            renewed = {name: getattr(DEFAULTS, name) for name in FORMER_DEFAULTS}
            released = released | {"saved": released["saved"] | renewed}
        assert without_additions(parsed(path, today[path]), released) == released, path


def test_a_value_that_was_chosen_outlasts_a_new_default(opened, stored):
    if "/api/settings?model=other" in stored:
        saved = opened.settings("other")["saved"]
        assert (saved["thinking"], saved["max_tokens"]) == ("off", 500)
    saved = opened.settings("text")["saved"]
    assert (saved["thinking"], saved["max_tokens"], saved["top_k"]) == ("auto", None, 40)
    opened.set("vision", top_k=3)
    assert json.loads(rows_of(opened.home / "console.db")["revision"][-1]["values"]) == {"top_k": 3}


def test_the_csv_names_each_requests_key(opened, stored):
    rows = parsed(".csv", opened.http.get("/requests/export.csv").text)
    logged = stored["/api/requests"]["requests"]
    assert [row["key"] for row in rows] == [request.get("key") or "" for request in logged]


def test_a_runs_stages_are_in_the_order_of_a_request(opened):
    order = "queue prepare tokenize images restore prefill store handover decode"
    assert [stage["stage"] for stage in opened.runs()[0]["stages"]] == order.split()


REVISIONS = {
    languages.ENGLISH: ["Concurrent requests: 16 → 4", "W8A8 prefill: on → auto"],
    languages.CHINESE: ["并发请求数: 16 → 4", "W8A8 预填充: 开启 → auto"],
}


def texts_by_page(stored, trials, language):
    """What each page must show of the stored data."""
    requests, runs = stored["/api/requests"]["requests"], stored["/api/runs"]["runs"]
    comparison = stored["/trials/1/report.json?prompts=1"]
    diagnosis = stored["/trials/2/report.json"]
    texts = {
        "/": [requests[0]["preview"]],
        "/requests": [
            request["error"] if request["status"] == "failed" else request["preview"]
            for request in requests
        ],
        "/runs": [run["end_reason"] for run in runs],
        "/settings": ["36500", "http://localhost:3000"],
        "/settings?model=text": [
            "gpt-4o, claude-*",
            *REVISIONS[language],
            next(run["error"] for run in runs if "w8a8 is on." in (run["error"] or "")),
        ],
        "/cache": ["agent"],
        "/engines": [engine["command"][1] for engine in stored["added engines"]],
        "/compare": [trial["title"] for trial in trials[:2]],
        "/trials/1": [comparison["variants"][1]["output"]["divergences"][0]["variant"]],
        "/trials/2": [diagnosis["conclusion"], diagnosis["steps"][1], diagnosis["steps"][3]],
    }
    for request in requests:
        reply = stored[f"/api/requests/{request['id']}"]["reply"] or {}
        texts[f"/requests/{request['id']}"] = [
            request["error"],
            request["preview"],
            *request["notes"],
            *(finding["detail"] for finding in request["findings"]),
            (request["cache_miss"] or {}).get("detail"),
            reply.get("reasoning"),
            reply.get("answer", "")[:20],
            *(call["arguments"] for call in reply.get("tool_calls", [])),
        ]
    for run in runs:
        texts[f"/runs/{run['id']}"] = [run["error"], run["fingerprint"], *run["notes"].values()]
    return texts


def messages_in(rows):
    """The texts that a release stored with their ids, by their English."""
    found = []

    def collect(value):
        if value.keys() >= {"id", "values"}:
            found.append(Message.from_json(value))
        return value

    for row in itertools.chain.from_iterable(rows.values()):
        json.loads(row.get("message_ids") or "null", object_hook=collect)
    return {str(message): message for message in found}


@pytest.mark.parametrize("language", [languages.ENGLISH, languages.CHINESE])
def test_the_pages_show_it_all(opened, fixture, stored, language, tmp_path):
    rows = rows_of(shutil.copy(fixture / "home/console.db", tmp_path))
    messages = messages_in(rows)
    for path, texts in texts_by_page(stored, rows["trial"], language).items():
        page = opened.http.get(path, headers={"accept-language": language}).raise_for_status().text
        assert f'lang="{language}"' in page
        for text in filter(None, texts):
            shown = languages.translate(messages.get(text, text), language)
            assert escape(shown) in page, (path, text)
        assert "Trying engine" not in page


def test_its_requests_are_in_conversations_and_in_usage(opened, stored):
    requests = stored["/api/requests"]["requests"]
    days = opened.api("GET", "usage", days=36_500)["days"]
    assert sum(day["requests"] for day in days) == len(requests)
    computed = [request for request in requests if request["route"] != "messages/count_tokens"]
    for name in ("prompt_tokens", "completion_tokens"):
        assert sum(day[name] for day in days) == sum(request[name] or 0 for request in computed)

    generating = [
        request["id"]
        for request in requests
        if request["route"] not in ("embeddings", "messages/count_tokens")
        and stored[f"/api/requests/{request['id']}"]["body"]
    ]
    conversations = opened.api("GET", "conversations")["conversations"]
    grouped = [
        row["id"] for one in conversations for row in opened.requests(conversation=one["id"])
    ]
    assert sorted(grouped) == sorted(generating)
    for one in conversations:
        assert escape(one["preview"]) in opened.http.get(f"/conversations/{one['id']}").text


def test_a_repair_finds_no_damage_in_an_earlier_format(fixture, tmp_path, stored):
    home = shutil.copytree(fixture / "home", tmp_path / "home")
    done = json.loads(command(home, "repair", "--json").stdout)
    assert done["damaged"] == []
    counted = sum(day["requests"] for day in rows_of(home / "console.db")["daily_usage"])
    assert counted == done["kept"]["request"] == len(stored["/api/requests"]["requests"])


def test_work_goes_on_from_where_the_release_left_it(opened, stored):
    """It adds to the log, so it comes last."""
    requests = stored["/api/requests"]["requests"]
    (missed,) = [request for request in requests if request["cache_miss"]]
    assert opened.http.post(f"/requests/{missed['id']}/replay").status_code == 303
    replayed = until(lambda: opened.last()["cache_miss"] and opened.last())
    assert (replayed["id"], replayed["status"]) == (requests[0]["id"] + 1, "done")
    # The release's last prompts were read, and these checkpoints are not the very files it had.
    assert replayed["cache_miss"]["earlier_request"] == missed["id"]
    assert replayed["cache_miss"]["cause"] == "settings_changed"
