"""Requests and tokens by day, model and key."""

import datetime
from collections.abc import Sequence
from typing import Any, Literal

from sqlalchemy import Connection

from .database import Database
from .tables import Request

Column = Literal["date", "model", "key"]
FIGURES = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
MOST_DAYS = 36_500


def add(db: Connection, row: Request) -> None:
    """Once for each request, when it has ended. A name that no model ran under is not kept."""
    tokens = row.prompt_tokens or 0, row.cached_tokens or 0, row.completion_tokens or 0
    if row.route == "messages/count_tokens":  # the model has read none of them
        tokens = 0, 0, 0
    additions = ", ".join(f"{name} = {name} + excluded.{name}" for name in FIGURES)
    db.exec_driver_sql(
        "INSERT INTO daily_usage VALUES (date(?, 'unixepoch', 'localtime'), "
        "coalesce((SELECT model FROM run WHERE model = ? LIMIT 1), ''), ?, 1, ?, ?, ?) "
        f"ON CONFLICT DO UPDATE SET {additions}",
        (row.created_at, row.model, row.key or "", *tokens),
    )


def first_day(days: int) -> datetime.date:
    """Of so many days that end with today."""
    return datetime.date.today() - datetime.timedelta(days - 1)


def totals(database: Database, days: int, *by: Column) -> Sequence[Any]:
    columns = ", ".join(by)
    sums = ", ".join(f"sum({name}) AS {name}" for name in FIGURES)
    with database.engine.connect() as db:
        return db.exec_driver_sql(
            f"SELECT {columns}, max(date) AS last_date, {sums} FROM daily_usage WHERE date >= ? "
            f"GROUP BY {columns} ORDER BY {columns}",
            (first_day(days).isoformat(),),
        ).all()
