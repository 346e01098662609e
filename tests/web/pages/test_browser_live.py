"""A page stays live, however its scripts and its stream arrive."""

import re

import pytest
from playwright.sync_api import expect

STREAM = re.compile(r"[?&]live=1")


def expect_live(console, page):
    value = (console.settings("text")["saved"]["top_k"] or 0) + 1
    console.set("text", top_k=value)
    expect(page.get_by_label("Top k")).to_have_value(str(value))
    expect(page.locator("#offline")).to_be_hidden()


@pytest.mark.parametrize("script", ["htmx.min.js", "hx-sse.min.js", "console.js"])
def test_a_script_that_arrives_last_still_takes_part(console, page, script):
    def late(route):
        page.wait_for_timeout(500)
        route.continue_()

    page.route(f"**/{script}", late)
    page.goto(f"{console.url}/settings?model=text")
    expect_live(console, page)


def test_a_stream_that_fails_to_open_is_tried_again(console, page):
    page.route(STREAM, lambda route: route.abort())
    page.goto(f"{console.url}/settings?model=text")
    expect(page.get_by_text("The console does not answer")).to_be_visible()
    page.unroute(STREAM)
    expect_live(console, page)


def test_buttons_dim_while_their_form_is_sent_but_not_while_the_stream_opens(console, page):
    page.route(STREAM, lambda route: None)
    page.goto(f"{console.url}/settings")
    expect(page.locator("#live")).to_have_class("htmx-request")
    save = page.get_by_role("button", name="Save")
    assert save.evaluate("button => getComputedStyle(button).opacity") == "1"
    page.route("**/settings", lambda route: None)
    save.click()
    expect(save).to_have_css("opacity", "0.6")


def test_an_update_that_arrives_byte_by_byte_is_shown_whole(console, page):
    page.add_init_script("""
        const wholeFetch = window.fetch;
        window.fetch = async (...request) => {
          const response = await wholeFetch(...request);
          const transform = (chunk, bytes) => chunk.forEach((b) => bytes.enqueue(Uint8Array.of(b)));
          return new Response(response.body.pipeThrough(new TransformStream({ transform })), response);
        };
    """)
    page.goto(f"{console.url}/settings?model=text")
    expect_live(console, page)
