"""Rules of the project's shape."""

import importlib.metadata
import re
import shutil
import subprocess
import sys
import textwrap

import pytest

from mlx_console.backend.home import PROJECT
from mlx_console.backend.worker.corrections import PINNED_VERSION
from support.lab import add_fake
from support.running import prose


def test_the_settings_page_of_the_docs_is_current():
    generate = [sys.executable, "-m", "mlx_console.backend.settings.reference"]
    assert (PROJECT / "docs/settings.md").read_text() == subprocess.check_output(
        generate, text=True
    )


def test_the_docs_recipe_for_a_setting_is_one_entry(start, tmp_path):
    """The entry is taken from the docs, and is the only change to a copy of the source."""
    guide = (PROJECT / "docs/architecture.md").read_text()
    entry = re.search(r"### Add a setting.*?```python\n(.*?)```", guide, re.DOTALL)[1]
    package = tmp_path / "source/mlx_console"
    for folder in ("backend", "web", "templates", "static", "migrations"):
        shutil.copytree(PROJECT / folder, package / folder)
    schema, neighbour = package / "backend/settings/schema.py", "    image_cache_mb: Annotated"
    schema.write_text(
        schema.read_text().replace(neighbour, textwrap.indent(entry, "    ") + neighbour)
    )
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


def test_the_workers_corrections_are_for_the_installed_engine():
    assert importlib.metadata.version("mlx-vlm") == PINNED_VERSION


@pytest.mark.parametrize(
    "page", [*PROJECT.glob("*.md"), *(PROJECT / "docs").glob("*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
