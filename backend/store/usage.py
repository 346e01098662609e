"""Requests and tokens by day, model and key."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from sqlalchemy import Connection

from ..protocols import PROTOCOLS
from .database import Database
from .keys import REVOKED, Key
from .tables import Request

Column = Literal["date", "model", "key"]
FIGURES = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
COUNTING_ROUTES = {
    route for route, protocol in PROTOCOLS.items() if protocol.task in ("count", "tokenize")
}
MOST_DAYS = 36_500
# The id of a key that was revoked before the log kept ids.
UNKNOWN_KEY = "unknown"
LOCAL_DATE = "date({}, 'unixepoch', 'localtime')"
MODEL_THAT_RAN = "coalesce((SELECT model FROM run WHERE run.model = {} LIMIT 1), '')"
ADD_UP = "ON CONFLICT DO UPDATE SET " + ", ".join(f"{n} = {n} + excluded.{n}" for n in FIGURES)
SHOWN_KEY = (
    "key || iif(key_id = coalesce((SELECT value FROM json_each(:ids) "
    "WHERE json_each.key = daily_usage.key), key_id), '', :revoked)"
)


class Tokens(NamedTuple):
    """`cached` is a part of `prompt`."""

    prompt: int = 0
    cached: int = 0
    completion: int = 0


def tokens_of(row: Request) -> Tokens:
    """What the model really read and wrote for a request that has ended."""
    if row.route in COUNTING_ROUTES:
        return Tokens()
    is_read_whole = row.status == "done" or row.ttft_seconds is not None
    read = (row.prompt_tokens if is_read_whole else row.prefilled_tokens) or 0
    return Tokens(read, min(row.cached_tokens or 0, read), row.completion_tokens or 0)


def add(db: Connection, row: Request) -> None:
    """Once for each request, when it has ended. A name that no model ran under is not kept."""
    db.exec_driver_sql(
        f"INSERT INTO daily_usage VALUES ({LOCAL_DATE.format('?')}, {MODEL_THAT_RAN.format('?')}, "
        f"?, ?, 1, ?, ?, ?) {ADD_UP}",
        (row.created_at, row.model, row.key or "", row.key_id, *tokens_of(row)),
    )


def first_day(days: int) -> datetime.date:
    """Of so many days that end with today."""
    return datetime.date.today() - datetime.timedelta(days - 1)


def totals(database: Database, key_ids: Mapping[str, str], days: int, *by: Column) -> Sequence[Any]:
    """`key_ids` says which key has each name now. Earlier keys of that name are summed apart."""
    columns = ", ".join(f"{SHOWN_KEY} AS key" if name == "key" else name for name in by)
    positions = ", ".join(str(number) for number in range(1, len(by) + 1))
    sums = ", ".join(f"sum({name}) AS {name}" for name in FIGURES)
    with database.engine.connect() as db:
        return db.exec_driver_sql(
            f"SELECT {columns}, max(date) AS last_date, {sums} FROM daily_usage "
            f"WHERE date >= :first GROUP BY {positions} ORDER BY {positions}",
            {"first": first_day(days).isoformat(), "ids": json.dumps(key_ids), "revoked": REVOKED},
        ).all()


def assign_key_ids(db: Connection, keys: list[Key]) -> None:
    """Format 0004 kept only names. What was logged since a key was made is that key's."""
    unassigned = "FROM daily_usage WHERE key != '' AND key_id = ''"
    if not db.exec_driver_sql(f"SELECT 1 {unassigned}").first():
        return
    figures = ", ".join(FIGURES)
    for key in keys:
        values = {"name": key.name, "id": key.id, "made": key.created_at}
        db.exec_driver_sql(
            "UPDATE request SET key_id = :id "
            "WHERE key = :name AND key_id = '' AND created_at >= :made",
            values,
        )
        _set_apart_namesake(db, key)
        its_days = f"{unassigned} AND key = :name AND date >= {LOCAL_DATE.format(':made')}"
        db.exec_driver_sql(
            f"INSERT INTO daily_usage SELECT date, model, key, :id, {figures} {its_days} "
            f"AND requests > 0 {ADD_UP}",
            values,
        )
        db.exec_driver_sql(f"DELETE {its_days}", values)
    db.exec_driver_sql(
        "UPDATE request SET key_id = ? WHERE key IS NOT NULL AND key_id = ''", (UNKNOWN_KEY,)
    )
    db.exec_driver_sql(
        f"INSERT INTO daily_usage SELECT date, model, key, ?, {figures} {unassigned} {ADD_UP}",
        (UNKNOWN_KEY,),
    )
    db.exec_driver_sql(f"DELETE {unassigned}")


def _set_apart_namesake(db: Connection, key: Key) -> None:
    """On the day that a key was made, its name's totals may hold an earlier key's requests."""
    day = LOCAL_DATE.format("created_at")
    for key_id, sign in (("", -1), (UNKNOWN_KEY, 1)):
        sums = ", ".join(
            f":sign * total({name} * (route != 'messages/count_tokens'))" for name in FIGURES[1:]
        )
        db.exec_driver_sql(
            f"INSERT INTO daily_usage SELECT {day}, {MODEL_THAT_RAN.format('request.model')}, "
            f"key, :id, :sign * count(*), {sums} FROM request WHERE key = :name AND key_id = '' "
            f"AND {day} = {LOCAL_DATE.format(':made')} GROUP BY 1, 2 {ADD_UP}",
            {"name": key.name, "made": key.created_at, "id": key_id, "sign": sign},
        )
