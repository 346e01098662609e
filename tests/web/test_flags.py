"""A yes or a no, in a query, a form or a body, means what it says or is refused by name."""

import os
import pty
import subprocess

import pytest

from support.lab import add_fake
from support.running import COMMAND, until

TEXT = {"model": "text"}


@pytest.fixture(scope="module", autouse=True)
def one_request(console):
    add_fake(console.home, "fake")
    console.set("text", engine="fake")
    console.chat("text")


@pytest.mark.parametrize(
    ("words", "meaning"),
    [(("true", "True", "1", "yes", "on"), True), (("false", "False", "0", "no", "off"), False)],
)
def test_a_query_means_what_it_says(console, words, meaning):
    for word in words:
        assert console.operate("load", "text", wait=word).status_code == (200 if meaning else 202)
        assert (console.requests(flagged=word) == []) == meaning
        with console.http.stream("GET", "/runs", params={"live": word}) as page:
            assert ("event-stream" in page.headers["content-type"]) == meaning


def test_no_seconds_are_not_all_time(console):
    assert (len(console.requests(within=3600)) > 0, console.requests(within=0)) == (True, [])


@pytest.mark.parametrize(
    ("method", "path", "body", "field"),
    [
        ("POST", "models/load?wait=please", TEXT, "wait"),
        ("POST", "models/load?wait", TEXT, "wait"),
        ("POST", "models/unload", TEXT | {"force": "true"}, "force"),
        ("POST", "models/unload", TEXT | {"force": 1}, "force"),
        ("POST", "models/reload", TEXT | {"force": True}, "force"),
        ("GET", "requests?flagged=maybe", None, "flagged"),
    ],
)
def test_the_api_refuses_the_rest_by_name(console, method, path, body, field):
    response = console.http.request(method, f"/api/{path}", json=body)
    assert (response.status_code, response.json()["error"]["field"]) == (400, field)
    assert field in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "form", "field"),
    [
        ("/models/unload", TEXT | {"force": "maybe"}, "force"),
        ("/models/reload", TEXT | {"force": "true"}, "force"),
        ("/cache/clear", {"unusable": "maybe"}, "unusable"),
        ("/settings", {"confirmed": "maybe"}, "confirmed"),
        ("/settings", {"then": "relaod"}, "then"),
        ("/settings/restore", TEXT, "revision"),
    ],
)
def test_a_form_refuses_the_rest_by_name(console, path, form, field):
    response = console.http.post(path, data=form)
    assert response.status_code == 400
    assert field in response.text.partition('class="banner bad"')[2]


def test_a_form_that_says_no_to_force_lets_a_request_finish(console):
    add_fake(console.home, "slow", "slow=0.3")
    console.set("other", engine="slow")
    with console.stream("other") as events:
        next(events)
        console.http.post("/models/unload", data={"model": "other", "force": "false"})
        assert list(events)[-1]["choices"][0]["finish_reason"] == "stop"
    until(lambda: console.model("other")["state"] == "unloaded")


def test_a_script_confirms_the_loss_of_a_profile(console):
    console.set("agent", profiles={"think": {}})
    for confirmed, status, left in (("no", 409, ["think"]), ("yes", 204, [])):
        form = {"model": "agent", "revision": 0, "confirmed": confirmed}
        assert console.http.post("/settings/restore", data=form).status_code == status
        assert list(console.settings("agent")["saved"]["profiles"]) == left


def test_the_command_asks_at_a_terminal_before_it_deletes_a_profile(console):
    console.set("agent", profiles={"think": {}})
    arguments = ["settings", "--model", "agent", 'profiles={"other": {}}', "--home", console.home]
    for answer, status, left in ((b"n\n", 130, ["think"]), (b"y\n", 0, ["other"])):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        done = subprocess.run([COMMAND, *arguments], stdin=terminal, capture_output=True, text=True)
        os.close(keyboard)
        os.close(terminal)
        assert (done.returncode, "refused: think." in done.stderr) == (status, True)
        assert list(console.settings("agent")["saved"]["profiles"]) == left
