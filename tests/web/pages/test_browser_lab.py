"""Diagnosis and comparison in Chromium; then every page for accessibility, fit and language."""

import re
from pathlib import Path

import axe_playwright_python
import pytest
from playwright.sync_api import expect

from support import crowded
from support.lab import add_fake, converse, write_workload
from support.layout import layout_faults, unfold
from support.other_server import OtherServer
from support.running import text_of, until

AXE = Path(axe_playwright_python.__file__).with_name("axe.min.js").read_text()
PROMPT = "Count from 1 to 30."
# A busy machine takes minutes over the real model's replies.
DIAGNOSIS_MS = 500_000


@pytest.mark.long
def test_a_real_loop_is_flagged_live_diagnosed_and_fixed(console, page):
    harmless = {"max_concurrent": 4, "prefill_step_size": 128, "hot_cache_gb": 0.5}
    console.reload("smollm", kv_bits=2, **harmless)
    page.goto(console.url)
    with console.stream("smollm", PROMPT, max_tokens=2000):
        expect(page.locator("#in-flight .flag")).to_have_text("loop")
    console.last_when("cancelled")
    console.chat("smollm", PROMPT, max_tokens=48)
    page.goto(f"{console.url}/requests/{console.last()['id']}")
    expect(page.locator("#reply mark")).to_contain_text("from from from")

    page.get_by_role("button", name="Diagnose").click()
    expect(page.locator("#steps")).to_contain_text("With the bad settings", timeout=DIAGNOSIS_MS)
    expect(page.locator("#conclusion")).to_contain_text(
        "With kv_bits=2, 8 of 8 replies are bad, against 0 of 8", timeout=DIAGNOSIS_MS
    )
    assert console.http.get(f"{page.url}/report.json").json()["culprit"] == {"kv_bits": 2}
    page.get_by_role("button", name="Apply the fix and reload").click()
    page.wait_for_url("**/settings?model=smollm")
    assert text_of(console.chat("smollm", PROMPT, max_tokens=48)).startswith("1. 1\n2. 2")
    assert console.last()["findings"] == []
    assert console.settings("smollm")["running"].items() >= {"kv_bits": None, **harmless}.items()
    assert [(run["flagged"], run["requests"]) for run in console.runs("smollm")] == [(0, 1), (2, 2)]
    console.do("unload", "smollm")


def compare(console, page, file, variants):
    page.goto(f"{console.url}/compare?model=text")
    page.get_by_text("Time, repeats and typed variants").click()
    page.get_by_label("Variants to run").fill(variants)
    page.get_by_label("Or a file").set_input_files(file)
    page.get_by_label("this many repeats").fill("2")
    page.get_by_role("button", name="Compare").click()


@pytest.mark.long
def test_a_comparison_of_an_uploaded_workload(console, page, tmp_path):
    for name, options in {
        "fine": [],
        "looping": ["loop=1", "hold=100"],
        "slow": ["slow=5"],
    }.items():
        add_fake(console.home, name, *options)
    (tmp_path / "bad.csv").write_text("id;Prompt\n1;a;b")
    compare(console, page, tmp_path / "bad.csv", "default\nsaved")
    expect(page.locator("#notice")).to_contain_text("bad.csv, line 2")

    file = write_workload(tmp_path, "hello")
    compare(console, page, file, "engine=slow\nengine=slow")
    expect(page.locator("#steps")).to_contain_text("Run 1 of 4")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#heading")).to_contain_text("cancelled")

    compare(console, page, file, "engine=fine\nengine=looping")
    expect(page.locator("#conclusion")).to_contain_text("looping takes")
    expect(page.locator("#conclusion")).to_contain_text("now gets a bad one. The fault is a loop.")
    page.get_by_text("All figures and verdicts").click()
    expect(page.get_by_role("row", name="Memory baseline")).to_contain_text("higher")
    expect(page.locator("#curves canvas")).to_have_count(2)
    expect(page.locator("#output-1 mark").last).to_contain_text("round and round")
    report = f"{page.url}/report.json"
    private, whole = (console.http.get(report, params={"prompts": word}) for word in ("no", "yes"))
    assert private.text == console.http.get(report).text != whole.text


@pytest.mark.long
def test_variants_are_built_from_controls_and_the_better_is_applied(start, page):
    console = start()
    add_fake(console.home, "lean")
    add_fake(console.home, "greedy", "hold=100")
    console.reload("text", engine="greedy", aliases=["mine"])
    console.chat("text", "my own request")
    page.goto(f"{console.url}/compare")
    expect(page.get_by_label("Is this version worse")).to_be_checked()
    expect(page.locator("#variant-1-engine")).to_have_value("lean")

    page.get_by_label("What does KV quantization cost me?").check()
    expect(page.locator("#variant-2-kv_bits")).to_have_value("4")
    expect(page.locator("#estimate")).to_contain_text("greedy cannot run kv_bits=8")
    page.get_by_label("Which of these two models?").check()
    expect(page.locator("#variant-1-model")).not_to_have_value("text")
    page.get_by_label("Is this version worse").check()
    expect(page.locator("#variant-1-engine")).to_be_visible()
    page.get_by_label("Pick 1").check()
    page.locator("#add-1").select_option("top_k")
    page.locator("#variant-1-top_k").fill("3")
    page.get_by_role("button", name="Add a variant").click()
    page.locator("#variant-2").get_by_role("button", name="Remove").click()
    expect(page.locator(".variant")).to_have_count(2)
    expect(page.get_by_label("Pick 1")).to_be_checked()
    page.get_by_text("Time, repeats and typed variants").click()
    page.get_by_label("Minutes").fill("0.1")
    page.get_by_role("button", name="Compare", exact=True).click()

    expect(page.locator("#conclusion")).to_contain_text("less memory", timeout=DIAGNOSIS_MS)
    expect(page.locator("#figures table")).to_be_hidden()
    assert console.http.get(f"{page.url}/report.json").json()["workload"]["title"] == "request 1"
    assert console.settings("text")["saved"]["engine"] == "greedy"
    page.get_by_role("button", name="Apply engine=lean,top_k=3").click()
    page.wait_for_url("**/settings?model=text")
    saved = console.settings("text")["saved"]
    assert (saved["engine"], saved["top_k"], saved["aliases"]) == ("lean", 3, ["mine"])
    assert console.runs()[0]["engine"] == "lean"


@pytest.mark.long
def test_a_conversation_is_replayed_from_its_page_to_ask_about_4_bits(console, page):
    converse(console, 3)
    page.goto(f"{console.url}/conversations/{console.last()['conversation']}")
    page.get_by_role("button", name="Replay and compare").click()
    page.get_by_label("Is 4-bit good enough?").check()
    expect(page.locator("#variant-1-weight_bits")).to_have_value("4")
    expect(page.locator("#replayed")).to_contain_text("It has 3 requests")
    page.get_by_text("Time, repeats and typed variants").click()
    page.get_by_label("this many repeats").fill("1")
    page.get_by_role("button", name="Compare", exact=True).click()
    conclusion = page.locator("#conclusion")
    expect(conclusion).to_contain_text("the mean KL divergence is", timeout=DIAGNOSIS_MS)
    expect(conclusion).to_contain_text("Weight bits: off → 4")
    expect(page.locator("#curves canvas")).to_have_count(4)
    expect(page.get_by_role("group", name="First token by turn")).to_be_visible()
    assert "null" not in page.locator("main").inner_text()
    assert "| Turn 3 |" in console.http.get(f"{page.url}/report.md").text


@pytest.mark.long
def test_a_tuning_starts_from_the_models_page(console, page):
    console.chat("text", "tune on this")
    page.goto(f"{console.url}/settings?model=text")
    page.get_by_role("button", name="Tune").click()
    page.get_by_label("Make it take less memory").check()
    page.get_by_label(f"Pick {console.last()['id']}").check()
    page.get_by_label("Minutes").fill("0.2")
    page.get_by_role("button", name="Tune").click()
    expect(page.locator("#time-left")).to_be_visible()
    expect(page.locator("#conclusion")).to_contain_text("Nothing better", timeout=DIAGNOSIS_MS)
    expect(page.locator("#tried")).to_contain_text("kv_bits=2")


@pytest.fixture(scope="module")
def every_page(console, tiny, own_models):
    """With the longest names and totals, and with the trials of the tests above."""
    trials = re.findall(r'href="(/trials/\d+)"', console.http.get("/compare").text)
    crowded.link_models(own_models, tiny)
    server = OtherServer(crowded.unbroken("Served", 110))
    yield [*crowded.fill(console, server), *sorted(set(trials))]
    server.stop()


def violations(page):
    page.evaluate(AXE)
    found = page.evaluate("axe.run()")["violations"]
    return [(rule["id"], node["html"][:120]) for rule in found for node in rule["nodes"]]


@pytest.mark.long
@pytest.mark.parametrize(
    ("scheme", "width", "language"),
    [
        ("light", 1280, "en"),
        ("dark", 800, "zh-Hans"),
        ("dark", 390, "en"),
        ("light", 390, "zh-Hans"),
    ],
)
def test_every_page_passes_axe_and_fits(console, page, every_page, scheme, width, language):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 800})
    page.set_extra_http_headers({"accept-language": language})
    faults = {}
    with crowded.in_flight(console) as unfinished:
        for path in [unfinished, *every_page]:
            page.goto(console.url + path)
            expect(page.locator("html")).to_have_attribute("lang", language)
            unfold(page)
            faults[path] = violations(page) + layout_faults(page)
    assert {path: found for path, found in faults.items() if found} == {}


@pytest.mark.long
def test_every_control_is_reached_by_keyboard_and_keeps_its_focus(console, page, every_page):
    # Arrow keys lead from the checked radio button to the others.
    inputs = "input:not([type=hidden], [type=radio]:not(:checked))"
    controls = f":is(a[href], button, select, textarea, summary, {inputs})"
    visible = f"[...document.querySelectorAll('{controls}')].filter(e => e.checkVisibility())"
    for path in every_page:
        page.goto(console.url + path)
        page.evaluate(
            "window.reached = new Set(); addEventListener('focusin', e => reached.add(e.target))"
        )
        for _ in range(page.evaluate(f"{visible}.length") + 3):
            page.keyboard.press("Tab")
        assert (
            page.evaluate(f"{visible}.filter(e => !reached.has(e)).map(e => e.outerHTML)") == []
        ), path

    console.do("load", "text")
    page.goto(console.url)
    unload = page.locator("#models tr", has_text="text").get_by_role("button", name="Unload")
    unload.focus()
    console.chat("text", "a new row")
    expect(page.locator("#recent")).to_contain_text("a new row")
    page.keyboard.press("Enter")
    until(lambda: console.model("text")["state"] == "unloaded")


@pytest.mark.long
def test_live_updates_follow_the_browsers_language(console, browser):
    page = browser.new_page(locale="zh-CN")
    page.goto(console.url)
    console.chat("text", "live in Chinese")
    expect(page.get_by_role("row").filter(has_text="live in Chinese").last).to_contain_text("完成")
    page.close()
    assert (
        "Overview"
        in console.http.get("/", headers={"accept-language": "fr, en;q=0.8, zh;q=0.5"}).text
    )


def test_logging_in(start, page):
    console = start(key="open-sesame")
    page.goto(f"{console.url}/runs")
    assert violations(page) == []
    for key in ("wrong", "open-sesame"):
        page.get_by_label("The API key").fill(key)
        page.keyboard.press("Enter")
        expect(
            page.get_by_text("That is not the key." if key == "wrong" else "There are no runs yet.")
        ).to_be_visible()
