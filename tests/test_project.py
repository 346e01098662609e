"""Rules of the project's shape."""

import ast
import importlib.metadata
import re

import pytest

from mlx_console.backend.home import PROJECT
from mlx_console.backend.settings.reference import reference
from mlx_console.backend.worker.hooks import PINNED_VERSION


def test_the_settings_page_of_the_docs_is_current():
    assert (PROJECT / "docs/settings.md").read_text() == reference()


def test_the_workers_additions_are_for_the_installed_engine():
    assert importlib.metadata.version("mlx-vlm") == PINNED_VERSION


def test_the_worker_stands_alone_and_the_backend_knows_nothing_of_the_web():
    for path in (PROJECT / "backend").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not {"web", "mlx_console"} & set((node.module or "").split(".")), path
                assert path.parent.name != "worker" or node.level <= 1, path


@pytest.mark.parametrize(
    "page", [PROJECT / "README.md", *(PROJECT / "docs").glob("*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
