"""What going through the console costs, against the same worker directly."""

import concurrent.futures
import json
import statistics

import httpx
import psutil

from support.running import user

from .harness import interleaved, median_ratio, row, source_text, timed


def direct(console):
    """A client of the loaded model's own process."""
    worker = psutil.Process(console.model("smollm")["pid"])
    sockets = [
        s
        for process in (worker, *worker.children())
        for s in process.net_connections("all")
        if s.laddr
    ]
    address = sockets[0].laddr
    if isinstance(address, str):
        return httpx.Client(
            base_url="http://worker", transport=httpx.HTTPTransport(uds=address), timeout=600
        )
    return httpx.Client(base_url=f"http://127.0.0.1:{address.port}", trust_env=False)


def both_ways(console, measure):
    worker, path = direct(console), console.model("smollm")["path"]
    return {
        "through": lambda _: measure(console.http, {"model": "smollm"}),
        "direct": lambda _: measure(worker, {"model": path, "context_management": []}),
    }


def decode(bench):
    console = bench.console()
    console.do("load", "smollm")
    # One pair can be 10% off on a shared machine, and the target allows 3%.
    for streams, tokens, rounds in ((1, 40, 40), (16, 24, 40)):

        def rate(client, fields, streams=streams, tokens=tokens):
            body = {
                **fields,
                "messages": user("Tell a long story about a fox."),
                "max_tokens": tokens,
            }
            with concurrent.futures.ThreadPoolExecutor(streams) as pool:
                timings = list(pool.map(lambda _: timed(client, body), range(streams)))
            span = max(t.ended for t in timings) - min(t.first for t in timings)
            return sum(t.usage["completion_tokens"] - 1 for t in timings) / span

        rates = interleaved(rounds, **both_ways(console, rate))
        figures = (
            " against ".join(f"{statistics.median(side):.1f}" for side in rates.values()) + " tok/s"
        )
        ratio = median_ratio(rates["through"], rates["direct"])
        yield row(f"decode through the console, {streams} at once", ratio, "×", figures, least=0.97)


def _added(console, messages, rounds):
    def ttft(client, fields):
        return 1000 * timed(client, {**fields, "messages": messages, "max_tokens": 1}).ttft

    times = interleaved(rounds, **both_ways(console, ttft))
    added = statistics.median(a - b for a, b in zip(times["through"], times["direct"], strict=True))
    medians = " against ".join(f"{statistics.median(side):.1f}" for side in times.values())
    return added, f"{medians} ms, {median_ratio(times['through'], times['direct']):.2f}×"


def first_token(bench):
    console = bench.console("real")
    console.do("load", "smollm")
    # One token past a cached block, so that the model's own time and its noise are small.
    prompts = ("Hi" + " you" * count for count in range(16))
    prompt = next(
        p
        for p in prompts
        if console.chat("smollm", p, max_tokens=1)["usage"]["prompt_tokens"] % 16 == 1
    )
    added, figures = _added(console, user(prompt), 200)
    yield row("added to the first token, short request", added, " ms", figures, most=5)

    text = source_text(470_000)
    roles = ("user", "assistant")
    messages = [
        {"role": roles[n % 2], "content": text[n * 1175 : (n + 1) * 1175]} for n in range(399)
    ]
    added, figures = _added(bench.instant_console(), messages, 100)
    size = f"{len(json.dumps(messages)) / 1000:.0f} kB"
    yield row(f"added to the first token, {size} conversation", added, " ms", figures, most=25)
