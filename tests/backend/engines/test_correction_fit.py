"""Each correction checks for itself whether it fits an engine."""

import asyncio
import importlib.metadata
import re
import shutil
import site
import venv
from pathlib import Path

import pytest

from mlx_console.backend.engines import install
from mlx_console.backend.engines.correction_fit import fit
from mlx_console.backend.engines.registry import Engines
from mlx_console.backend.home import Home
from mlx_console.backend.worker.corrections import INSTALL_ORDER, PINNED_VERSION

INSTALLED = importlib.metadata.distribution("mlx-vlm")
PACKAGE = Path(INSTALLED.locate_file("mlx_vlm"))


def copy_of_engine(folder, pattern, replacement):
    """As a later release might have it. The architectures are linked, since they are many."""
    package = folder / "mlx_vlm"
    shutil.copytree(
        PACKAGE, package, ignore=shutil.ignore_patterns("__pycache__", "models", "tests")
    )
    (package / "models").symlink_to(PACKAGE / "models")
    for path in package.rglob("*.py"):
        path.write_text(re.sub(pattern, replacement, path.read_text()))
    return package


def misfits(package):
    return {name: reason for name, reason in fit(package).items() if reason}


def test_all_fit_the_engine_that_they_were_written_for():
    assert misfits(PACKAGE) == {}


@pytest.mark.parametrize(
    ("pattern", "replacement", "expected"),
    [
        (r"\bapply_min_p\b", "min_p_filter", {"min_p": "no sample_utils.apply_min_p"}),
        (
            r"\b_token_context\b",
            "_history",
            {"penalties": "no _token_context", "speculation": "builds on penalties"},
        ),
        (
            r"def normalize_item\(",
            "def normalize_item(kind, ",
            {"reranking": "normalize_item takes other parameters"},
        ),
    ],
)
def test_a_change_costs_only_the_corrections_that_it_touches(
    tmp_path, pattern, replacement, expected
):
    found = misfits(copy_of_engine(tmp_path, pattern, replacement))
    assert found.keys() == expected.keys()
    assert all(words in found[name] for name, words in expected.items())


def test_a_parameter_in_another_place_does_not_fit(tmp_path):
    pattern = r"(def generate\(\s+self,\s+prompt: str,)"
    found = misfits(copy_of_engine(tmp_path, pattern, r"\1 files=None,"))
    assert found["tracing"] == "The engine's generate takes other parameters."
    assert "min_p" not in found


def test_an_engine_whose_source_has_gone_fits_none(tmp_path):
    assert misfits(tmp_path / "gone").keys() == INSTALL_ORDER.keys()


def test_an_upgrade_keeps_the_ssd_cache_and_the_context_check(start, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    packages = next(tmp_path.glob("venv/lib/*/site-packages"))
    (packages / "rest.pth").write_text("\n".join(site.getsitepackages()))
    copy_of_engine(packages, r"\bapply_min_p\b", "min_p_filter")
    (packages / "mlx_vlm-9.0.0.dist-info").mkdir()
    metadata = INSTALLED.read_text("METADATA").replace(PINNED_VERSION, "9.0.0")
    (packages / "mlx_vlm-9.0.0.dist-info/METADATA").write_text(metadata)
    console = start()
    engines = Engines(Home(console.home).engines)
    engine = asyncio.run(install.add_python(engines, "next", tmp_path / "venv"))
    assert engine.version == "9.0.0"

    console.set("text", engine="next", context_length=600)
    console.chat("text", "word " * 80)
    console.do("reload", "text")
    assert (
        console.chat("text", "word " * 80)["usage"]["prompt_tokens_details"]["cached_tokens"] > 300
    )
    assert console.post("text", "word " * 200).json()["error"]["code"] == "context_length_exceeded"
    assert "min_p cannot be used" in console.post("text", min_p=0.1).text
    page = console.http.get("/engines").text
    assert f"{len(INSTALL_ORDER) - 1} of the console" in page
    assert "The engine has no sample_utils.apply_min_p." in page
