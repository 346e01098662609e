"""Every page and filter, with a million requests against a tenth of that."""

import contextlib
import sqlite3
import statistics
import time

from mlx_console.backend.store import search, series
from mlx_console.backend.store.database import Database

from .harness import interleaved, row

DAY = 86_400
FILTERS = (
    "", "model=smollm", "model=rare", "status=failed", "status=interrupted", "flagged=true", "within=3600",
    "within=2592000", "model=rare&status=failed", "model=smollm&flagged=true&status=done", "before=5000",
    "q=question", "q=topic17", "q=absent", "q=question+topic17", "q=question&model=rare",
    "q=question&status=interrupted", "q=topic17&within=86400",
)  # fmt: skip
# Every other request is in conversation 1. The rest are in conversations of 100.
CONVERSATION_PATHS = (
    "/conversations", "/conversations?before=5000", "/conversations/1", "/conversations/1?before=5000",
    "/conversations/200", "/requests?conversation=1", "/requests?conversation=200&q=question",
    "/requests?key=key3", "/requests?key=absent", "/usage", "/usage?days=365&by=key", "/keys",
    "/api/conversations", "/api/usage?days=30", "/api/requests?conversation=1",
)  # fmt: skip
USAGE_DAYS, USAGE_MODELS, KEYS = 365, 4, 5
PATHS = (
    "/", "/models", "/settings", "/settings?model=smollm", "/requests/1", "/runs", "/runs/1", "/cache",
    "/compare", "/engines", "/chat", "/metrics", "/api/requests",
    *(f"/charts/memory?span={span}" for span in (900, 21_600, 172_800, 2_592_000)),
    *(f"/requests?{query}" for query in FILTERS), *CONVERSATION_PATHS,
)  # fmt: skip


def _fill(path, requests, days):
    """Copies of the one real request, spread over the days, with a memory sample every minute."""
    began = time.time() - days * DAY
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        cursor = db.execute("SELECT * FROM request")
        real = dict(
            zip([column[0] for column in cursor.description], cursor.fetchone(), strict=True)
        )
        db.execute("UPDATE request SET created_at = ?", (began,))

        def copies():
            for number in range(2, requests + 1):
                yield real | {
                    "id": number,
                    "created_at": began + days * DAY * number / requests,
                    "model": "smollm" if number % 997 else "rare",
                    "status": "done" if number % 53 else "failed",
                    "key": f"key{number % KEYS}",
                    "flagged": number % 211 == 0,
                    "preview": f"A question about topic{number % 499}, numbered {number}",
                }

        db.executemany(
            f"INSERT INTO request VALUES ({', '.join(f':{name}' for name in real)})", copies()
        )
        db.create_function("tags", 4, lambda *values: " ".join(search.tags(*values)))
        db.execute(
            "INSERT INTO request_text (rowid, text, tags) "
            "SELECT id, preview, tags(model, status, flagged, key) FROM request WHERE id > 1"
        )
        _group(db)
    database = Database(path)
    with database.writing() as session:
        sample = [("", 8 * 10**9, None, None, None), ("smollm", 10**9, 10**8, 10**7, 10**8)]
        series.add_memory(
            session.connection(), [(began + at, sample) for at in range(0, days * DAY, 60)]
        )
        for at in range(0, days * DAY, series.USAGE_INTERVAL):
            series.add_usage(session.connection(), began + at, "smollm", 1000, 500, 1, 10**6)
    database.engine.dispose()


def _group(db):
    """With a year of usage, since that outlasts the log."""
    db.execute("DELETE FROM link")
    db.execute("DELETE FROM conversation")
    db.execute(
        "INSERT INTO link SELECT id, iif(id % 2, 1, max(2, id / 200 * 200)), "
        "iif(id % 2, id / 2, id % 200 / 2) + 1, id - 2, 'next', id % 7 = 0, 1, random(), 0, 0 FROM request"
    )
    db.execute(
        "INSERT INTO conversation SELECT conversation_id, max(id), created_at, client, key, model, "
        "count(*), sum(prompt_tokens), sum(cached_tokens), sum(completion_tokens), sum(flagged), 0, "
        "stages FROM link JOIN request ON id = request_id GROUP BY conversation_id"
    )
    db.executemany(
        "INSERT INTO daily_usage VALUES (date('now', ?), ?, ?, 'id', 1000, 9000000, 8000000, 50000)",
        [
            (f"-{day} days", f"model{model}", f"key{key}")
            for day in range(USAGE_DAYS)
            for model in range(USAGE_MODELS)
            for key in range(KEYS)
        ],
    )


def at_scale(bench):
    consoles = {}
    for name, requests, days in (("large", 1_000_000, 30), ("small", 100_000, 3)):
        consoles[name] = console = bench.console(name)
        console.set(retention_days=40)
        console.chat("smollm")
        console.stop()
        _fill(console.home / "console.db", requests, days)
        console.start()

    def milliseconds(console, path):
        began = time.perf_counter()
        console.http.get(path).raise_for_status()
        return 1000 * (time.perf_counter() - began)

    times = {}
    for path in PATHS:
        sides = {
            name: lambda _, c=console, p=path: milliseconds(c, p)
            for name, console in consoles.items()
        }
        times[path] = {
            name: statistics.median(side) for name, side in interleaved(9, **sides).items()
        }
    slowest = max(times, key=lambda path: times[path]["large"])
    yield row(
        f"slowest of {len(times)} pages and filters",
        times[slowest]["large"],
        " ms",
        f"`{slowest}`",
        most=150,
    )
    slowest = max(CONVERSATION_PATHS, key=lambda path: times[path]["large"])
    measure = f"slowest of the {len(CONVERSATION_PATHS)} for conversations, usage and keys"
    yield row(measure, times[slowest]["large"], " ms", f"`{slowest}`", most=50)
    worst = max(times, key=lambda path: times[path]["large"] / times[path]["small"])
    large, small = times[worst].values()
    figures = f"`{worst}`: {large:.1f} against {small:.1f} ms"
    yield row("worst of them, against a tenth of the log", large / small, "×", figures, most=2)
