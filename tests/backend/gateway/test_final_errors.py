"""An error that is final is not sent again by the clients that retry by themselves."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from support.lab import add_fake
from support.running import user

# Codex 0.177 sends a request again after any other.
CODEX_STATUS, CODEX_CODE = 400, "invalid_prompt"


def ask_openai(console, model, prompt):
    client = console.openai.with_options(max_retries=2)
    client.chat.completions.create(model=model, messages=user(prompt))


def ask_anthropic(console, model, prompt):
    client = console.anthropic.with_options(max_retries=2)
    client.messages.create(model=model, messages=user(prompt), max_tokens=8)


def cancel_when_running(console):
    console.api("POST", f"requests/{console.last_when('prefill')['id']}/cancel")


def test_the_sdks_send_it_once(quick):
    add_fake(quick.home, "broken", "crash")
    quick.set("vision", engine="broken")
    quick.set(keep_alive_seconds=0.05, stall_seconds=1)
    for ask in (ask_openai, ask_anthropic):
        # The first fails to load. The second stalls its worker after the answer has begun.
        for model, prompt in (("vision", "Hi"), ("text", "hang")):
            before = len(quick.requests())
            with pytest.raises((openai.APIError, anthropic.APIError)):
                ask(quick, model, prompt)
            assert len(quick.requests()) == before + 1, (ask, model)


def test_a_crash_may_be_tried_again(quick):
    add_fake(quick.home, "dying", "die")
    quick.set("text", engine="dying")
    response = quick.post("text")
    assert (response.status_code, response.headers.get("x-should-retry")) == (502, None)


def test_codex_gets_a_final_error_in_the_forms_that_it_takes_for_final(quick):
    body = {"model": "text", "input": "hang", "stream": True}

    def cancelled(**headers):
        with ThreadPoolExecutor() as pool:
            asking = pool.submit(quick.http.post, "/v1/responses", json=body, headers=headers)
            cancel_when_running(quick)
        return asking.result()

    quick.set(keep_alive_seconds=600)
    assert cancelled().status_code == 499
    refused = cancelled(originator="codex_exec")
    assert (refused.status_code, refused.json()["error"]["code"]) == (CODEX_STATUS, "cancelled")

    quick.set(keep_alive_seconds=0.05)
    with quick.http.stream("POST", "/v1/responses", json=body) as response:
        cancel_when_running(quick)
        *_, failed, error = (json.loads(x[6:]) for x in response.iter_lines() if x[:6] == "data: ")
    assert failed["response"]["error"]["code"] == CODEX_CODE
    assert failed["response"]["error"]["message"] == "The admin cancelled this request."
    assert error["code"] == "cancelled"


def test_a_client_that_resends_it_all_the_same_gets_the_same_error_at_once(quick):
    body = {"model": "text", "messages": user("hang"), "max_tokens": 8}
    quick.set(keep_alive_seconds=0.05)
    with quick.http.stream("POST", "/v1/messages", json=body | {"stream": True}) as response:
        cancel_when_running(quick)
        assert b"The admin cancelled" in response.read()
    for headers in ({"user-agent": "claude-cli/2.1.358"}, {"x-stainless-retry-count": "1"}):
        assert quick.http.post("/v1/messages", json=body, headers=headers).status_code == 499
        assert quick.last()["run_id"] is None
    with quick.connect_to("messages", body):  # as a person may
        assert quick.last_when("prefill")
