"""A short spell of real use. It runs on a release, to make its fixture, and on today's code."""

import json
import shlex
import shutil
import sys
from pathlib import Path

from support import script
from support.running import Running, command, image, prose, until, user

# Exports give local times.
ENVIRONMENT = {"TZ": "UTC"}
FAKE_SERVER = Path(__file__).parent.parent / "support/fake_server.py"
CHAT_TOOLS = [{"type": "function", "function": script.TOOL}]
ANTHROPIC_TOOL = {
    "name": script.TOOL["name"],
    "description": script.TOOL["description"],
    "input_schema": script.TOOL["parameters"],
}
REQUESTS = [
    ("chat/completions", {"model": "text", "messages": user("你好, hello"), "max_tokens": 6, "user": "me"}),
    ("chat/completions", {"model": "agent", "messages": user(script.WEATHER), "tools": CHAT_TOOLS}),
    ("chat/completions", {"model": "agent", "messages": user(script.LOOP), "max_tokens": 33}),
    ("chat/completions", {"model": "agent", "messages": user(script.STRAY), "max_tokens": 20}),
    ("chat/completions", {"model": "vision", "messages": user([image("red")]), "max_tokens": 4}),
    ("completions", {"model": "text", "prompt": "once upon", "max_tokens": 6}),
    ("responses", {"model": "agent", "input": script.THINK}),
    ("messages", {"model": "agent", "messages": user(script.WEATHER), "tools": [ANTHROPIC_TOOL], "max_tokens": 30}),
    ("messages/count_tokens", {"model": "agent", "messages": user(script.THINK)}),
    ("embeddings", {"model": "minilm", "input": "A cat sleeps.", "encoding_format": "base64"}),
]  # fmt: skip


def dated(time):
    return [{"role": "system", "content": f"The time is {time}."}, *user(prose(400))]


def start(home, *model_dirs):
    arguments = [word for folder in model_dirs for word in ("--model-dir", folder)]
    return Running(home, *arguments, env=ENVIRONMENT)


def play(console, models):
    """Returns each JSON document that the console answered or printed on the way, by its source."""
    documents = {}
    _change_settings(console)
    _send_requests(console, documents)
    _run_commands(console.home, models, documents)
    _read_live_state(console, documents)
    _tune(console, models, documents)
    _use_the_shell(console, documents)
    _add_a_machine(console, documents)
    return documents


def _change_settings(console):
    # With the default of 30 days, retention would empty the fixture as it ages.
    console.set(retention_days=36_500, allowed_origins=["http://localhost:3000"])
    console.set("text", aliases=["gpt-4o", "claude-*"], top_k=40)
    console.set("text", max_concurrent=4)
    # Reply defaults that were chosen, and so must outlast a change of the defaults.
    console.set("other", thinking="on", max_tokens=500)
    console.set("other", thinking="off")
    console.do("load", "text")
    console.set("text", w8a8="on")
    assert console.operate("reload", "text").status_code == 503  # and it is rolled back


def _send_requests(console, documents):
    for route, body in REQUESTS:
        response = console.http.post(f"/v1/{route}", json=body)
        assert response.status_code == 200, response.text
        documents.setdefault(f"POST /v1/{route}", []).append(response.json())
    hello = console.body("text", "hello")
    documents["POST /api/render"] = console.api("POST", "render", hello, route="chat/completions")
    documents["an error under /v1"] = [
        console.post("nowhere").json(),
        console.http.post("/v1/messages", content=b"{").json(),
    ]
    with console.stream("text") as events:
        next(events)
    console.last_when("cancelled")
    for time in ("14:02", "14:03"):
        console.chat("text", dated(time))
    assert console.last()["cache_miss"]["cause"] == "prefix_changed"
    # One small entry stands for the SSD cache.
    console.api("DELETE", "cache")
    console.chat("agent", script.BRIEF * 12)
    until(lambda: list(console.home.glob("cache/*/*.sum")))


def _run_commands(home, models, documents):
    def run(*arguments):
        return json.loads(command(home, *arguments, "--json").stdout)

    folder = home.parent
    server = [sys.executable, shutil.copy(FAKE_SERVER, folder), "{port}"]
    for name, faults in (("steady", []), ("looping", ["loop=1"]), ("spare", [])):
        words = shlex.join(map(str, server + faults))
        documents["engine add"] = run("engine", "add", name, "--command", words)
    documents["engine remove"] = run("engine", "remove", "spare")
    documents["engine list"] = run("engine", "list")

    workload = folder / "workload.jsonl"
    workload.write_text(json.dumps({"prompt": prose(50), "max_tokens": 40}))
    trial = ["--model", "text", "--model-dir", models, "--workload", workload]
    variants = ["--variant", "default", "--variant", "engine=looping"]
    documents["compare"] = run("compare", *trial, *variants, "--repeats", 1, "--with-prompts")
    documents["diagnose"] = run("diagnose", *trial, "--engines", "steady,looping")

    reply = folder / "reply.txt"
    reply.write_text("".join(script.CYCLE) * 12 + "</think>")
    documents["inspect"] = run("inspect", reply)


def _read_live_state(console, documents):
    for path in ("models", "requests", "runs", "cache"):
        documents[f"GET /api/{path}"] = console.api("GET", path)
    # A released version may not have these.
    for path, query in (("forecast", {"model": "text", "tokens": 100}), ("notices", {})):
        response = console.http.get(f"/api/{path}", params=query)
        if response.is_success:
            documents[f"GET /api/{path}"] = response.json()
    documents["GET /api/requests/{id}"] = console.api("GET", "requests/2")
    documents["GET /api/settings"] = console.settings("text")
    documents["GET /v1/models"] = console.http.get("/v1/models").json()
    documents["GET /health"] = console.http.get("/health").json()
    documents["an error under /api"] = console.patch("text", kv_bits=7).json()
    export = console.http.get("/requests/export.jsonl").text
    documents["GET /requests/export.jsonl"] = list(map(json.loads, export.splitlines()))

    form = {"model": "text", "variants": "engine=steady\nengine=steady", "repeats": "50"}
    console.http.post("/compare", data=form)
    documents["GET /api/jobs"] = console.api("GET", "jobs")
    console.api("DELETE", f"jobs/{documents['GET /api/jobs']['jobs'][0]['id']}")


def _tune(console, models, documents):
    if console.http.get("/tune?model=text").status_code == 404:  # a release may not have it
        return
    trial = ["--model", "text", "--model-dir", models, "--request", 1]
    done = command(console.home, "tune", *trial, "--goal", "memory", "--minutes", 1, "--json")
    documents["tune"] = json.loads(done.stdout)


def _use_the_shell(console, documents):
    if console.http.get("/api/usage").status_code == 404:  # a release may not have these
        return
    for path in ("conversations", "usage", "window"):
        documents[f"GET /api/{path}"] = console.api("GET", path, model="text")
    for words in ("status", "key add guest", "key list", "key remove guest", "service status"):
        done = command(console.home, *words.split(), "--json")
        documents[words.removesuffix(" guest")] = json.loads(done.stdout)
    console.set("text", profiles={"brief": {"max_tokens": 3}})
    key = json.loads(command(console.home, "key", "add", "laptop", "--json").stdout)["key"]
    body = {"model": "text:brief", "messages": user("with a key and a profile")}
    headers = {"authorization": f"Bearer {key}"}
    console.http.post("/v1/chat/completions", json=body, headers=headers).raise_for_status()


def _add_a_machine(console, documents):
    if console.http.get("/machines").status_code == 404:  # a release may not have them
        return
    for words in ("add kept --local", "add spare --local", "list", "remove spare"):
        done = command(console.home, "machine", *words.split(), "--json")
        documents[f"machine {words.split()[0]}"] = json.loads(done.stdout)


def read_stored(console):
    """What a console that has just started says of its home, by path."""
    requests = [request["id"] for request in console.requests()]
    paths = ["/api/settings", "/api/settings?model=text", "/api/requests", "/api/runs"]
    paths += ["/api/requests?q=weather", "/api/requests?q=你好", "/api/requests?flagged=true"]
    paths += [f"/api/requests/{number}" for number in requests]
    paths += ["/trials/1/report.json?prompts=1", "/trials/2/report.json"]
    answers = {path: console.http.get(path).raise_for_status().json() for path in paths}
    # A home of an earlier release has no tuning.
    later = ["/api/settings?model=other", "/api/conversations", "/api/usage?days=36500"]
    for path in (*later, "/trials/4/report.json"):
        response = console.http.get(path)
        if response.is_success:
            answers[path] = response.json()

    texts = ["/trials/1/report.md?prompts=1", "/trials/2/report.md", "/requests/1/curl"]
    texts += ["/requests/export.jsonl", "/requests/export.csv"]
    texts += [f"/runs/{run['id']}/log" for run in console.runs()]
    for path in texts:
        answers[path] = console.http.get(path).raise_for_status().text.replace(console.url, "URL")

    folders = console.api("GET", "cache")["folders"]
    answers["cache entries"] = [
        {"settings": folder["settings"], "entries": folder["entries"]}
        for folder in folders
        if folder["entries"]
    ]
    engines = json.loads(command(console.home, "engine", "list", "--json").stdout)["engines"]
    answers["added engines"] = engines[1:]
    answers["keys"] = json.loads(command(console.home, "key", "list", "--json").stdout)
    machines = json.loads(command(console.home, "machine", "list", "--json").stdout)["machines"]
    answers["machines"] = [machine["name"] for machine in machines]
    return answers
