"""Watching, changing settings, chatting and downloading, in Chromium."""

import concurrent.futures
import json
import re
import shutil

import pytest
from playwright.sync_api import expect

from support import fake_hub, script
from support.running import Running, command, gone, png, prose, until, user

MARKUP = '<img src=x onerror="window.ran=1"><b>bold</b>'


def press(page, name, within="body"):
    page.locator(within).get_by_role("button", name=name, exact=True).click()


def test_a_request_appears_without_a_refresh_and_can_be_cancelled(console, page):
    page.goto(console.url)
    expect(page.get_by_text("No model is loaded.")).to_be_visible()
    console.chat("text", "the first words")
    expect(page.locator("#recent")).to_contain_text("the first words")
    expect(page.locator("#models")).to_contain_text(re.compile(r"ready\s*\d+(\.\d)? MB"))
    expect(page.locator("#memory .u-legend")).to_contain_text("text")
    with console.stream("text", prose(16_000)) as events:
        expect(page.locator("#in-flight")).to_contain_text(
            re.compile(r"prefill.*[\d,]+ / 16,019", re.S)
        )
        press(page, "Cancel", "#in-flight")
        assert list(events)[-1]["error"]["code"] == "cancelled"


def test_save_and_reload_during_a_stream_loses_no_request(console, page):
    console.do("load", "text")
    old = console.model("text")
    page.goto(f"{console.url}/settings?model=text")
    with (
        concurrent.futures.ThreadPoolExecutor() as pool,
        console.stream("text", max_tokens=600) as events,
    ):
        next(events)
        page.get_by_label("KV bits").select_option("8")
        press(page, "Save and reload")
        until(
            lambda: (
                console.model("text")["run_id"] != old["run_id"]
                or console.model("text")["state"] == "stopping"
            )
        )
        waiting = pool.submit(console.chat, "text")
        assert list(events)[-1]["choices"][0]["finish_reason"] == "length"
    assert waiting.result()["usage"]["completion_tokens"] == 8
    new = console.model("text")
    assert [r["run_id"] for r in console.requests(limit=2)] == [new["run_id"], old["run_id"]]
    expect(page.locator("#facts")).to_contain_text("3 of 4 layers quantized")
    press(page, "Unload")
    expect(page.locator("#heading")).to_contain_text("MB returned")
    assert gone(old["pid"]) and gone(new["pid"])


def test_the_form_refuses_beside_the_field_rolls_back_and_restores(console, page):
    console.do("load", "other")
    page.goto(f"{console.url}/settings?model=other")
    page.get_by_label("Concurrent requests").fill("many")
    page.locator("summary", has_text="Prefix cache").click()
    page.get_by_label("SSD cache").uncheck()
    press(page, "Save")
    expect(page.locator("#error-max_concurrent")).to_contain_text("must be a whole number")
    expect(page.get_by_label("Concurrent requests")).to_be_focused()
    assert console.settings("other")["saved"]["ssd_cache"] is True

    console.set("other", top_k=5)  # a live update must keep what is half typed
    expect(page.get_by_label("Top k")).to_have_value("5")
    expect(page.get_by_label("Concurrent requests")).to_have_value("many")
    page.get_by_label("Concurrent requests").fill("3")
    press(page, "Save")
    expect(page.locator("#running-max_concurrent")).to_contain_text("Saved: 3. Running: 16.")
    expect(page.locator("#history tbody tr").first).to_contain_text("SSD cache: on → off")

    page.get_by_label("Show the settings that have no effect").check()
    page.locator("summary", has_text="W8A8 prefill").click()
    page.get_by_label("W8A8 prefill").select_option("on")
    press(page, "Save and reload")
    expect(page.locator("#save-bar")).to_contain_text("last working ones are back")
    expect(page.get_by_label("W8A8 prefill")).to_have_value("auto")
    expect(page.get_by_label("SSD cache")).to_be_checked()
    page.locator("#history tbody tr").nth(2).get_by_role("button", name="Restore").click()
    expect(page.get_by_label("SSD cache")).not_to_be_checked()


@pytest.mark.long
def test_quantization_and_speculation_are_set_in_the_form(console, page):
    page.goto(f"{console.url}/settings?model=damped")
    drafters = page.locator("#found-draft_model option").all()
    assert [one.get_attribute("value") for one in drafters] == ["dflash", "dflash-hybrid"]
    chosen = {
        "kv_bits": 4,
        "kv_group_size": 32,
        "kv_scheme": "turboquant",
        "kv_key_bits": 8,
        "kv_value_bits": 3,
    }
    chosen |= {"weight_bits": 8, "weight_mode": "mxfp8", "weight_group_size": 32}
    chosen |= {"speculation": "dflash"}
    for name, value in chosen.items():
        page.locator(f"#{name}").select_option(str(value))
    page.locator("#kv_start").fill("10")
    page.get_by_label("Draft model").fill("dflash")
    press(page, "Save and reload")
    expect(page.locator("#facts")).to_contain_text("8-bit")
    assert console.settings("damped")["running"].items() >= (chosen | {"kv_start": 10}).items()
    console.chat("damped")
    expect(page.locator("#facts")).to_contain_text("Drafts accepted")
    page.goto(f"{console.url}/models")
    expect(page.locator("#copies")).to_contain_text("8-bit mxfp8")


def test_chat_folds_reasoning_takes_images_and_stops(console, page, tmp_path):
    page.goto(f"{console.url}/chat?model=agent")
    page.get_by_role("textbox").fill(script.THINK)
    page.keyboard.press("Enter")
    expect(page.locator(".markdown")).to_have_text("Four.")
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("Let me see.")).to_be_visible()
    expect(page.locator(".timings")).to_contain_text(
        re.compile(r"First token [\d.]+ s · [\d.]+ tok/s")
    )

    press(page, "New chat")
    page.get_by_label("Model").select_option("vision")
    (tmp_path / "red.png").write_bytes(png("red"))
    page.get_by_label("Images").set_input_files(tmp_path / "red.png")
    press(page, "Send")
    expect(page.locator(".markdown p")).to_be_visible()
    press(page, "Stop")
    assert "Images or tiles encoded: 1." in console.last_when("cancelled")["notes"]


def test_markdown_in_a_reply_runs_nothing_and_fetches_nothing(console, page):
    reply = f"**strong** {MARKUP} [link](javascript:alert(1)) ![picture](/picture.png)"
    stream = f"data: {json.dumps({'choices': [{'delta': {'content': reply}}]})}\n\n"
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=stream))
    page.goto(f"{console.url}/chat")
    page.get_by_role("textbox").fill(MARKUP)
    press(page, "Send")
    expect(page.locator(".markdown strong")).to_have_text("strong")
    assert page.locator("#turns :is(img, b, a[href^=javascript])").count() == 0


def test_prompts_and_model_names_stay_text_and_a_request_replays(start, page, tiny, tmp_path):
    name = """<b onclick='x'>"名 & %s {{7}}"""
    shutil.copytree(tiny / "text", tmp_path / "odd" / name)
    console = start("--model-dir", tmp_path / "odd")
    page.goto(f"{console.url}/models")
    page.get_by_role("row").filter(has_text=name).get_by_role("button", name="Load").click()
    until(lambda: console.model(name)["state"] == "ready")
    console.chat(name, MARKUP, temperature=1)
    page.get_by_role("link", name=name).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(name)
    for path in (
        "/",
        "/models",
        "/requests",
        "/runs",
        "/runs/1",
        "/cache",
        "/compare",
        "/chat",
        "/requests/1",
    ):
        page.goto(console.url + path)
        expect(page.locator("main")).to_contain_text(name)
        assert page.locator("main :is(b, img[src=x])").count() == 0
    expect(page.locator(".message pre")).to_have_text(MARKUP)

    press(page, "Copy as curl")
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()").startswith(
        f"curl -N {console.url}/v1/chat/completions"
    )
    reply = page.locator("#reply pre").inner_text()
    press(page, "Replay")
    expect(page.get_by_role("heading", level=1)).to_have_text("Request 2")
    expect(page.locator("#reply pre")).to_have_text(reply)


def test_the_prompt_view_shows_the_exact_text_and_what_was_changed(console, page):
    billing = "x-anthropic-billing-header: cch=1;"
    console.anthropic.messages.create(
        model="agent", system=billing, messages=user("<b>Hi</b>"), max_tokens=1
    )
    page.goto(f"{console.url}/requests/{console.last()['id']}")
    page.locator("#prompt summary").click()
    view = page.locator("#prompt-text")
    expect(view).to_contain_text("This is the text that the model was given.")
    expect(view.locator("li")).to_contain_text("billing line was left out")
    prompt = "<|im_start|>user\n<b>Hi</b><|im_end|>\n<|im_start|>assistant\n"
    assert view.locator("pre").text_content() == prompt

    console.chat("agent", "Hi", max_tokens=1, enable_thinking=True)
    console.set("agent", thinking="forced")
    page.goto(f"{console.url}/requests/{console.last()['id']}")
    page.locator("#prompt summary").click()
    expect(view).to_contain_text("The model was given another text then.")
    console.set("agent", thinking="off")


@pytest.mark.long
def test_a_download_shows_its_size_then_cancels_resumes_and_is_deleted(page, tiny, tmp_path):
    files = {file.name: file.read_bytes() for file in (tiny / "text").iterdir()}
    files["model.safetensors"] += bytes(25_000_000)
    with fake_hub.serving(files) as hub:
        env = {"HF_ENDPOINT": hub.url}
        assert (
            "is gated"
            in command(
                tmp_path / "home", "serve", "--port", 0, "--model", "org/gated", env=env, status=2
            ).stderr
        )
        console = Running(tmp_path / "home", env=env)
        try:
            page.goto(f"{console.url}/models")
            expect(page.get_by_text("No models were found.")).to_be_visible()
            for model_id, words in (
                ("org/none", "has no model"),
                ("../x", "no Hugging Face id"),
                ("org/good", "fits"),
            ):
                page.get_by_label("Get a model").fill(model_id)
                press(page, "Search")
                expect(page.locator("#offer")).to_contain_text(words)
            expect(page.locator("#offer")).to_contain_text("26.9 MB to download")
            page.locator("#offer").get_by_role("button", name="Download").click()
            expect(page.locator("#jobs")).to_contain_text("10.5 MB / 26.9 MB")
            press(page, "Cancel")
            expect(page.locator("#found")).to_contain_text("download is not finished")
            hub.flowing.set()
            press(page, "Resume")
            expect(page.get_by_role("button", name="Load", exact=True)).to_be_visible()
            folder = console.home / "models/org/good"
            assert {file.name: file.read_bytes() for file in folder.iterdir()} == files
            assert [start > 10e6 for name, start in hub.fetched if name == "model.safetensors"] == [
                False,
                True,
            ]
            press(page, "Delete")
            expect(page.get_by_text("No models were found.")).to_be_visible()
            assert not folder.parent.exists()
        finally:
            console.stop()
