"""A console with something on every page, under names and totals as long as they come."""

import contextlib
import datetime
import sqlite3

from . import script
from .keys import new_holder
from .lab import add_fake
from .running import command, image, prose, until, user


def unbroken(start, length):
    """A name in which a browser finds no place to break the line."""
    return (start + "WithNoPlaceToBreak" * length)[:length]


MODEL = f"{unbroken('Publisher', 40)}/{unbroken('Model', 110)}"
TOOL = unbroken("tool", 128)
WORD = unbroken("Word", 300)
# These are as long as the console allows.
KEY = unbroken("Key", 64)
ENGINE = unbroken("Engine", 64)
LOOPING_ENGINE = unbroken("Looping", 64)
BROKEN_ENGINE = unbroken("Broken", 64)
SERVER = unbroken("Server", 64)
MACHINE = unbroken("Machine", 64)
PROFILE = unbroken("Profile", 50)


def link_models(folder, tiny):
    (folder / MODEL).parent.mkdir(parents=True)
    (folder / MODEL).symlink_to(tiny / "agent")
    damaged = folder / unbroken("Damaged", 110)
    damaged.mkdir()
    (damaged / "config.json").write_text("{")


def fill(console, server):
    """Returns the address of each page. `server` is an `OtherServer`, which gets attached."""
    add_fake(console.home, ENGINE, WORD)
    add_fake(console.home, LOOPING_ENGINE, "loop=1")
    add_fake(console.home, BROKEN_ENGINE, "crash")
    command(console.home, "engine", "add", SERVER, "--url", server.url)
    command(console.home, "machine", "add", MACHINE, "--local")
    console.set(MODEL, profiles={PROFILE: {"temperature": 0.5}}, aliases=[unbroken("Alias", 100)])
    details = [
        *_converse(console),
        *_fail(console),
        *_ask_server(console, f"{SERVER}/{server.models[0]}"),
        *_run_trials(console),
    ]
    console.reload(MODEL, kv_bits=8, template_variables={unbroken("variable", 100): WORD})
    _add_billions(console)
    return [
        *("/", "/models", "/chat", "/conversations", "/requests", "/usage", "/usage?by=key"),
        *("/runs", "/compare", "/settings", "/cache", "/engines", "/machines", "/keys"),
        *(f"/{page}?model={MODEL}" for page in ("settings", "chat", "compare", "tune")),
        f"/settings?model={WORD}",
        "/nowhere",
        *details,
    ]


@contextlib.contextmanager
def in_flight(console):
    """Gives the page of a request that is not answered until the block is left."""
    console.set("other", engine=ENGINE)
    console.do("load", "other")
    with console.connect("other", "hang"):
        yield f"/requests/{console.last_when('queued', 'prefill')['id']}"
    console.last_when("cancelled")


def _latest_pages(console):
    last = console.last()
    return [f"/requests/{last['id']}", f"/runs/{last['run_id']}"]


def _converse(console):
    """Three turns with tools under a named key. The last misses the cache."""
    tools = [{"type": "function", "function": script.TOOL | {"name": TOOL, "description": WORD}}]
    history = user(WORD)
    with new_holder(console, KEY) as holder:
        holder.headers["user-agent"] = unbroken("Client", 110)
        for turn in range(3):
            system = {"role": "system", "content": prose(600, seed=turn // 2)}
            body = console.body(f"{MODEL}:{PROFILE}", [system, *history], tools=tools, stop=[WORD])
            holder.post("/v1/chat/completions", json=body).raise_for_status()
            function = {"name": TOOL, "arguments": f'{{"path": "{WORD}"}}'}
            call = {"id": f"call{turn}", "type": "function", "function": function}
            history.append({"role": "assistant", "content": "", "tool_calls": [call]})
            history.append({"role": "tool", "tool_call_id": call["id"], "content": WORD})
    return [*_latest_pages(console), f"/conversations/{console.last()['conversation']}"]


def _fail(console):
    console.post(unbroken("Unknown", 110))
    unknown = console.last()["id"]
    console.post(MODEL, user([image("red")]))
    console.set("hybrid", engine=BROKEN_ENGINE)
    console.operate("load", "hybrid")
    return [f"/requests/{unknown}", f"/runs/{console.runs('hybrid')[0]['id']}"]


def _ask_server(console, model):
    console.chat(model)
    return [*_latest_pages(console), f"/settings?model={model}"]


def _run_trials(console):
    console.reload(MODEL, engine=LOOPING_ENGINE)
    console.chat(MODEL, WORD)
    looped = console.last()["id"]
    console.set(MODEL, engine="builtin")
    engines = (ENGINE, LOOPING_ENGINE, BROKEN_ENGINE)
    variants = "\n".join(f"engine={name}" for name in engines)
    picked = {"model": MODEL, "request": looped}
    pages = [f"/requests/{looped}"]
    for path, form in (
        ("/compare", picked | {"variants": variants, "repeats": 1}),
        (f"/requests/{looped}/diagnose", {"engines": f"{ENGINE},{LOOPING_ENGINE}"}),
    ):
        pages.append(run_trial(console, path, form))
    return pages


def run_trial(console, path, form):
    """Returns the address of its page."""
    started = console.http.post(path, data=form)
    assert started.status_code == 303, started.text
    until(lambda: all(job["error"] for job in console.api("GET", "jobs")["jobs"]), timeout=600)
    return started.headers["location"]


def _add_billions(console):
    with contextlib.closing(sqlite3.connect(console.home / "console.db", timeout=30)) as db, db:
        for days in range(1, 4):
            date = (datetime.date.today() - datetime.timedelta(days)).isoformat()
            db.execute(
                "INSERT INTO daily_usage SELECT ?, model, key, key_id, "
                "1234567890, 987654321098, 876543210987, 76543210987 "
                "FROM daily_usage WHERE key = ? LIMIT 1",
                (date, KEY),
            )
