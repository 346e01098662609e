"""Pages whose console restarts, or whose login ends."""

import json
import re
import socket

import httpx
import pytest
from playwright.sync_api import expect

from support.lab import add_fake
from support.running import Running

KEY = "open-sesame"
STREAM = re.compile(r"[?&]live=1")


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, tiny):
    """It has a key, and comes back on the same port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    home = tmp_path_factory.mktemp("guarded") / "home"
    console = Running(home, "--model-dir", tiny, "--port", port, key=KEY)
    add_fake(console.home, "fake")
    console.set("text", engine="fake")
    yield console
    console.stop()


def log_in(page):
    page.get_by_label("The API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.get_by_role("navigation", name="Pages")).to_be_visible()


def say(page, text):
    page.get_by_role("textbox").fill(text)
    page.keyboard.press("Enter")


@pytest.mark.long
def test_the_badge_stays_in_sight_for_as_long_as_the_page_is_frozen(guarded, page):
    page.goto(f"{guarded.url}/settings?model=text")
    log_in(page)
    page.route(STREAM, lambda route: route.fulfill(status=502, body="Bad Gateway"))
    page.reload()
    badge = page.get_by_text("The console does not answer")
    expect(badge).to_be_visible()
    page.get_by_text("New profile").click()
    expect(page.get_by_role("button", name="Add the profile")).to_be_visible()
    assert badge.is_visible()
    expect(badge).to_be_in_viewport()
    guarded.set("text", top_k=9)
    page.unroute(STREAM)
    expect(page.locator("#top_k")).to_have_value("9")
    expect(badge).to_be_hidden()


@pytest.mark.long
def test_after_a_restart_pages_lead_to_the_login_and_chat_offers_it(guarded, page):
    page.goto(f"{guarded.url}/settings?model=text")
    log_in(page)
    chat = page.context.new_page()
    chat.goto(f"{guarded.url}/chat?model=text")
    say(chat, "Before")
    expect(chat.locator(".markdown")).to_have_text("All is quite well.")
    expect(chat.get_by_role("button", name="Send")).to_be_visible()

    guarded.stop()
    expect(page.get_by_text("The console does not answer")).to_be_visible()
    say(chat, "Meanwhile")
    expect(chat.locator(".problem").last).to_have_text("The console does not answer")
    guarded.start()
    expect(page.get_by_label("The API key")).to_be_visible()

    say(chat, "After")
    chat.get_by_role("link", name="Log in").click()
    log_in(chat)
    expect(chat.locator(".asked").first).to_have_text("Before")
    expect(chat.get_by_role("textbox")).to_have_value("After")
    expect(chat.locator("main")).not_to_contain_text("Bearer")
    chat.get_by_role("button", name="Send").click()
    expect(chat.locator(".markdown").last).to_have_text("All is quite well.")
    log_in(page)
    assert page.url == f"{guarded.url}/settings?model=text"


def test_logging_out_ends_this_login_in_every_tab_and_no_other(guarded, page):
    elsewhere = httpx.Client(base_url=guarded.url, trust_env=False)
    elsewhere.post("/login", data={"key": KEY})
    page.goto(f"{guarded.url}/requests")
    expect(page.get_by_role("button", name="Log out")).to_have_count(0)
    log_in(page)
    cookies = {cookie["name"]: cookie["value"] for cookie in page.context.cookies()}
    copied = httpx.Client(base_url=guarded.url, cookies=cookies, trust_env=False)
    assert copied.get("/logout").status_code == 405
    assert copied.get("/api/models").status_code == 200
    tab = page.context.new_page()
    with tab.expect_response(STREAM):
        tab.goto(guarded.url)

    page.get_by_role("button", name="Log out").click()
    expect(page.get_by_label("The API key")).to_be_visible()
    expect(tab.get_by_label("The API key")).to_be_visible()
    assert copied.get("/api/models").status_code == 401
    assert elsewhere.get("/api/models").status_code == 200
    page.go_back()
    expect(page.get_by_label("The API key")).to_be_visible()


def test_a_long_chat_reopens_at_its_end(guarded, page):
    reply = {"choices": [{"delta": {"content": "A line.\n\n" * 20 + "The end."}}]}
    stream = f"data: {json.dumps(reply)}\n\n"
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=stream))
    page.goto(f"{guarded.url}/chat?model=text")
    log_in(page)
    for number in range(3):
        say(page, f"Question {number}")
        expect(page.get_by_text("The end.")).to_have_count(number + 1)
        expect(page.get_by_role("button", name="Send")).to_be_visible()
    page.get_by_role("link", name="Chat", exact=True).click()
    page.wait_for_url(re.compile("/chat#"))
    expect(page.get_by_text("The end.").nth(2)).to_be_in_viewport()
    page.get_by_role("button", name="New chat").click()
    page.get_by_label("Earlier chats").select_option(label="Question 0")
    expect(page.get_by_text("The end.").nth(2)).to_be_in_viewport()
