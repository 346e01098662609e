"""Run lm-eval against a console.

evaluation.py LM_EVAL FOLDER BATCH_SIZE, in a network namespace of its own. FOLDER has the task, and
the model under its id, which is where lm-eval then finds its tokenizer.
"""

import socket
import subprocess
import sys
from pathlib import Path

from support.public_models import MODELS
from support.running import Running

MODEL = MODELS["smollm"][0]
TASK = "everyday"


def run(program, folder, batch_size):
    assert [interface for _, interface in socket.if_nameindex()] == ["lo"]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    console = Running(folder / "home", "--model-dir", folder / "models")
    try:
        words = ["--model", "local-completions", "--tasks", TASK, "--batch_size", batch_size]
        words += ["--model_args", f"model={MODEL},base_url={console.url}/v1/completions"]
        words += [
            "--include_path",
            folder / "task",
            "--log_samples",
            "--output_path",
            folder / "out",
        ]
        environment = {"HOME": str(folder / "scratch"), "PATH": "/usr/bin:/bin"}
        environment["HF_HUB_OFFLINE"] = "1"
        subprocess.run([program, *words], env=environment, cwd=folder / "models", check=True)
        assert {request["status"] for request in console.requests()} == {"done"}
    finally:
        console.stop()


if __name__ == "__main__":
    run(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
