"""Figures over time: memory samples and cache use."""

import sqlite3
import time
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection

from .database import Database, is_damage

# Each sample goes into all of these intervals, so that any span is a few hundred rows.
# seconds per point: how long it is kept, where that is shorter than the log
MEMORY_INTERVALS = {2: 3600, 30: 6 * 3600, 300: 3 * 86400, 3600: None}
MAX_POINTS = 800
# Every time zone's day starts on a quarter of an hour.
USAGE_INTERVAL = 900
MACHINE = ""

Sample = tuple[str, int, int | None, int | None, int | None]


def add_memory(db: Connection, batch: list[tuple[float, list[Sample]]]) -> None:
    rows = [
        (step, int(at // step * step), *sample)
        for at, samples in batch
        for sample in samples
        for step in MEMORY_INTERVALS
    ]
    if not rows:
        return
    db.exec_driver_sql(
        "INSERT INTO memory_sample (interval, at, model, process, active, cached, peak) "
        "VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET process = excluded.process, "
        "active = excluded.active, cached = excluded.cached, peak = excluded.peak "
        "WHERE excluded.process > process",
        rows,
    )


def memory(database: Database, span: float) -> tuple[int, Sequence[Any]]:
    interval = next((step for step in MEMORY_INTERVALS if span / step <= MAX_POINTS), 3600)
    with database.engine.connect() as db:
        # The driver's own tuples: wrapping each in a row takes longer than the query.
        cursor = db.connection.cursor()
        try:
            cursor.execute(
                "SELECT at, model, process, active, cached, peak FROM memory_sample "
                "WHERE interval = ? AND at >= ? ORDER BY at",
                (interval, time.time() - span),
            )
            return interval, cursor.fetchall()
        except sqlite3.DatabaseError as error:
            if is_damage(error):
                raise database.found_damage() from error
            raise


def add_usage(
    db: Connection,
    at: float,
    model: str,
    prompt_tokens: int = 0,
    cached_tokens: int = 0,
    saved_seconds: float = 0,
    written_bytes: int = 0,
) -> None:
    quarter = int(at // USAGE_INTERVAL * USAGE_INTERVAL)
    db.exec_driver_sql(
        "INSERT INTO usage (at, model, prompt_tokens, cached_tokens, saved_seconds, written_bytes) "
        "VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET "
        "prompt_tokens = prompt_tokens + excluded.prompt_tokens, "
        "cached_tokens = cached_tokens + excluded.cached_tokens, "
        "saved_seconds = saved_seconds + excluded.saved_seconds, "
        "written_bytes = written_bytes + excluded.written_bytes",
        (quarter, model, prompt_tokens, cached_tokens, saved_seconds, written_bytes),
    )


def usage(database: Database, span: float, by: str) -> Sequence[Any]:
    """Totals per `model`, `quarter` of an hour or local `day`."""
    key = {
        "model": "model",
        "quarter": "at",
        "day": "date(at, 'unixepoch', 'localtime')",
    }[by]
    with database.engine.connect() as db:
        return db.exec_driver_sql(
            f"SELECT {key} AS key, sum(prompt_tokens) AS prompt_tokens, "
            "sum(cached_tokens) AS cached_tokens, sum(saved_seconds) AS saved_seconds, "
            "sum(written_bytes) AS written_bytes FROM usage WHERE at >= ? GROUP BY 1 ORDER BY 1",
            (time.time() - span,),
        ).all()
