"""The forecast follows the form, and a notice's buttons act."""

from playwright.sync_api import expect

from support.lab import add_fake
from support.running import until


def test_the_forecast_follows_the_form_before_anything_is_saved(start, wide, page):
    console = start("--model-dir", wide)
    console.set(memory_limit_gb=0.3)
    page.goto(f"{console.url}/settings?model=wide")
    fits = console.api("GET", "forecast", model="wide")["largest_context"]
    expect(page.locator("#forecast")).to_contain_text(f"Fits up to {fits:,} tokens")
    expect(page.locator("#forecast")).to_contain_text("From the architecture")
    expect(page.locator("#forecast canvas")).to_be_visible()

    page.locator("#kv_bits").select_option("4")
    expect(page.locator("#forecast")).to_contain_text("with the unsaved settings")
    assert console.settings("wide")["saved"]["kv_bits"] is None
    console.set("twin", kv_bits=4)
    more = console.api("GET", "forecast", model="twin")["largest_context"]
    assert more > 2 * fits
    expect(page.locator("#save-bar")).to_contain_text(f"Fits up to {more:,} tokens")

    page.locator("summary", has_text="Prefill step").click()
    page.locator("#prefill_step_size").fill("many")
    expect(page.locator("#forecast")).to_contain_text("must be a whole number")
    page.locator("#prefill_step_size").fill("256")
    page.locator("#kv_bits").select_option("")
    console.chat("wide")
    expect(page.locator("#forecast")).to_contain_text("From measurements on this machine")
    expect(page.locator("#forecast canvas")).to_be_visible()
    expect(page.locator("#part-weights")).to_contain_text("MB")


def test_a_notice_appears_on_the_open_overview_and_is_rolled_back(quick, page):
    add_fake(quick.home, "heavy", "hold=350")
    page.goto(quick.url)
    for engine in ("fake", "heavy"):
        quick.reload("text", engine=engine)
        for number in range(4):
            quick.chat("text", f"Question {number}")
    expect(page.locator("#regressions")).to_contain_text(
        "since the engine changed from fake to heavy"
    )
    page.get_by_role("button", name="Roll back").click()
    expect(page.locator("#regressions")).to_be_empty()
    until(lambda: (quick.settings("text")["running"] or {}).get("engine") == "fake")
