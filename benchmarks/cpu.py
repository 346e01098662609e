"""Beside other servers: the time to be ready, and the rates on a CPU."""

import os
import shutil
import statistics
import sys
import time

import psutil
from uv import find_uv_bin

from support.running import until, user

from . import gguf_file
from .harness import interleaved, median_ratio, row, source_text, timed


def stock(bench, model=None, environment=None):
    command = [sys.executable, "-m", "mlx_vlm.server", "--model", model or bench.model("smollm")]
    return bench.server(
        *command,
        *("--host", "127.0.0.1", "--port"),
        ready=lambda client: client.get("/health").json()["model_ready"],
        environment=environment,
    )


def reload(bench):
    console = bench.console()
    console.set(spare_worker=True)
    console.do("load", "smollm")

    def wait_for_the_spare():
        children = psutil.Process(console.process.pid).children
        until(
            lambda: (
                len(children()) == 2 and all(child.cpu_percent(0.3) < 10 for child in children())
            )
        )

    def ours(number):
        wait_for_the_spare()
        began = time.perf_counter()
        console.reload("smollm", max_concurrent=2 + number)
        return time.perf_counter() - began

    def cold(_):
        wait_for_the_spare()
        began = time.perf_counter()
        _, process = stock(bench)
        seconds = time.perf_counter() - began
        process.terminate()
        process.wait()
        return seconds

    times = interleaved(5, ours=ours, cold=cold)
    figures = " against ".join(f"{statistics.median(side):.2f}" for side in times.values()) + " s"
    ratio = median_ratio(times["ours"], times["cold"])
    yield row(
        "Save and reload, against the stock server's cold start", ratio, "×", figures, most=0.5
    )


def rates(bench):
    console, path = bench.console(), str(bench.model("smollm"))
    console.set("smollm", prefix_cache=False)
    console.do("load", "smollm")
    backend = ["--with", "mlx[cpu]"] if sys.platform == "linux" else []
    mlx_lm = [
        find_uv_bin(),
        "tool",
        "run",
        "--from",
        "mlx-lm",
        *backend,
        "mlx_lm.server",
        "--model",
        path,
    ]
    servers = {
        "console": (console.http, "smollm"),
        "mlx_vlm.server": (stock(bench)[0], path),
        "mlx_lm.server": (bench.server(*mlx_lm, "--prompt-cache-size", 0, "--port")[0], path),
    }
    llama = shutil.which("llama-server")
    if llama:
        weights = gguf_file.write(bench.model("smollm"), bench.folder / "smollm.gguf")
        options = ["--threads", os.cpu_count(), "--no-cache-prompt", "--port"]
        servers["llama.cpp"] = bench.server(llama, "--model", weights, *options)[0], "smollm"
    else:
        yield "| against llama.cpp | not run | | | llama-server is not on PATH |"

    def ask(client, model):
        timed(client, {"model": model, "messages": user("Hi"), "max_tokens": 2})
        prompt = source_text(850, skip=20_000) + "\n\nExplain this code at length."
        return lambda _: timed(client, {"model": model, "messages": user(prompt), "max_tokens": 32})

    timings = interleaved(3, **{name: ask(*server) for name, server in servers.items()})
    for stage, target in (("prefill", 10), ("decode", 2.5)):
        found = {
            name: [getattr(t, f"{stage}_rate") for t in side] for name, side in timings.items()
        }
        for name in list(servers)[1:]:
            figures = f"{statistics.median(found['console']):.1f} against {statistics.median(found[name]):.1f} tok/s"
            least = target if name == "mlx_vlm.server" else None
            yield row(
                f"{stage} against {name}",
                median_ratio(found["console"], found[name]),
                "×",
                figures,
                least,
            )
