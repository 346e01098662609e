"""What the engine alone gets wrong about requests never reaches a client."""

import http.server
import json
import threading

import pytest

from support.running import image, image_url, png, prose, text_of, user

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module", autouse=True)
def workers_survive(console):
    for model in ("text", "vision"):
        console.do("load", model)
    before = console.runs()
    yield
    assert [(run["id"], run["ended_at"]) for run in console.runs()] == [
        (run["id"], None) for run in before
    ]


def picture(url):
    return {"model": "vision", "messages": user([{"type": "image_url", "image_url": {"url": url}}])}


def nested(depth):
    return {"x": nested(depth - 1)} if depth else {}


def with_schema(shape):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": shape}}
    }


IMAGE = "messages[0].content[0]"
REFUSED = {
    "adapter": ({"adapter_path": "/tmp/x"}, "adapter_path"),
    "token outside the vocabulary": ({"logit_bias": {"99999999": 5}}, "logit_bias"),
    "negative token": ({"logit_bias": {"-5": 5}}, "logit_bias"),
    "n": ({"n": 129}, "n"),
    "min_p above 1": ({"min_p": 1.1}, "min_p"),
    "typical_p": ({"typical_p": 0.5}, "typical_p"),
    "NaN": ({"temperature": float("nan")}, "temperature"),
    "negative temperature": ({"temperature": -1}, "temperature"),
    "text for a number": ({"max_tokens": "many"}, "max_tokens"),
    "no messages": ({"messages": []}, "messages"),
    "blank message": ({"messages": user("")}, "messages"),
    "unknown role": ({"messages": [{"role": "wizard", "content": "x"}]}, "messages[0].role"),
    "part without text": ({"messages": user([{"type": "text"}])}, f"{IMAGE}.text"),
    "number for text": ({"messages": user([{"type": "text", "text": 1}])}, f"{IMAGE}.text"),
    "audio": ({"messages": user([{"type": "input_audio"}])}, IMAGE),
    "huge top_k": ({"top_k": 10**12}, "top_k"),
    "empty stop": ({"stop": [""]}, "stop[0]"),
    "image for a text model": ({"messages": user([image("red")])}, IMAGE),
    "broken base64": (picture("data:image/png;base64,@@@"), IMAGE),
    "no image": (picture("data:image/png;base64,aGVsbG8="), IMAGE),
    "image cut short": (picture(image_url("red", 200)[:202]), IMAGE),
    "local path": (picture("/no/such/picture.png"), IMAGE),
    "file URL": (picture("file:///no/such/picture.png"), IMAGE),
    "deep nesting": ({"metadata": nested(100)}, "metadata.x.x"),
    "the template objects": ({"messages": user("break the template")}, "messages"),
    "impossible schema": (with_schema({"type": "wizard"}), "response_format"),
    "embedding model": ({"model": "minilm"}, "model"),
    "draft model": ({"model": "mtp"}, "model"),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("fields", "name"), REFUSED.values(), ids=REFUSED)
def test_is_refused_by_name(console, fields, name, stream):
    body = console.body("text", "hello", stream=stream) | fields
    response = console.http.post(CHAT, content=json.dumps(body))
    assert (response.status_code, response.json()["error"]["param"]) == (400, name), response.text
    assert console.last()["status"] == "failed"


@pytest.mark.parametrize("data", [b"", b"{", b"[]", b"\xff\xfe\x00", b"[" * 100_000])
def test_a_body_that_is_no_json_object(console, data):
    response = console.http.post(CHAT, content=data)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "body")


@pytest.mark.parametrize("name", ["gpt-4o", "text/", "../text"])
def test_an_unknown_model_is_a_404_that_lists_the_known(console, name):
    response = console.post(name)
    assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found")
    assert "text, vision" in response.json()["error"]["message"]


def test_huge_prompts_are_refused_without_tokenizing(console):
    response = console.post("text", "x" * 50_000_000)
    assert (response.status_code, response.json()["error"]["param"]) == (413, "messages[0].content")
    assert (
        console.post("text", "x" * 5_000_000).json()["error"]["code"] == "context_length_exceeded"
    )
    assert console.last()["run_id"] is None
    assert console.http.post(CHAT, content=b" " * 129_000_000).status_code == 413


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_past_the_limit_is_refused_in_the_routes_own_shape(console, chunked):
    def send(method, path, size):
        pieces = [b" " * 1_000_000] * size + [b" "]
        content = iter(pieces) if chunked else b"".join(pieces)
        response = console.http.request(method, path, content=content)
        assert response.status_code == 413
        return response.json()["error"]

    refusal = {"type": "request_too_large", "message": "The body is larger than 128 MB."}
    assert send("POST", "/v1/messages", 128) == refusal
    assert console.last()["error"] == refusal["message"]
    assert send("PATCH", "/api/settings", 1) == {
        "message": "The body is larger than 1 MB.",
        "field": "body",
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_windows_saves_it_is_read(console, encoding):
    body = json.dumps(console.body("text", "你好"), ensure_ascii=False).encode(encoding)
    assert console.http.post(CHAT, content=body).status_code == 200
    assert console.last()["preview"] == "你好"


@pytest.mark.parametrize("path", ["/v1/images/generations", "/v1/settings", "/v1/cache/reset"])
def test_the_engines_other_routes_are_out_of_reach(console, path):
    assert console.http.post(path, json={}).status_code == 404


def test_unlisted_fields_are_named_in_the_log_and_go_no_further(console):
    console.chat("text", resize_shape=[1, 1], user="me")
    assert "resize_shape" not in console.last()["parameters"]
    assert console.last()["notes"] == ["These fields have no effect here: resize_shape, user."]


def test_nulls_mean_unset(console):
    names = ("seed", "temperature", "top_p", "stream", "stop", "n", "tools", "logit_bias")
    messages = [dict.fromkeys(("name", "tool_calls", "reasoning")) | user("hello")[0]]
    assert text_of(console.chat("text", messages, **dict.fromkeys(names))) == text_of(
        console.chat("text")
    )


def test_values_that_other_local_servers_take(console):
    greedy = text_of(console.chat("text"))
    assert text_of(console.chat("text", temperature=1, top_p=0, top_k=40.0, stop="")) == greedy
    console.chat("text", max_tokens=-1, stop=greedy[1])
    assert console.last()["parameters"]["max_tokens"] > 1000


def test_unseeded_sampling_varies_and_the_logged_seed_repeats_it(console):
    texts = [text_of(console.chat("text", temperature=1, max_tokens=20)) for _ in range(3)]
    assert len(set(texts)) == 3
    seed = console.last()["parameters"]["seed"]
    assert text_of(console.chat("text", temperature=1, max_tokens=20, seed=seed)) == texts[-1]


def test_a_seed_gives_the_same_text_in_a_shared_batch(console):
    alone = text_of(console.chat("text", temperature=1, max_tokens=20, seed=7))
    with console.stream("text", temperature=1) as events:
        next(events)
        assert text_of(console.chat("text", temperature=1, max_tokens=20, seed=7)) == alone


def test_a_chat_that_nearly_fills_the_window_is_neither_summarised_nor_cut(start):
    console = start()
    console.set("text", context_length=1000)
    turns = [
        {"role": role, "content": prose(180, n)}
        for n, role in enumerate(["user", "assistant"] * 2 + ["user"])
    ]
    answer = console.chat("text", turns, max_tokens=500)
    assert answer["usage"]["prompt_tokens"] > 900
    assert answer["usage"]["total_tokens"] == 1000
    assert answer["choices"][0]["finish_reason"] == "length"
    assert console.last()["notes"] == ["The reply ended where the context window does."]


def test_remote_images_are_fetched_only_when_allowed(console):
    fetched = []

    class Pictures(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fetched.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(png("red"))

    with http.server.HTTPServer(("127.0.0.1", 0), Pictures) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        body = picture(f"http://127.0.0.1:{server.server_port}/a.png") | {"max_tokens": 4}
        assert (
            "allow_remote_images" in console.http.post(CHAT, json=body).json()["error"]["message"]
        )
        assert fetched == []
        console.set(allow_remote_images=True)
        remote = console.http.post(CHAT, json=body).json()
        server.shutdown()
    assert fetched == ["/a.png"]
    assert text_of(remote) == text_of(console.chat("vision", user([image("red")]), max_tokens=4))


def test_common_slips_get_a_hint(console):
    assert (
        "base URL with /v1"
        in console.http.post("/chat/completions", json={}).json()["error"]["message"]
    )
    assert "add ?model=ID" in console.patch(kv_bits=8).text
