"""Keys, profiles, a client's set-up, conversations, usage and kept chats, in a browser."""

import httpx
from playwright.sync_api import expect

from support import script
from support.running import png, until, user


def test_a_key_is_shown_once_and_revoked(console, page):
    def status(key):
        headers = {"x-api-key": key}
        return httpx.get(f"{console.url}/v1/models", headers=headers, trust_env=False).status_code

    page.goto(f"{console.url}/keys")
    for _ in range(2):
        page.get_by_label("Who or what is it for?").fill("<i>guest</i>")
        page.get_by_role("button", name="Make a key").click()
        expect(page.locator("#keys")).to_contain_text("<i>guest</i>")
    expect(page.locator("#key-problem")).to_contain_text("is taken")
    page.get_by_role("button", name="Copy").click()
    key = until(lambda: page.evaluate("navigator.clipboard.readText()"))
    assert status(key) == 200
    page.reload()
    assert key not in page.content()
    page.get_by_role("button", name="Revoke").click()
    expect(page.locator("#keys")).to_contain_text("There are no keys yet")
    assert status(key) == 401


def test_profiles_are_added_changed_and_deleted_on_the_models_page(console, page):
    def saved():
        return console.settings("agent")["saved"]["profiles"]

    page.goto(f"{console.url}/settings?model=agent")
    page.get_by_text("New profile").click()
    form = page.locator("#profiles details[open]")
    form.get_by_label("Name").fill("deep")
    form.get_by_label("Thinking", exact=True).select_option("on")
    form.get_by_label("Temperature").fill("9")
    form.get_by_role("button", name="Add the profile").click()
    expect(page.locator("#notice")).to_contain_text("In the profile 'deep': temperature")
    form.get_by_label("Temperature").fill("0.6")
    form.get_by_role("button", name="Add the profile").click()
    page.get_by_text("agent:deep").click()
    expect(form.get_by_label("Temperature")).to_have_value("0.6")
    assert saved() == {"deep": {"temperature": 0.6, "thinking": "on"}}

    form.get_by_label("Name").fill("think")
    form.get_by_label("Temperature").fill("")
    form.get_by_role("button", name="Save the profile").click()
    page.get_by_text("agent:think").click()
    page.locator("#settings").get_by_label("Top k").fill("5")
    page.get_by_role("button", name="Save", exact=True).click()
    until(lambda: console.settings("agent")["saved"]["top_k"] == 5)
    assert saved() == {"think": {"thinking": "on"}}
    form.get_by_role("button", name="Delete").click()
    until(lambda: saved() == {})

    page.get_by_text("Connect a client").click()
    page.get_by_text("Claude Code").click()
    page.get_by_role("button", name="Copy").nth(1).click()
    copied = until(lambda: page.evaluate("navigator.clipboard.readText()"))
    assert console.url in copied and "CLAUDE_CODE_MAX_CONTEXT_TOKENS=16384" in copied


def test_a_conversation_is_charted_and_its_long_request_opens_with_what_is_new(console, page):
    tools, history = [{"type": "function", "function": script.TOOL}], user("The first question.")
    for number in range(3):
        console.chat("agent", history, tools=tools)
        ids = [f"{number}{letter}" for letter in ("ab" if number < 2 else "abcdefghijklmn")]
        calls = [
            {"id": one, "type": "function", "function": {"name": f"call_{one}", "arguments": "{}"}}
            for one in ids
        ]
        history += [{"role": "assistant", "content": "", "tool_calls": calls}]
        history += [
            {"role": "tool", "tool_call_id": one, "content": f"result {one}"} for one in ids[::-1]
        ]
    page.goto(f"{console.url}/conversations")
    page.get_by_role("link", name="The first question.").click()
    expect(page.locator("#charts canvas")).to_have_count(2)
    console.chat("agent", history, tools=tools)
    page.locator("#turns").get_by_role("link", name="4", exact=True).click()

    expect(page.locator("#new .call")).to_contain_text(["call_2a({})", "call_2b({})"])
    expect(page.locator("#new .call")).to_contain_text(["result 2a", "result 2b"])
    expect(page.locator("#new .call", has_text="Its result")).to_have_count(14)
    console.set(max_queue=63)  # a live update must leave the messages in place
    for folded in ("result 1a", script.TOOL["description"]):
        expect(page.locator("pre", has_text=folded)).to_be_hidden()
    page.get_by_text("Earlier messages: 7").click()
    page.locator("#messages summary", has_text="call_1a").click()
    expect(page.get_by_text("result 1a")).to_be_visible()
    expect(page.get_by_text("result 2a", exact=True).first).to_be_visible()

    page.get_by_role("link", name="Usage").click()
    expect(page.locator("#charts canvas")).to_have_count(2)
    page.get_by_label("Colours").select_option("key")
    page.get_by_role("button", name="Show").click()
    expect(page.locator("#requests-by-day")).to_contain_text("No named key")


def test_chats_outlast_a_refresh(console, page, tmp_path):
    def say(text):
        page.get_by_role("textbox").fill(text)
        page.keyboard.press("Enter")

    page.goto(f"{console.url}/chat?model=agent")
    say(script.THINK)
    expect(page.locator(".timings")).to_be_visible()
    page.reload()
    expect(page.locator(".markdown")).to_have_text("Four.")
    say(script.BRIEF)
    expect(page.locator(".timings:visible")).to_have_count(2)
    sent = console.api("GET", f"requests/{console.last()['id']}")["body"]["messages"]
    assert [message["content"] for message in sent] == [script.THINK, "Four.", script.BRIEF]

    page.get_by_role("button", name="New chat").click()
    page.get_by_label("Model").select_option("vision")
    (tmp_path / "red.png").write_bytes(png("red"))
    page.get_by_label("Images").set_input_files(tmp_path / "red.png")
    say("What is this?")
    expect(page.get_by_label("Earlier chats")).to_contain_text("What is this?")
    page.goto(f"{console.url}/chat")  # in the middle of a reply that never ends
    expect(page.locator(".asked img")).to_have_count(1)
    expect(page.get_by_label("Model")).to_have_value("vision")
    page.get_by_role("button", name="Delete").click()
    expect(page.get_by_label("Earlier chats")).not_to_contain_text("What is this?")
    page.get_by_label("Earlier chats").select_option(label=script.THINK)
    expect(page.locator(".asked")).to_have_text([script.THINK, script.BRIEF])

    other = page.context.new_page()
    other.goto(page.url)
    expect(other.locator(".asked")).to_have_count(2)
    for tab, text in ((page, "From one tab."), (other, "From another.")):
        tab.get_by_role("textbox").fill(text)
        tab.keyboard.press("Enter")
        expect(tab.locator(".turn.panel")).to_have_count(3)
    page.reload()
    expect(page.locator(".asked")).to_contain_text(["From one tab.", "From another."])
