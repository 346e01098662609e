"""Rules of the project's shape."""

import re
import shutil
import subprocess
import sys
import textwrap

import pytest

from mlx_console.backend.home import PROJECT
from support.lab import add_fake
from support.running import prose


def test_the_settings_page_of_the_docs_is_current():
    generate = [sys.executable, "-m", "mlx_console.backend.settings.reference"]
    assert (PROJECT / "docs/settings.md").read_text() == subprocess.check_output(
        generate, text=True
    )


@pytest.mark.long
def test_the_docs_recipe_for_a_setting_works(start, tmp_path):
    """Its three pieces are taken from the docs, and are the only changes to a copy of the source."""
    guide = (PROJECT / "docs/architecture.md").read_text()
    recipe = guide.partition("### Add a setting")[2].partition("###")[0]
    pieces = re.findall(r"```python\n(.*?)```", recipe, re.DOTALL)
    package = tmp_path / "source/mlx_console"
    for folder in ("backend", "web", "templates", "static", "migrations"):
        shutil.copytree(PROJECT / folder, package / folder)
    places = {
        "settings/schema.py": "    image_cache_mb: Annotated",
        "wire/workers.py": "    speculation: str",
        "worker/engine/prefiller.py": "        if self._cache.layout is None:",
    }
    for piece, (name, before) in zip(pieces, places.items(), strict=True):
        file = package / "backend" / name
        added = textwrap.indent(piece, before.removesuffix(before.lstrip()))
        file.write_text(file.read_text().replace(before, added + before))
    console = start(env={"PYTHONPATH": str(package.parent)})

    assert 'name="shortest_cached"' in console.http.get("/settings?model=text").text
    assert console.patch("text", shortest_cached=0).status_code == 422
    add_fake(console.home, "fake")
    refused = console.patch("text", engine="fake", shortest_cached=64)
    assert refused.json()["error"]["field"] == "shortest_cached"

    def cached_when_repeated(length):
        for _ in range(2):
            console.chat("hybrid", prose(length, seed=length))
        return console.last()["cached_tokens"]

    console.set("hybrid", shortest_cached=300)
    assert cached_when_repeated(200) == 0
    assert cached_when_repeated(400) > 400
    assert console.settings("hybrid")["running"]["shortest_cached"] == 300


@pytest.mark.parametrize(
    "page", [*PROJECT.glob("*.md"), *(PROJECT / "docs").glob("*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text()):
        assert anchor in anchors_of(page.parent / (name or page.name)), f"{name}#{anchor}"


def anchors_of(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
