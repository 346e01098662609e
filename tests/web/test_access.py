"""No web page can drive the console, and a key guards all of it."""

import httpx
import pytest

from support.running import command

KEY = "correct-horse-battery"
FOREIGN = {"origin": "http://pages.example"}
PREFLIGHT = {
    "access-control-request-method": "POST",
    "access-control-request-headers": "authorization",
}


@pytest.mark.parametrize(
    "headers",
    [
        FOREIGN,
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"host": "rebound.example"},
        {"host": "localhost.rebound.example", "origin": "http://localhost.rebound.example"},
        {"sec-fetch-site": "cross-site"},
    ],
    ids=str,
)
def test_other_pages_and_names_are_refused(console, headers):
    for method, path in (
        ("PATCH", "/api/settings"),
        ("POST", "/cache/clear"),
        ("GET", "/v1/models"),
        ("GET", "/"),
    ):
        assert (
            console.http.request(method, path, json={"max_queue": 1}, headers=headers).status_code
            == 403
        )
    assert console.settings("")["saved"]["max_queue"] == 64


def test_its_own_pages_and_links_to_it_are_let_in(console):
    assert console.http.post("/cache/clear", headers={"origin": console.url}).status_code == 204
    followed = console.http.get(
        "/", headers={"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate"}
    )
    assert followed.status_code == 200
    assert "frame-ancestors 'none'" in followed.headers["content-security-policy"]


def test_an_allowed_origin_reaches_v1_and_nothing_else(console):
    assert console.patch(allowed_origins=["*"]).status_code == 422
    console.set(allowed_origins=[FOREIGN["origin"]])
    asking = FOREIGN | PREFLIGHT
    preflight = console.http.options("/v1/chat/completions", headers=asking)
    assert preflight.headers["access-control-allow-headers"] == "authorization"
    assert (
        console.http.get("/v1/models", headers=FOREIGN).headers["access-control-allow-origin"]
        == FOREIGN["origin"]
    )
    assert console.http.get("/api/models", headers=FOREIGN).status_code == 403
    assert console.http.options("/api/models", headers=asking).status_code == 403
    console.set(allowed_origins=[])
    assert console.http.options("/v1/chat/completions", headers=asking).status_code == 403


def test_the_network_needs_a_key(tmp_path):
    assert "--api-key" in command(tmp_path / "home", "serve", "--host", "0.0.0.0", status=2).stderr


def test_a_key_guards_the_api_and_the_pages_and_is_never_written(start):
    console = start(key=KEY)
    stranger = httpx.Client(base_url=console.url, trust_env=False)
    assert stranger.get("/health").status_code == 200
    for path in ("/v1/models", "/api/requests", "/metrics"):
        assert stranger.get(path).status_code == 401
        assert stranger.get(path, headers={"authorization": "Bearer wrong"}).status_code == 401
        assert stranger.get(path, headers={"x-api-key": KEY}).status_code == 200
    console.set(allowed_origins=[FOREIGN["origin"]])
    assert stranger.options("/v1/messages", headers=FOREIGN | PREFLIGHT).is_success
    refused = stranger.post("/v1/messages", headers=FOREIGN)
    assert refused.status_code == 401
    assert refused.headers["access-control-allow-origin"] == FOREIGN["origin"]
    assert stranger.post("/v1/messages").json()["error"]["type"] == "authentication_error"
    assert stranger.get("/requests?live=1").headers["location"].startswith("/login")
    assert stranger.post("/login", data={"key": "wröng"}).status_code == 401
    assert (
        stranger.post("/login?next=//elsewhere.example", data={"key": KEY}).headers["location"]
        == "/"
    )
    assert stranger.get("/requests").status_code == 200

    console.openai.chat.completions.create(**console.body("text", "hello"))
    console.anthropic.messages.create(**console.body("text", "hello"))
    assert KEY not in console.http.get("/requests/1/curl").text
    console.stop()
    written = [console.output, *filter(lambda path: path.is_file(), console.home.rglob("*"))]
    assert not [path for path in written if KEY.encode() in path.read_bytes()]
