"""Serve a real model from the installed wheel, away from the checkout."""

import importlib.metadata
import json
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

installed = {file.parts[0] for file in importlib.metadata.files("mlx-console")}
assert {name for name in installed if name != ".." and "dist-info" not in name} == {"mlx_console"}

command = [Path(sys.executable).with_name("mlx-console"), "serve", "--home", "home", "--port", "0"]
with subprocess.Popen([*command, "--model", MODEL], stdout=subprocess.PIPE, text=True) as console:
    try:
        address = re.search(r"http://[^,]+", console.stdout.readline()).group()

        def fetch(path, body=None, language="en"):
            data = body and json.dumps(body).encode()
            request = urllib.request.Request(address + path, data, {"accept-language": language})
            return urllib.request.urlopen(request, timeout=300).read().decode()

        question = {"role": "user", "content": "What is the capital of France?"}
        assert "Paris" in fetch("/v1/chat/completions", {"model": MODEL, "messages": [question]})
        assert "capital of France" in fetch("/requests")
        assert "概览" in fetch("/", language="zh")
        assert "htmx" in fetch("/static/vendor/htmx/htmx.min.js")
    finally:
        console.terminate()
print("The wheel serves a model and its pages.")
