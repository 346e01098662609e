"""Run one program that uses a client library against a console.

library_clients.py FOLDER COMMAND..., in a network namespace of its own. It writes FOLDER/seen.json.
"""

import json
import socket
import subprocess
import sys
from pathlib import Path

from support.running import Running, command


def run(folder, words):
    assert [interface for _, interface in socket.if_nameindex()] == ["lo"]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    console = Running(folder / "home", "--model-dir", folder / "models", key="the-admins-key")
    try:
        key = json.loads(command(console.home, "key", "add", "app", "--json").stdout)["key"]
        env = {"OPENAI_BASE_URL": f"{console.url}/v1", "OLLAMA_HOST": f"{console.url}/ollama"}
        env |= {"OPENAI_API_KEY": key, "OLLAMA_API_KEY": key, "HOME": str(folder)}
        done = subprocess.run(words, env=env, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        requests = [console.api("GET", f"requests/{row['id']}") for row in console.requests()]
    finally:
        console.stop()
    seen = {"said": json.loads(done.stdout.splitlines()[-1]), "requests": requests[::-1]}
    (folder / "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    run(Path(sys.argv[1]), sys.argv[2:])
