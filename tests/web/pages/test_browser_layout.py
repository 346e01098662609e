"""The tabs, the charts' legends, and the check that finds faults in a layout."""

import pytest
from playwright.sync_api import expect

from support.lab import converse
from support.layout import layout_faults

TABS = ["Overview", "Models", "Chat", "Activity", "Compare", "System"]
GROUPS = {
    "Activity": ["Conversations", "Requests", "Usage", "Runs"],
    "System": ["Settings", "Cache", "Engines", "Machines", "Keys"],
}


@pytest.fixture(scope="module", autouse=True)
def conversation(console):
    converse(console, 2)


@pytest.fixture
def plain_phone(browser):
    page = browser.new_page(java_script_enabled=False, viewport={"width": 390, "height": 700})
    yield page
    page.close()


def marked(page):
    return page.locator("nav [aria-current]").all_inner_texts()


def test_every_page_is_two_links_away_on_a_phone_without_scripts(console, plain_phone):
    page = plain_phone
    page.goto(console.url)
    tabs = page.get_by_role("navigation", name="Pages").get_by_role("link")
    assert tabs.all_inner_texts() == TABS
    assert len({tab.bounding_box()["y"] for tab in tabs.all()}) == 1
    for group, names in GROUPS.items():
        tabs.filter(has_text=group).click()
        page.wait_for_url(f"**/{names[0].lower()}")
        links = page.get_by_role("navigation", name=group).get_by_role("link")
        assert links.all_inner_texts() == names
        for name in names[1:]:
            links.filter(has_text=name).click()
            page.wait_for_url(f"**/{name.lower()}")
            assert marked(page) == [group, name]
            expect(page.locator("[aria-current=page]")).to_have_text(name)


@pytest.mark.long
def test_a_page_without_a_link_marks_the_one_that_it_belongs_to(console, plain_phone):
    expected = {
        "/": ["Overview"],
        "/requests/1": ["Activity", "Requests"],
        "/requests/999": ["Activity", "Requests"],
        "/conversations/1": ["Activity", "Conversations"],
        "/runs/1": ["Activity", "Runs"],
        "/settings?model=text": ["Models"],
        "/settings?model=absent": ["Models"],
        "/settings?model=": ["System", "Settings"],
        "/tune?model=text": ["Compare"],
        "/trials/999": ["Compare"],
        "/nowhere": [],
    }
    for path, names in expected.items():
        plain_phone.goto(console.url + path)
        assert marked(plain_phone) == names, path


@pytest.mark.long
def test_a_legend_has_names_at_rest_and_values_under_the_pointer(console, page):
    page.goto(f"{console.url}/conversations/1")
    chart = page.locator("#chart-tokens")
    legend = chart.locator(".u-legend")
    expect(legend).to_have_text("Main thread", use_inner_text=True)
    assert layout_faults(page) == []
    chart.locator(".u-over").hover(position={"x": 5, "y": 50})
    tokens = console.requests()[-1]["prompt_tokens"]
    expect(legend).to_have_text(f"Turn 1 Main thread {tokens}", use_inner_text=True)
    page.get_by_role("heading", level=1).hover()
    expect(legend).to_have_text("Main thread", use_inner_text=True)


def test_the_check_finds_each_kind_of_fault(page):
    page.set_viewport_size({"width": 390, "height": 700})
    page.set_content(f"""
        <p style="width: 900px">wide</p>
        <p style="overflow: hidden">{"long" * 100}</p>
        <p style="width: 40px; overflow-wrap: anywhere">1,234,567,890,123</p>
        <p>one</p><p style="margin-top: -32px">other</p>
        <p>kv_bits=null</p>
        <table><tr class="u-series"><th>Limit:</th><td></td></tr></table>""")
    assert {fault.partition(":")[0] for fault in layout_faults(page)} == {
        "the page scrolls sideways",
        "sticks out or is cut off",
        "a number is broken",
        "squeezed",
        "overlaps",
        "a programmer's word",
        "a legend has no value",
    }
