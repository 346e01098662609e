"""Recovery after a crash, and retention."""

import math
import time
from dataclasses import dataclass

from sqlalchemy import Connection

from ..messages import Message
from . import bodies, links, search
from .series import MEMORY_INTERVALS
from .tables import IN_FLIGHT

# Requests deleted in one transaction, which is as long as new records must wait.
BATCH = 200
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
        by_size=math.ceil(total * max(0.0, 1 - max_bytes / used)),
        used_bytes=used,
        has_old_figures=bool(old_figures),
    )


def prune(db: Connection, max_days: float, max_bytes: float) -> bool:
    """Delete one batch of what is too old or too much. Returns whether there may be more."""
    oldest = time.time() - max_days * 86400
    for interval, kept in MEMORY_INTERVALS.items():
        cutoff = max(oldest, time.time() - kept) if kept else oldest
        db.exec_driver_sql(
            "DELETE FROM memory_sample WHERE interval = ? AND at < ?", (interval, cutoff)
        )
    db.exec_driver_sql("DELETE FROM usage WHERE at < ?", (oldest,))
    ended = "SELECT id FROM request WHERE +status NOT IN (?, ?, ?)"
    query = f"{ended} AND created_at < ? ORDER BY created_at LIMIT ?"
    expired = list(db.exec_driver_sql(query, (*IN_FLIGHT, oldest, BATCH)).scalars())
    if not expired and _used_bytes(db) > max_bytes:
        first = list(
            db.exec_driver_sql(f"{ended} ORDER BY id LIMIT ?", (*IN_FLIGHT, BATCH)).scalars()
        )
        expired = first[: max(1, len(first) // 10)]
    if not expired:
        return False
    _delete(db, expired)
    # A deletion only adds a marker to the text index; merging frees the space.
    db.exec_driver_sql("INSERT INTO request_text (request_text, rank) VALUES ('merge', -200)")
    _release_free_pages(db)
    return True


def _delete(db: Connection, request_ids: list[int]) -> None:
    """These alone: a wrong clock can make a request look older than those before it."""
    for request_id in request_ids:
        search.remove(db, request_id)
        links.remove(db, request_id)
        db.exec_driver_sql("DELETE FROM content WHERE request_id = ?", (request_id,))
        db.exec_driver_sql("DELETE FROM request WHERE id = ?", (request_id,))
    bodies.release_parts(db, request_ids)


def _pragma(db: Connection, name: str) -> int:
    return int(db.exec_driver_sql(f"PRAGMA {name}").scalar_one())


def _used_bytes(db: Connection) -> int:
    return (_pragma(db, "page_count") - _pragma(db, "freelist_count")) * _pragma(db, "page_size")


def _release_free_pages(db: Connection) -> None:
    # Python's driver steps this pragma once, which frees one page.
    for _ in range(_pragma(db, "freelist_count")):
        db.exec_driver_sql("PRAGMA incremental_vacuum(1)").close()
