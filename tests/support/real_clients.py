"""Run one coding agent against a console, as docs/clients.md sets it up.

real_clients.py CLIENT PROGRAMS FOLDER, in a network namespace of its own. It writes FOLDER/seen.json.
"""

import json
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from support.running import Running

FILES = {"one.txt": "The first word is heron.", "two.txt": "The second word is otter."}
THOUGHTS = ("I will begin with one.", "Now the other file.", "That was all of them.")
ANSWER = "They say heron and otter."
TASK = "Read both files."


def claude(url, home):
    variables = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "none"}
    return ["--print", TASK], variables | {"API_TIMEOUT_MS": "1800000"}


def codex(url, home):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f"""
model = "scripted"
model_provider = "mlx-console"
model_context_window = 262144
web_search = "disabled"

[model_providers.mlx-console]
name = "mlx-console"
base_url = "{url}/v1"
wire_api = "responses"
stream_idle_timeout_ms = 1800000
""")
    return ["exec", "--skip-git-repo-check", TASK], {}


def opencode(url, home):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": "none"},
        "models": {"scripted": {"limit": {"context": 262144, "output": 8192}}},
    }
    (home / "opencode.json").write_text(json.dumps({"provider": {"mlx-console": provider}}))
    arguments = ["run", "--model", "mlx-console/scripted", TASK]
    return arguments, {"OPENCODE_CONFIG": str(home / "opencode.json")}


def qwen(url, home):
    variables = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "none"}
    return ["--auth-type", "openai", TASK], variables | {"OPENAI_MODEL": "scripted"}


@dataclass
class Client:
    package: str
    # Writes its configuration, and gives its arguments and its environment.
    set_up: Callable
    # The tool that reads a file, and its arguments for a path.
    tool: str
    reading: Callable


CLIENTS = {
    "claude": Client(
        "@anthropic-ai/claude-code@2.1.358", claude, "Read", lambda p: {"file_path": p}
    ),
    "codex": Client("@openai/codex@0.177.3", codex, "exec_command", lambda p: {"cmd": f"cat {p}"}),
    "opencode": Client("opencode-ai@1.19.5", opencode, "read", lambda p: {"filePath": p}),
    "qwen": Client("@qwen-code/qwen-code@0.24.4", qwen, "read_file", lambda p: {"file_path": p}),
}


def script(client, work, template):
    """The template with a last token that counts the tool's results, and the reply to each count."""
    calls = [{"name": client.tool, "arguments": client.reading(str(work / file))} for file in FILES]
    texts = [*(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls), ANSWER]
    cues = {
        f"<|step{number}|>": f"<think>\n{thought}\n</think>\n\n{text}"
        for number, (thought, text) in enumerate(zip(THOUGHTS, texts, strict=True))
    }
    results = "messages | selectattr('role', 'eq', 'tool') | list | length"
    return template + f"<|step{{{{ [{results}, 2] | min if tools else 2 }}}}|>", cues


def run(name, programs, folder):
    assert [interface for _, interface in socket.if_nameindex()] == ["lo"]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    console = Running(folder / "home", "--model-dir", folder / "models")
    try:
        console.set("scripted", aliases=["claude-*"], thinking="on")
        home = folder / "scratch"
        home.mkdir()
        arguments, variables = CLIENTS[name].set_up(console.url, home)
        path = f"{Path(shutil.which('node')).parent}:/usr/bin:/bin"
        done = subprocess.run(
            [programs / name, *arguments],
            env={"HOME": str(home), "PATH": path, **variables},
            cwd=folder / "work",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=900,
        )
        requests = [_described(console, row["id"]) for row in reversed(console.requests())]
    finally:
        console.stop()
    seen = {"output": done.stdout + done.stderr, "requests": requests}
    (folder / "seen.json").write_text(json.dumps(seen))


def _described(console, number):
    request = console.api("GET", f"requests/{number}")
    body, prompt = request.pop("body"), ""
    if request["status"] == "done" and request["route"] != "messages/count_tokens":
        prompt = console.api("POST", "render", body, route=request["route"])["prompt"]
    return request | {"prompt": prompt}


if __name__ == "__main__":
    run(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
