"""Have a released commit write a home, and keep it with what that release said of it.

    PYTHONPATH=tests uv run python -m release.make_fixture COMMIT

It installs the commit in a temporary folder, and writes `tests/release/fixtures/COMMIT/`. A
worker's log names the interpreter's folder, so set UV_PYTHON to one outside your home folder.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download
from uv import find_uv_bin

from release import scenario, surface

TESTS = Path(__file__).parent.parent
FIXTURES = Path(__file__).with_name("fixtures")
# Paths end up in logs and reports, so this one says nothing of the machine or its user.
WORK = Path("/tmp/mlx-console-release")
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
NOT_STORED_DATA = ("native", "activity", "*.lock", "*.migrating", "*-wal", "*-shm")


def install(commit):
    """Returns the interpreter of the commit's own environment."""
    source = WORK / "source"
    with tempfile.NamedTemporaryFile() as archive:
        subprocess.run(["git", "archive", commit], cwd=TESTS.parent, stdout=archive, check=True)
        source.mkdir()
        subprocess.run(["tar", "-xf", archive.name, "-C", source], check=True)
    environment = {name: value for name, value in os.environ.items() if name != "VIRTUAL_ENV"}
    subprocess.run(
        [find_uv_bin(), "sync", "--locked", "-q"], cwd=source, env=environment, check=True
    )
    return source / ".venv/bin/python"


def record(fixture):
    """Runs in the release's environment."""
    models, home = WORK / "models", WORK / "home"
    console = scenario.start(home, models)
    try:
        documents = scenario.play(console, models)
        console.restart()
        stored = scenario.read_stored(console)
    finally:
        console.stop()
    routes, python_names = surface.routes_and_python_names(WORK / "empty")
    public = {
        "commands": surface.commands(),
        "routes": routes,
        "settings": surface.settings(),
        "python": python_names,
        "json": {name: sorted(surface.json_keys(one)) for name, one in documents.items()},
    }
    shutil.copytree(home, fixture / "home", ignore=shutil.ignore_patterns(*NOT_STORED_DATA))
    for name, content in (("stored", stored), ("public", public)):
        text = json.dumps(content, indent=1, ensure_ascii=False)
        (fixture / f"{name}.json").write_text(text + "\n")


def main(commit):
    fixture = FIXTURES / commit
    if fixture.exists():
        sys.exit(f"{fixture} exists, and a release's fixture never changes.")
    WORK.mkdir()
    try:
        python = install(commit)
        build = [python, "-m", "support.checkpoints", WORK / "models"]
        subprocess.run(
            build, env=os.environ | {"PYTHONPATH": "tests"}, cwd=WORK / "source", check=True
        )
        patterns = ["*.json", "*.safetensors", "*.txt"]
        shutil.copytree(
            snapshot_download(EMBEDDING_MODEL, allow_patterns=patterns), WORK / "models/minilm"
        )
        call = f"from release.make_fixture import Path, record; record(Path({str(fixture)!r}))"
        subprocess.run(
            [python, "-c", call], env=os.environ | {"PYTHONPATH": str(TESTS)}, cwd=WORK, check=True
        )
    finally:
        shutil.rmtree(WORK)


if __name__ == "__main__":
    main(*sys.argv[1:])
