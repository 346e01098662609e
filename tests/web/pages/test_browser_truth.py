"""Pages that ask before they delete, act once, and say what happened."""

import contextlib
import sqlite3
import time

from playwright.sync_api import expect

from support.lab import add_fake
from support.running import until


def button(page, name):
    return page.get_by_role("button", name=name, exact=True).first


def test_a_save_that_deletes_asks_first(quick, browser):
    quick.set(retention_days=365)
    for _ in range(2):
        quick.chat("text")
    quick.requests()
    with contextlib.closing(sqlite3.connect(quick.home / "console.db", timeout=30)) as db, db:
        db.execute("UPDATE request SET created_at = ? WHERE id = 1", (time.time() - 100 * 86400,))
    page = browser.new_page()
    asked = []
    page.on("dialog", lambda dialog: (asked.append(dialog.message), answer(dialog)))

    def answer(dialog):
        dialog.accept() if len(asked) == 3 else dialog.dismiss()

    page.goto(f"{quick.url}/settings")
    button(page, "Restore the defaults").click()
    page.get_by_label("Keep for (days)").fill("50")
    button(page, "Save").click()
    expect(page.locator("#notice")).to_contain_text("Nothing is saved yet.")
    until(lambda: page.wait_for_timeout(50) or len(asked) == 2)
    assert (quick.settings("")["saved"]["retention_days"], len(quick.requests())) == (365, 2)
    button(page, "Save and delete").click()
    until(lambda: page.wait_for_timeout(50) or len(quick.requests()) == 1)
    assert ["1 of the log's 2 requests" in question for question in asked] == [True] * 3
    expect(page.locator("#notice")).to_be_empty()
    quick.set(retention_days=60)
    expect(page.get_by_label("Keep for (days)")).to_have_value("60")
    page.close()


def test_a_double_click_does_a_thing_once(quick, page):
    quick.chat("text")
    page.goto(quick.url)
    button(page, "Reload").dblclick(delay=60)
    until(
        lambda: page.wait_for_timeout(50) or (quick.runs()[0]["ready_at"] and len(quick.runs()) > 1)
    )
    page.goto(f"{quick.url}/requests/1")
    button(page, "Replay").dblclick()
    page.wait_for_url("**/requests/2")
    quick.chat("text")
    assert (len(quick.runs()), len(quick.requests())) == (2, 3)


def test_a_rollback_shows_wherever_the_person_is_looking(quick, page):
    quick.chat("text")
    add_fake(quick.home, "broken", "crash")
    quick.set("text", engine="broken")
    page.goto(f"{quick.url}/settings?model=text")
    button(page, "Reload").click()
    page.locator("#history").scroll_into_view_if_needed()
    announcement = page.locator("#rollbacks").get_by_text("the last working ones are back")
    expect(announcement).to_be_in_viewport()
    page.goto(f"{quick.url}/requests")
    expect(announcement).to_be_in_viewport()
    button(page, "Dismiss").click()
    expect(announcement).to_have_count(0)


def test_a_fields_error_goes_when_it_is_edited(quick, page):
    page.goto(f"{quick.url}/settings")
    page.get_by_label("Queue length").fill("many")
    button(page, "Save").click()
    expect(page.locator("#error-max_queue")).to_contain_text("whole number")
    page.get_by_label("Queue length").fill("3")
    expect(page.locator("#error-max_queue")).to_be_empty()


def test_a_models_chart_does_not_depend_on_other_models_runs(quick):
    quick.do("load", "text")
    quick.reload("text", max_concurrent=3)
    quick.stop()
    with contextlib.closing(sqlite3.connect(quick.home / "console.db")) as db, db:
        columns = [name for _, name, *_ in db.execute("PRAGMA table_info(run)")][2:]
        for _ in range(60):
            copy = f"SELECT NULL, 'other', {', '.join(columns)} FROM run WHERE id = 1"
            db.execute(f"INSERT INTO run {copy}")
    quick.start()
    charts = quick.http.get("/runs").text.partition('id="runs"')[0]
    assert (
        '"/runs/1"' in charts and '"/runs/2"' in charts and "Concurrent requests: 16 → 3" in charts
    )
