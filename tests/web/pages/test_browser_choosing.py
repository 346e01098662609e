"""Choosing a model in Chromium, from an empty home."""

import json

import pytest
from playwright.sync_api import expect

from support import fake_hub
from support.fake_hub import Repository, files_of
from support.layout import layout_faults
from support.running import Running

pytestmark = pytest.mark.long
STARTER = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def empty(tmp_path, public, tiny):
    text = files_of(tiny / "text")
    unknown = json.dumps(json.loads(text["config.json"]) | {"model_type": "<b>new</b>"}).encode()
    others = {
        STARTER: Repository(files_of(public / "smollm")),
        "org/odd-new": Repository(text | {"config.json": unknown}, downloads=2),
        "org/odd-mlx": Repository(text, downloads=1, tags=["mlx"]),
    }
    with fake_hub.serving(others=others) as hub:
        hub.flowing.set()
        console = Running(tmp_path / "home", env={"HF_ENDPOINT": hub.url})
        yield console
        console.stop()


def test_the_first_answer_needs_no_id_typed(empty, page):
    empty.set(memory_limit_gb=8)
    page.goto(empty.url)
    expect(page.locator("#suggested")).to_contain_text("mlx-community/Qwen3.5-4B")
    page.get_by_role("link", name="Chatting").click()
    row = page.locator("#suggested tr", has_text=STARTER)
    row.get_by_role("button", name="Download").click()
    row.get_by_role("link", name="Try it in Chat").click(timeout=60_000)
    page.get_by_label("Message", exact=True).fill("What is the capital of France?")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#turns")).to_contain_text("Paris", timeout=120_000)
    page.goto(empty.url)
    expect(page.locator("#suggested")).to_have_count(0)


def test_a_search_leads_to_a_check_and_only_then_to_a_download(empty, page):
    page.goto(f"{empty.url}/models")
    page.get_by_label("Get a model").fill("odd")
    page.get_by_role("button", name="Search").click()
    found = page.locator("#offer")
    expect(found.locator("tbody tr").first).to_contain_text("org/odd-mlx")
    page.get_by_role("button", name="Check org/odd-mlx").click()
    expect(found).to_contain_text("No, so it cannot drive a coding agent")
    page.get_by_role("button", name="Check org/odd-new").click()
    expect(found).to_contain_text("cannot run the architecture '<b>new</b>'")
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        assert layout_faults(page) == []
    page.get_by_role("button", name="Download anyway").click()
    expect(page.locator("#found")).to_contain_text("cannot run the architecture")
