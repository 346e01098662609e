"""Recovery after a crash, and retention."""

import math
import time
from collections import defaultdict
from dataclasses import dataclass

from sqlalchemy import Connection

from ..messages import Message
from . import bodies, erasure, links, search
from .series import MEMORY_INTERVALS
from .tables import IN_FLIGHT

# Requests deleted in one transaction, which is as long as new records must wait.
BATCH = 200
# A log that is too large is brought down to this share of its limit, so that it is seldom weighed.
KEPT_SHARE = 0.95
# A message counts for the last request that sent it.
SIZE_QUERIES = (
    # A row's figures and its entries in the indexes take about 600 bytes.
    "SELECT key, total(600 + length(parameters) + length(findings)) FROM request",
    # The text index holds about as much again as the text that is kept for it.
    "SELECT key, total(length(outline)) + total(length(reply)) + 2 * total(length(indexed)) "
    "FROM request CROSS JOIN content ON request.id = request_id",
    f"SELECT key, total({bodies.PART_ROW_BYTES} + length(data)) "
    "FROM request CROSS JOIN part ON request.id = last_request_id",
)
ENDED = "SELECT id FROM request WHERE +status NOT IN (?, ?, ?)"
# By the name of a key, or None for no named key.
Shares = dict[str | None, float]
INTERRUPTED = Message("The console stopped during this request.")


def mark_interrupted(db: Connection) -> list[int]:
    """Close what a console that died left open. Returns the requests that were cut off."""
    db.exec_driver_sql(
        "UPDATE run SET end_reason = 'interrupted', ended_at = max(started_at, coalesce("
        "(SELECT max(at) FROM memory_sample WHERE interval = 2 AND model = run.model), 0)) "
        "WHERE ended_at IS NULL"
    )
    cut_off = db.exec_driver_sql(
        "UPDATE request SET status = 'interrupted', error = ? WHERE status IN (?, ?, ?) RETURNING id",
        (INTERRUPTED, *IN_FLIGHT),
    )
    return list(cut_off.scalars())


@dataclass(frozen=True)
class Due:
    """What a retention would delete."""

    total: int
    by_age: int
    # An estimate, since requests differ in size.
    by_size: int
    used_bytes: int
    has_old_figures: bool


def due(db: Connection, max_days: float, max_bytes: float) -> Due:
    def count(query: str, *values: float) -> int:
        return int(db.exec_driver_sql(query, values).scalar_one())

    oldest, used = time.time() - max_days * 86400, _used_bytes(db)
    total = count("SELECT count(*) FROM request")
    old_figures = count(
        "SELECT EXISTS (SELECT 1 FROM memory_sample WHERE interval = 300 AND at < ?1 - 300) "
        "OR EXISTS (SELECT 1 FROM memory_sample WHERE interval = 3600 AND at < ?1 - 3600)",
        oldest,
    )
    return Due(
        total=total,
        by_age=count("SELECT count(*) FROM request WHERE created_at < ?", oldest),
        by_size=math.ceil(total * (1 - KEPT_SHARE * max_bytes / used)) if used > max_bytes else 0,
        used_bytes=used,
        has_old_figures=bool(old_figures),
    )


def prune_figures(db: Connection, max_days: float) -> None:
    oldest = time.time() - max_days * 86400
    for interval, kept in MEMORY_INTERVALS.items():
        cutoff = max(oldest, time.time() - kept) if kept else oldest
        db.exec_driver_sql(
            "DELETE FROM memory_sample WHERE interval = ? AND at < ?", (interval, cutoff)
        )
    db.exec_driver_sql("DELETE FROM usage WHERE at < ?", (oldest,))
    # The log of a worker that has served can quote a request.
    tails = db.exec_driver_sql(
        "UPDATE run SET log_tail = NULL WHERE started_at < ?1 AND ended_at < ?1 AND requests > 0 "
        "AND log_tail IS NOT NULL",
        (oldest,),
    )
    if tails.rowcount:
        erasure.ask_for(db)


def prune_by_age(db: Connection, max_days: float) -> list[int]:
    """Delete one batch of the requests that are too old, and return it."""
    oldest = time.time() - max_days * 86400
    query = f"{ENDED} AND created_at < ? ORDER BY created_at LIMIT ?"
    expired = list(db.exec_driver_sql(query, (*IN_FLIGHT, oldest, BATCH)).scalars())
    _delete(db, expired)
    return expired


def shares_of_excess(db: Connection, max_bytes: float) -> Shares:
    """The bytes that each key's requests take. Empty unless the database is over the limit."""
    used = _used_bytes(db)
    if used <= max_bytes:
        return {}
    if not db.exec_driver_sql("SELECT 1 FROM request WHERE key IS NOT NULL").first():
        return {None: used}
    return _sizes(db)


def _sizes(db: Connection, condition: str = "1") -> Shares:
    sizes: Shares = defaultdict(float)
    for query in SIZE_QUERIES:
        for key, size in db.exec_driver_sql(f"{query} WHERE {condition} GROUP BY +key"):
            sizes[key] += size
    return sizes


def prune_by_size(db: Connection, max_bytes: float, shares: Shares) -> list[int]:
    """Delete the oldest few requests of the key that takes most, and return them."""
    while shares and _used_bytes(db) > KEPT_SHARE * max_bytes:
        key = max(shares, key=shares.__getitem__)
        query = f"{ENDED} AND key IS ? ORDER BY id LIMIT ?"
        oldest = list(db.exec_driver_sql(query, (*IN_FLIGHT, key, BATCH)).scalars())
        if oldest:
            few = oldest[: max(1, len(oldest) // 10)]
            shares[key] -= _sizes(db, f"request.id IN ({', '.join(map(str, few))})")[key]
            _delete(db, few)
            return few
        del shares[key]
    return []


def _delete(db: Connection, request_ids: list[int]) -> None:
    """These alone: a wrong clock can make a request look older than those before it."""
    if not request_ids:
        return
    for request_id in request_ids:
        search.remove(db, request_id)
        links.remove(db, request_id)
        db.exec_driver_sql("DELETE FROM content WHERE request_id = ?", (request_id,))
        db.exec_driver_sql("DELETE FROM request WHERE id = ?", (request_id,))
    bodies.release_parts(db, request_ids)
    # A deletion only adds a marker to the text index; merging frees the space.
    db.exec_driver_sql("INSERT INTO request_text (request_text, rank) VALUES ('merge', -200)")
    release_free_pages(db)
    erasure.ask_for(db)


def _pragma(db: Connection, name: str) -> int:
    return int(db.exec_driver_sql(f"PRAGMA {name}").scalar_one())


def _used_bytes(db: Connection) -> int:
    return (_pragma(db, "page_count") - _pragma(db, "freelist_count")) * _pragma(db, "page_size")


def release_free_pages(db: Connection) -> None:
    # Python's driver steps this pragma once, which frees one page.
    for _ in range(_pragma(db, "freelist_count")):
        db.exec_driver_sql("PRAGMA incremental_vacuum(1)").close()
