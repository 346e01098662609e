"""What the console's own process and database take."""

import concurrent.futures
import json
import threading
import time

import httpx
import psutil

from mlx_console.backend.planning import memory
from support.running import user

from .harness import row, source_text

WARM_UP, REQUESTS, IDLE_SECONDS = 2000, 20_000, 20
PAGES = (
    "/",
    "/models",
    "/settings?model=smollm",
    "/requests",
    "/requests/1",
    "/runs",
    "/cache",
    "/compare",
)


def _keep_the_overview_open(console, closed):
    """As a browser does: the live stream, and the chart every 4 seconds."""

    def stream():
        with httpx.stream(
            "GET", f"{console.url}/?live=1", timeout=None, trust_env=False
        ) as response:
            for _ in response.iter_raw():
                if closed.is_set():
                    return

    def chart():
        while not closed.wait(4):
            console.http.get("/charts/memory")

    for work in (stream, chart):
        threading.Thread(target=work, daemon=True).start()


def process(bench):
    console = bench.console("real")
    console.chat("smollm")
    closed = threading.Event()
    _keep_the_overview_open(console, closed)
    time.sleep(3)
    busy = psutil.Process(console.process.pid).cpu_percent(IDLE_SECONDS)
    closed.set()
    yield row(
        "idle CPU with the overview open", busy, "%", f"of one core, over {IDLE_SECONDS} s", most=2
    )
    console.do("unload", "smollm")

    console = bench.instant_console()

    def held_after(count):
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(
                pool.map(lambda number: console.chat("smollm", f"Question {number}"), range(count))
            )
        for page in PAGES:
            console.http.get(page)
        return memory.of_process(console.process.pid) / 1e6

    before, halfway, after = (
        held_after(WARM_UP),
        held_after(REQUESTS // 2),
        held_after(REQUESTS // 2),
    )
    yield row(
        "memory of the console process",
        after,
        " MB",
        "after all of these requests and pages",
        most=120,
    )
    figures = f"{before:.1f}, {halfway:.1f} and {after:.1f} MB at the start, middle and end"
    yield row(f"its growth over {REQUESTS:,} requests", after / before, "×", figures, most=1.01)


def database(bench):
    console, messages = bench.instant_console(), []

    def size():
        console.restart()
        return (console.home / "console.db").stat().st_size

    before, text = size(), source_text(500_000)
    for turn in range(200):
        messages += user(text[turn * 2400 : (turn + 1) * 2400])
        messages.append(console.chat("smollm", messages)["choices"][0]["message"])
    grown, final = size() - before, len(json.dumps(messages))
    figures = f"{grown / 1000:,.0f} kB for a conversation of {final / 1000:,.0f} kB"
    yield row("database growth over 200 turns", grown / final, "×", figures, most=3)
