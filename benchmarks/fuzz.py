"""Seeded schemas, grammars, images and PDFs for some minutes, beside a stream on each model."""

import collections
import itertools
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import fuzzing
from support.running import Running, threads

from .harness import row

SEED = int(os.environ.get("FUZZ_SEED", "0"))
SECONDS = int(os.environ.get("FUZZ_SECONDS", "300"))
# The client leaves after this long, which must end the work on its input.
PATIENCE_SECONDS = 5
CLIENTS = 2
WORKERS_GB = 2
CAP_BYTES = 4e9


def _console(bench):
    tiny = bench.folder / "tiny"
    tests = Path(fuzzing.__file__).parents[1]
    subprocess.run([sys.executable, "-m", "support.checkpoints", tiny], cwd=tests, check=True)
    fuzzing.write_model(tiny, tiny)
    console = Running(bench.folder / "home", "--model-dir", tiny, env=threads(1))
    bench.callback(console.stop)
    console.set(memory_limit_gb=WORKERS_GB)
    for model in fuzzing.MODELS:
        console.do("load", model)
    return console


def beside_streams(bench):
    console = _console(bench)
    inputs = fuzzing.Inputs(SEED, scale=1)
    statuses = collections.Counter()
    gaps = {}
    lock = threading.Lock()
    numbers = itertools.count(1)

    def client(streams, end):
        while time.monotonic() < end:
            with lock:
                number = next(numbers)
                kind, body = inputs.request()
            status, _ = fuzzing.send(console, body, PATIENCE_SECONDS)
            with lock:
                statuses[status] += 1
                gaps[f"by the end of input {number}, {kind}"] = streams.take_longest_gap()

    with (
        fuzzing.MemoryCap(console, CAP_BYTES) as memory,
        fuzzing.Streams(console) as streams,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        end = time.monotonic() + SECONDS
        for running in [pool.submit(client, streams, end) for _ in range(CLIENTS)]:
            running.result()
    failures = sum(count for status, count in statuses.items() if str(status).startswith("5"))
    failures += sum(run["ended_at"] is not None for run in console.runs())
    figures = f"{statuses.total()} inputs in {SECONDS} s, seed {SEED}; " + ", ".join(
        f"{status}: {count}" for status, count in statuses.most_common()
    )
    yield row("server errors and stopped workers under the fuzzer", failures, "", figures, most=0)
    worst = max(gaps, key=gaps.get)
    figures = f"{worst}; {streams.tokens:,} tokens; load average {os.getloadavg()[1]:.1f}"
    yield row("longest gap in a stream beside the fuzzer", gaps[worst], " s", figures, most=0.5)
    figures = f"the console's own: {memory.console_peak / 1e6:.0f} MB"
    peak = memory.peak / 1e9
    yield row(
        "memory of all processes under the fuzzer", peak, " GB", figures, most=CAP_BYTES / 1e9
    )
