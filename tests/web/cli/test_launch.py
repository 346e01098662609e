"""`launch`, with a stand-in that reports how it was started. tests/clients has the real agents."""

import json
import os
import pty
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import pytest

from mlx_console.backend.client.agents import AGENTS, Window
from support.running import COMMAND, Running, environment

KEY = "correct-horse-battery"
MODEL = """it's "$(odd)" 名"""
REPORTER = (
    f"#!{sys.executable}\nimport json, os, sys\nprint(json.dumps([sys.argv[1:], dict(os.environ)]))"
)


@pytest.fixture(scope="module")
def console(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("launch")
    (folder / "models").mkdir()
    (folder / "models" / MODEL).symlink_to(tiny / "text")
    (folder / "bin").mkdir()
    for name in AGENTS:
        (folder / "bin" / name).write_text(REPORTER)
        (folder / "bin" / name).chmod(0o755)
    console = Running(folder / "home", "--model-dir", folder / "models", key=KEY)
    console.set(MODEL, context_length=12_345)
    yield console
    console.stop()


def run(console, words, path="bin", **variables):
    variables |= {"PATH": f"{console.home.parent}/{path}", "TMPDIR": str(console.home.parent)}
    return subprocess.run(
        words,
        env=environment(console.home, {"MLX_CONSOLE_HOME": str(console.home), **variables}),
        cwd=console.home.parent,
        capture_output=True,
        text=True,
    )


def read_setup(name, arguments, variables, folder):
    """(address, model, window, key), from where each agent looks for them."""
    if name == "claude":
        wanted = ("ANTHROPIC_BASE_URL", "ANTHROPIC_MODEL", "CLAUDE_CODE_MAX_CONTEXT_TOKENS")
        url, model, window = map(variables.get, wanted)
        assert json.loads(Path(arguments[1]).read_text())["env"].items() <= variables.items()
        return f"{url}/v1", model, int(window), variables["ANTHROPIC_AUTH_TOKEN"]
    if name == "codex":
        config = tomllib.loads("\n".join(word for word in arguments if "=" in word))
        provider = config["model_providers"][config["model_provider"]]
        key = variables[provider["env_key"]]
        return provider["base_url"], config["model"], config["model_context_window"], key
    if name == "opencode":
        provider = json.loads(variables["OPENCODE_CONFIG_CONTENT"])["provider"]["mlx-console"]
        ((model, about),) = provider["models"].items()
        key = variables["MLX_CONSOLE_API_KEY"]
        return provider["options"]["baseURL"], model, about["limit"]["context"], key
    settings = json.loads(Path(folder, variables["QWEN_CODE_SYSTEM_SETTINGS_PATH"]).read_text())
    window = settings["model"]["generationConfig"]["contextWindowSize"]
    return (
        variables["OPENAI_BASE_URL"],
        variables["OPENAI_MODEL"],
        window,
        variables["OPENAI_API_KEY"],
    )


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_gets_the_model_its_window_and_a_key_for_inference(console, name):
    done = run(console, [COMMAND, "launch", name, "--", "--print", "a b"], MLX_CONSOLE_API_KEY=KEY)
    arguments, variables = json.loads(done.stdout)
    *setup, key = read_setup(name, arguments, variables, console.home.parent)
    assert setup == [f"{console.url}/v1", MODEL, 12_345]
    assert arguments[-2:] == ["--print", "a b"]
    assert KEY not in done.stdout and key not in str(arguments)
    client = httpx.Client(base_url=console.url, headers={"x-api-key": key}, trust_env=False)
    assert [client.get(path).status_code for path in ("/v1/models", "/api/models")] == [200, 403]
    assert not (console.home.parent / "user").exists()

    script = run(console, [COMMAND, "launch", name, "--print"]).stdout
    assert key not in script
    shell, own = (
        ["/bin/sh", "-c", script],
        {"MLX_CONSOLE_API_KEY": KEY, "path": "bin:/usr/bin:/bin"},
    )
    assert "mlx-console key add" in run(console, shell, **own).stderr
    pasted = run(console, shell, **own, MLX_CONSOLE_CLIENT_KEY="mine").stdout
    assert read_setup(name, *json.loads(pasted), console.home.parent) == (*setup, "mine")
    assert KEY not in pasted


def test_a_machines_own_policy_for_qwen_stays_in_force(console):
    done = run(console, [COMMAND, "launch", "qwen"], QWEN_CODE_SYSTEM_SETTINGS_PATH="/policy.json")
    _, variables = json.loads(done.stdout)
    assert variables["QWEN_CODE_SYSTEM_SETTINGS_PATH"] == "/policy.json"
    assert "12345" in Path(variables["QWEN_CODE_SYSTEM_DEFAULTS_PATH"]).read_text()


def test_a_missing_agent_gets_its_install_command(console):
    done = run(console, [COMMAND, "launch", "codex"], path="nowhere")
    assert done.returncode == 1 and "npm install -g @openai/codex" in done.stderr
    done = run(console, [COMMAND, "launch", "codex", "--model", "absent"])
    assert done.returncode == 2 and "There is no model 'absent'" in done.stderr


def test_the_window_is_what_fits_in_memory_if_that_is_less(console):
    for megabytes in range(300, 200, -2):
        console.set(memory_limit_gb=megabytes / 1000)
        fitting = console.api("GET", "forecast", model=MODEL)["largest_context"]
        if fitting < 12_345:
            break
    window = Window(**console.api("GET", "window", model=MODEL))
    console.set(memory_limit_gb=0.1)
    assert "does not fit" in run(console, [COMMAND, "launch", "qwen"]).stderr
    console.set(memory_limit_gb=None)
    assert 0 < fitting < 12_345
    assert window == Window(fitting, fitting // 4, is_limited_by_memory=True, takes_images=False)


@pytest.mark.long
def test_a_model_that_cannot_call_tools_is_told_with_one_that_can(console, tiny):
    console.set(memory_limit_gb=8)
    told = run(console, [COMMAND, "launch", "qwen"]).stderr
    console.set(memory_limit_gb=None)
    assert "cannot call tools" in told and "mlx-console download mlx-community/Qwen3.5-" in told

    (console.home.parent / "models/able one").symlink_to(tiny / "agent")
    try:
        told = run(console, [COMMAND, "launch", "qwen", "--model", MODEL]).stderr
        assert "add --model 'able one'" in told
        assert (
            "tools," not in run(console, [COMMAND, "launch", "qwen", "--model", "able one"]).stderr
        )
    finally:
        (console.home.parent / "models/able one").unlink()


@pytest.mark.long
@pytest.mark.parametrize(("typed", "starts"), [(b"\n", False), (b"y\n", True)])
def test_at_a_terminal_it_asks_before_starting_such_a_model(console, typed, starts):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, typed)
    variables = {"PATH": f"{console.home.parent}/bin"}
    done = subprocess.run(
        [COMMAND, "launch", "qwen", "--model", MODEL, "--home", console.home],
        env=environment(console.home, variables),
        stdin=terminal,
        stderr=terminal,
        stdout=subprocess.PIPE,
    )
    assert b"Start it anyway?" in os.read(keyboard, 4096)
    assert (done.returncode, b"OPENAI_BASE_URL" in done.stdout) == (0 if starts else 1, starts)
    os.close(keyboard)
    os.close(terminal)
