"""An attached server's models, through a running console."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlx_console.backend.common.units import MB
from mlx_console.backend.engines import install
from mlx_console.backend.engines.registry import Engines
from mlx_console.backend.errors import BadRequest
from mlx_console.backend.home import Home
from support.lab import add_fake
from support.running import Running, command, image, text_of, until, user

KEY = "sk-of-the-other-server"
OWN_KEY = "the-consoles-own-key"
ANSWER = "All is well."
_numbers = itertools.count()


@pytest.fixture(scope="module")
def console(tmp_path_factory, tiny):
    home = tmp_path_factory.mktemp("console") / "home"
    console = Running(home, "--model-dir", tiny, key=OWN_KEY, forked=True)
    add_fake(home, "fake")
    console.set("text", engine="fake")
    yield console
    console.stop()
    assert KEY not in console.output.read_text()


@pytest.fixture
def attach(console, tmp_path):
    """Attaches an address as a command would, for this test alone. Gives the engine's name."""
    engines = Engines(Home(console.home).engines)

    def attach(url, key=None):
        key_file = None
        if key:
            key_file = tmp_path / "key"
            key_file.write_text(key)
        return asyncio.run(install.add_url(engines, f"s{next(_numbers)}", url, key_file)).name

    yield attach
    for name in engines.listings.servers():
        engines.remove(name, [])


def served(console):
    return {entry["id"] for entry in console.http.get("/v1/models").json()["data"]}


def error_of(response):
    return response.status_code, response.json()["error"]["message"]


def test_the_three_protocols_are_logged_watched_and_counted(console, serve, attach):
    model = f"{attach(serve().url)}/small"
    assert text_of(console.chat(model)) == ANSWER
    tool = {"name": "read", "input_schema": {"type": "object"}}
    body = console.body(model, "call", tools=[tool])
    block = console.http.post("/v1/messages", json=body).json()["content"][-1]
    assert (block["type"], block["name"], block["input"]) == ("tool_use", "read", {"n": 1})
    response = console.http.post("/v1/responses", json={"model": model, "input": "loop"})
    assert response.json()["status"] == "completed"

    last = console.last()
    assert [finding["kind"] for finding in last["findings"]] == ["loop"]
    assert (last["model"], last["prompt_tokens"], last["cached_tokens"]) == (model, 10, 4)
    (day,) = [day for day in console.api("GET", "usage")["days"] if day["model"] == model]
    assert day["requests"] == 3
    assert console.api("GET", "conversations")["conversations"][0]["model"] == model


def test_an_id_goes_to_the_server_as_it_listed_it(console, serve, attach):
    ids = ["llama3", "llama3:8b", "org/name", "/models/a file.gguf", "C:\\模型.gguf"]
    server = serve(*ids)
    name = attach(server.url)
    assert {f"{name}/{one}" for one in ids} <= served(console)
    console.set(f"{name}/llama3", profiles={"8b": {"top_k": 1}})
    console.set(f"{name}/llama3:8b", profiles={"cold": {"top_k": 2}}, aliases=["eight"])
    for one in ids:
        console.chat(f"{name}/{one}")
        assert server.posts[-1]["body"]["model"] == one and "top_k" not in server.posts[-1]["body"]
    for asked in (f"{name}/llama3:8b:cold", "eight:cold"):
        console.chat(asked)
        assert (server.posts[-1]["body"]["model"], server.posts[-1]["body"]["top_k"]) == (ids[1], 2)
    assert console.http.get(f"/v1/models/{name}/{ids[3]}").json()["id"] == f"{name}/{ids[3]}"
    assert console.post(f"{name}/llama3:70b").status_code == 404


def test_it_is_sent_no_default_but_those_that_are_saved(console, serve, attach):
    server = serve()
    model = f"{attach(server.url)}/small"
    bare = {"model": model, "messages": user("hello")}
    console.http.post("/v1/chat/completions", json=bare)
    assert set(server.posts[-1]["body"]) == {"model", "messages", "stream", "stream_options"}
    console.set(model, max_tokens=50, temperature=0.5, repetition_penalty=1.1)
    console.http.post("/v1/chat/completions", json=bare | {"logit_bias": {"99999": 1}})
    expected = {"max_tokens": 50, "temperature": 0.5, "repeat_penalty": 1.1}
    assert expected.items() <= server.posts[-1]["body"].items()


def test_settings_that_cannot_apply_are_refused_by_name(console, serve, attach):
    name = attach(serve().url)
    changes = {"kv_bits": 8, "max_concurrent": 2, "pinned": True, "engine": "fake"}
    for setting, value in (changes | {"prefix_cache": False}).items():
        error = console.patch(f"{name}/small", **{setting: value}).json()["error"]
        assert error["field"] == setting and f"{setting} cannot be set" in error["message"]
    error = console.patch("text", engine=name).json()["error"]
    assert error["field"] == "engine" and f"{name}/ID" in error["message"]
    assert f'value="{name}"' not in console.http.get("/settings?model=text").text


def test_a_server_judges_what_it_has_not_described(console, serve, attach):
    server = serve()
    model = f"{attach(server.url)}/small"
    answer = console.http.post("/v1/embeddings", json={"model": model, "input": "hello"}).json()
    assert answer["data"][0]["embedding"] == [0.6, 0.8]
    console.chat(model, user([image("red")]))
    assert server.posts[-1]["body"]["messages"][0]["content"][0]["type"] == "image_url"
    console.set(model, kind="text")
    assert "is a text model" in console.post(model, user([image("red")])).text


def test_the_log_says_when_its_template_has_no_place_for_tools(console, serve, attach):
    server = serve()
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    server.routes["/props"] = {"build_info": "b1", "chat_template": template}
    tools = [{"type": "function", "function": {"name": "read"}}]
    console.chat(f"{attach(server.url)}/small", tools=tools)
    assert "lists no tools" in str(console.last()["notes"])


def test_the_keys_stay_apart_and_out_of_sight(console, serve, attach):
    server, elsewhere = serve(key=KEY), serve()
    model = f"{attach(server.url, KEY)}/small"
    assert text_of(console.chat(model)) == ANSWER
    assert OWN_KEY not in str(server.seen)
    server.refusal = {"error": {"message": f"Trouble with {KEY}"}}
    shown = [console.post(model, said).text for said in ("quote", "status 400", "status 500")]
    assert all("[key]" in text for text in shown)
    assert "refuses its key" in console.post(model, "status 401").text
    run_id = console.runs(model)[0]["id"]
    paths = ["/", "/engines", "/models", f"/settings?model={model}", f"/runs/{run_id}"]
    for path in [*paths, "/api/requests", "/api/runs", "/api/models"]:
        response = console.http.get(path)
        assert response.status_code == 200
        shown.append(response.text)
    assert KEY not in "".join(shown)
    server.redirect = elsewhere.url
    assert "redirect" in console.post(model).text and elsewhere.seen == []


def test_its_refusals_keep_their_meaning(console, serve, attach):
    server = serve()
    model = f"{attach(server.url)}/small"
    assert console.post(model, "status 429").status_code == 429
    assert "stream ended before the reply did" in console.post(model, "cut").text
    of_llama = {"message": "too long", "n_prompt_tokens": 9031, "n_ctx": 8192}
    of_omlx = {"message": "Prompt too long: 9031 tokens exceeds max context window of 8192 tokens"}
    for refusal in (of_llama, of_omlx):
        server.refusal = {"error": refusal}
        error = console.post(model, "status 400").json()["error"]
        assert error["code"] == "context_length_exceeded" and "is 8192 tokens" in error["message"]


def test_the_console_itself_cannot_be_attached(console, attach):
    with pytest.raises(BadRequest, match="this console itself"):
        attach(console.url.replace("127.0.0.1", "localhost"))


def test_models_come_and_go_as_it_lists_them(console, serve, attach):
    server = serve("first")
    name = attach(server.url)
    console.chat(f"{name}/first")
    server.models = ["second"]
    assert text_of(console.chat(f"{name}/second")) == ANSWER
    assert {one for one in served(console) if one.startswith(name)} == {f"{name}/second"}
    assert console.post(f"{name}/first").status_code == 404


def test_it_is_served_again_after_a_restart(console, serve, attach):
    server = serve()
    model = f"{attach(server.url)}/small"
    console.chat(model)
    server.stop()
    until(lambda: console.post(model).status_code == 503)
    assert "cannot be reached" in console.post(model).text and model not in served(console)
    console.set(model, temperature=0.1)
    for path in ("/models", "/engines", f"/settings?model={model}"):
        assert "cannot be reached" in console.http.get(path).text
    server.start()
    until(lambda: model in served(console))
    assert text_of(console.chat(model)) == ANSWER and console.model(model)["error"] is None


def test_a_new_version_begins_a_new_run(console, serve, attach):
    server = serve()
    model = f"{attach(server.url)}/small"
    console.chat(model)
    console.chat(model)
    server.version = "b2-bbbb"
    until(lambda: console.chat(model) and len(console.runs(model)) == 2)
    new, old = console.runs(model)
    assert [run["packages"] for run in (old, new)] == [{"server": "b1-aaaa"}, {"server": "b2-bbbb"}]
    assert (old["end_reason"], old["error"]) == ("the server's version changed", None)
    assert old["fingerprint"] == new["fingerprint"]
    assert "server: b1-aaaa → b2-bbbb" in console.http.get("/runs").text


def test_a_server_that_hangs_holds_up_nothing_else(console, serve, attach):
    server, healthy = serve(), serve()
    model, other = f"{attach(server.url)}/small", f"{attach(healthy.url)}/small"
    console.chat("text")
    server.awake.clear()
    # More than the console has threads.
    waiting = [console.connect(model) for _ in range(45)]

    def in_flight():
        return console.http.get("/").text.count('id="flying-')

    until(lambda: in_flight() == len(waiting))
    assert other in served(console) and text_of(console.chat(other)) == ANSWER
    assert console.chat("text")
    for path in ("/", "/models", "/engines", "/chat", "/compare", f"/settings?model={model}"):
        assert console.http.get(path).status_code == 200
    # So none of that has waited for the server's time to run out.
    assert in_flight() == len(waiting)
    for client in waiting:
        client.close()


def test_no_queue_of_ours_stands_before_it(console, serve, attach):
    server = serve()
    model = f"{attach(server.url)}/small"
    console.set(max_queue=0)
    with ThreadPoolExecutor(20) as pool:
        replies = [pool.submit(console.post, model, "hold") for _ in range(20)]
        until(lambda: len(server.posts) == 20 or any(reply.done() for reply in replies))
        server.release.set()
    console.set(max_queue=64)
    assert {reply.result().status_code for reply in replies} == {200}


def test_its_memory_is_shown_and_never_limited(console, heavy_server, attach):
    url, process = heavy_server
    model = f"{attach(url)}/small"
    console.do("unload", "text")
    console.set(memory_limit_gb=0.001)
    console.chat(model)
    assert console.post("text").status_code == 507
    console.chat(model)
    console.set(memory_limit_gb=None)
    view = console.model(model)
    assert (view["state"], view["memory_problem"]) == ("ready", None)
    assert 100 * MB < view["memory_bytes"] < 200 * MB and len(console.runs(model)) == 1
    assert "neither forecasts" in console.http.get("/api/forecast", params={"model": model}).text
    console.do("unload", model)
    assert process.poll() is None


def test_a_stall_or_an_unload_ends_only_our_request(console, heavy_server, serve, attach):
    model = f"{attach(heavy_server[0])}/small"
    console.set(stall_seconds=0.1)
    status, message = error_of(console.post(model, "hold"))
    console.set(stall_seconds=300)
    assert status == 502 and "was left as it is" in message
    assert text_of(console.chat(model)) == ANSWER and len(console.runs(model)) == 1

    server = serve()
    model = f"{attach(server.url)}/small"
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(console.post, model, "hold")
        until(lambda: server.posts)
        console.api("DELETE", "cache")
        console.api("POST", "models/unload", {"model": model, "force": True}, wait=True)
    assert "The admin unloaded" in reply.result().text
    assert [request["path"] for request in server.posts] == ["/v1/chat/completions"]


def test_agents_are_told_its_window(console, serve, attach):
    known, unknown = serve(), serve("a", "b")
    window = console.api("GET", "window", model=f"{attach(known.url)}/small")
    assert (window["context_tokens"], window["is_assumed"]) == (4096, False)
    model = f"{attach(unknown.url)}/a"
    assert console.api("GET", "window", model=model)["is_assumed"]
    console.chat(model)
    console.set(model, context_length=50_000)
    window = console.api("GET", "window", model=model)
    assert (window["context_tokens"], window["is_assumed"]) == (50_000, False)


@pytest.mark.long
def test_it_is_launched_on_and_removed_while_the_console_runs(console, serve, attach):
    name = attach(serve().url)
    model = f"{name}/small"
    console.chat(model)
    launched = command(console.home, "launch", "claude", "--model", model, "--print")
    assert "window of 4,096 tokens" in launched.stderr and model in launched.stdout
    command(console.home, "engine", "remove", name)
    assert model not in served(console) and console.post(model).status_code == 404
    assert until(lambda: console.runs(model)[0]["end_reason"]) == "server detached"
    until(lambda: model not in console.http.get("/models").text)
