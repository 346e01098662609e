"""Client libraries from npm and PyPI, on their defaults. Run with `-m clients`.

It needs Linux and Node 22. Each program in programs/ gets an address, a key for inference and a
scratch home, in a network namespace that has only loopback.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from mlx_console.backend.home import PROJECT
from support import public_models, scripted
from support.running import png

pytestmark = [pytest.mark.clients, pytest.mark.timeout(1800)]
OWN_NETWORK = ["unshare", "--user", "--map-root-user", "--net"]
PROGRAMS = Path(__file__).with_name("programs")
FROM_NPM = ["ai@7.1.21", "@ai-sdk/openai@4.0.145"]
FROM_PYPI = ["pydantic-ai-slim[openai]==2.85.0", "ollama==0.6.5"]
THOUGHT = "I will look that up."
ANSWER = "It is mild outside."
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder, uv = tmp_path_factory.mktemp("libraries"), find_uv_bin()
    subprocess.run([uv, "--quiet", "venv", "--python", sys.executable, folder], check=True)
    subprocess.run([uv, "--quiet", "pip", "install", "--python", folder, *FROM_PYPI], check=True)
    return folder / "bin/python"


@pytest.fixture
def run(tmp_path, real_templates):
    """The scripted model calls its tool until the history has a result, and then answers."""
    has_result = "messages | selectattr('role', 'eq', 'tool') | list"
    template = real_templates["qwen3"] + f"{{{{ '<|after|>' if {has_result} else '<|before|>' }}}}"
    cues = {
        "<|before|>": f"<think>\n{THOUGHT}\n</think>\n\n{CALL}",
        "<|after|>": f"<think>\nNow I know it.\n</think>\n\n{ANSWER}",
    }
    scripted.write(tmp_path / "models/scripted", template, cues=cues)
    for name, shown in (("smollm", "SmolLM2"), ("smolvlm", "SmolVLM"), ("minilm", "MiniLM")):
        public_models.link_model(name, tmp_path / "models/org" / shown)

    def run(*words):
        subprocess.run(
            [*OWN_NETWORK, sys.executable, "-m", "support.library_clients", tmp_path, *words],
            env=os.environ | {"PYTHONPATH": str(PROJECT / "tests")},
            check=True,
        )
        seen = json.loads((tmp_path / "seen.json").read_text())
        assert {(one["status"], one["key"]) for one in seen["requests"]} == {("done", "app")}
        return seen["said"], seen["requests"]

    return run


def test_the_docs_name_the_versions():
    page = (PROJECT / "docs/clients.md").read_text()
    assert [package for package in FROM_NPM + FROM_PYPI if package not in page] == []


def test_the_vercel_ai_sdk_through_two_turns_with_a_tool(run, tmp_path):
    subprocess.run(["npm", "install", "--prefix", tmp_path, *FROM_NPM, "zod@4"], check=True)
    said, requests = run(shutil.which("node"), shutil.copy(PROGRAMS / "vercel.mjs", tmp_path))
    assert said == [ANSWER, ANSWER]
    assert [one["route"] for one in requests] == ["responses"] * 3
    # The SDK sends the reasoning and the answer as references.
    history = json.dumps(requests[-1]["body"]["input"])
    assert all(text in history for text in (THOUGHT, "18 degrees in Paris", ANSWER))


def test_pydantic_ai(run, python):
    said, _ = run(python, PROGRAMS / "with_pydantic_ai.py")
    assert said == {"openai": ["Place", ANSWER], "openai-chat": ["Place", ANSWER]}


def test_ollamas_client(run, python, tmp_path):
    (tmp_path / "red.png").write_bytes(png("red"))
    said, _ = run(python, PROGRAMS / "with_ollama.py")
    assert (said["thinking"], said["answer"]) == (THOUGHT, ANSWER)
    assert (said["keys"], said["width"]) == (["ok"], 384)
    assert "red" in said["image"].lower()
    assert said["listed"] == said["loaded"]
    assert said["listed"] == ["org/SmolVLM", "org/SmolLM2", "scripted", "org/MiniLM"]
    assert said["capabilities"] == ["completion", "tools", "thinking"]
    assert "'pull' is not served" in said["pull"]
