"""Keys for inference only."""

import json
import re

import httpx
import pytest

from release import surface
from support.lab import add_fake
from support.running import Running, command

ADMIN = "correct-horse-battery"


@pytest.fixture(scope="module")
def console(tmp_path_factory, tiny):
    console = Running(tmp_path_factory.mktemp("keys") / "home", "--model-dir", tiny, key=ADMIN)
    add_fake(console.home, "fake")
    console.set("text", engine="fake")
    yield console
    console.stop()


def add_key(console, name):
    return json.loads(command(console.home, "key", "add", name, "--json").stdout)["key"]


def holder(console, key, header="authorization"):
    value = f"Bearer {key}" if header == "authorization" else key
    return httpx.Client(base_url=console.url, headers={header: value}, trust_env=False)


def ask(client, **fields):
    return client.post("/v1/responses", json={"model": "text", "input": "a secret", **fields})


@pytest.mark.parametrize("header", ["authorization", "x-api-key"])
def test_of_every_route_only_inference_and_the_open_ones_answer(console, header, tmp_path):
    key = add_key(console, f"walker by {header}")
    client, answered = holder(console, key, header), set()
    routes, _ = surface.routes_and_python_names(tmp_path / "empty")
    for route in routes:
        method, path = route.split()
        response = client.request(method, re.sub(r"{\w+}", "1", path), json={})
        if "This key is for inference only" in response.text:
            assert response.status_code == 403
        else:
            answered.add(route)
    open_routes = {"GET /health", "GET /login", "POST /login"}
    inference = {route for route in routes if re.search(r" /(v1/|v2/|ollama|(de)?tokenize)", route)}
    assert answered == inference | open_routes
    assert {"POST /v2/rerank", "POST /ollama/api/chat", "DELETE /v1/responses/{id}"} < inference
    for route in inference | {"GET /ollama/v1/models", "POST /ollama/v1/chat/completions"}:
        method, path = route.split()
        for guest in (holder(console, "wrong"), holder(console, key + "x")):
            assert guest.request(method, re.sub(r"{\w+}", "1", path)).status_code == 401, route
    assert len(routes) - len(answered) > 70
    assert client.get("/v1/models").status_code == 200
    assert client.post("/login", data={"key": key}).status_code == 401
    for path in ("/v1/%2e%2e/api/requests", "/static/%2e%2e/api/requests", "//api/requests"):
        assert client.get(console.url + path).status_code in (403, 404)


def test_the_log_and_usage_name_the_key_and_only_its_hash_is_stored(console):
    key = add_key(console, "Ann <b>")
    assert ask(holder(console, key)).status_code == 200
    assert ask(console.http).status_code == 200
    assert [row["key"] for row in console.requests(limit=2)] == [None, "Ann <b>"]
    assert (
        len(console.requests(key="Ann <b>"))
        == len(console.requests(key="Ann <b>", q="secret"))
        == 1
    )
    days = console.api("GET", "usage")["days"]
    assert [day["prompt_tokens"] for day in days if day["key"] == "Ann <b>"] == [10]
    for path in ("/keys", "/usage", "/requests", "/conversations"):
        page = console.http.get(path).text
        assert "Ann &lt;b&gt;" in page and "Ann <b>" not in page
    assert key not in command(console.home, "key", "list", "--json").stdout
    files = filter(lambda path: path.is_file(), console.home.rglob("*"))
    assert not [path for path in files if key.encode() in path.read_bytes()]


def test_a_response_is_continued_only_with_its_own_key(console):
    first, second = (holder(console, add_key(console, name)) for name in ("first", "second"))
    earlier = ask(first).json()["id"]
    assert ask(first, previous_response_id=earlier).status_code == 200
    command(console.home, "key", "remove", "first")
    assert ask(first).status_code == 401
    namesake = holder(console, add_key(console, "first"))
    for other in (second, namesake, console.http):
        error = ask(other, previous_response_id=earlier).json()["error"]
        assert error["code"] == "previous_response_not_found"


def test_a_response_and_its_items_exist_only_for_their_own_key(console):
    own, other = (holder(console, add_key(console, name)) for name in ("own", "other"))
    response = ask(own).json()
    path = f"/v1/responses/{response['id']}"
    items = [{"id": response["output"][0]["id"]}, {"role": "user", "content": "And?"}]
    for stranger in (other, console.http):
        answers = stranger.get(path), stranger.delete(path), ask(stranger, input=items)
        assert [answer.status_code for answer in answers] == [404] * 3
    answers = own.get(path), ask(own, input=items), own.delete(path)
    assert [answer.status_code for answer in answers] == [200] * 3


def test_a_key_loads_a_model_in_ollamas_way_and_cannot_unload_one(console):
    client = holder(console, add_key(console, "app"))
    assert client.post("/ollama/api/chat", json={"model": "text"}).json()["done_reason"] == "load"
    assert (console.last()["route"], console.last()["key"]) == ("ollama/load", "app")
    unload = {"model": "text", "keep_alive": 0}
    assert client.post("/ollama/api/generate", json=unload).status_code == 403
    assert console.model("text")["state"] == "ready"
    assert "/ollama." in client.get("/api/tags").json()["error"]["message"]


def test_bad_names_are_refused(console):
    add_key(console, "twice")
    for name, words in (("twice", "is taken"), (" ", "1 to 64"), ("a\nb", "printable")):
        assert words in command(console.home, "key", "add", name, status=2).stderr
    assert (
        "no key named 'never'" in command(console.home, "key", "remove", "never", status=2).stderr
    )


def test_without_a_key_of_its_own_a_console_still_honours_named_ones(quick):
    client = holder(quick, add_key(quick, "guest"))
    assert (ask(client).status_code, quick.last()["key"]) == (200, "guest")
    assert client.get("/api/requests").status_code == 403
    (quick.home / "keys.json").write_text("[{")
    assert "keys.json" in ask(client).json()["error"]["message"]
    assert ask(holder(quick, "any text")).status_code == 200
    (quick.home / "keys.json").unlink()
    assert ask(client).status_code == 401
