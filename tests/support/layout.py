"""Looks over a page as it is drawn: see layout_faults.js."""

from pathlib import Path

FAULTS = Path(__file__).with_name("layout_faults.js").read_text()


def layout_faults(page):
    return page.evaluate(FAULTS)


def unfold(page):
    """Opens what is folded, except what would load a model."""
    folded = page.locator("details:not([open], [hx-post]) > summary:visible")
    while folded.count():
        folded.first.press("Enter")
