"""Recovery after a crash, and retention."""

import time

from sqlalchemy import Connection

from ..messages import Message
from . import search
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


def prune(db: Connection, max_days: float, max_bytes: float) -> bool:
    """Delete one batch of what is too old or too much. Returns whether there may be more."""
    oldest = time.time() - max_days * 86400
    for interval, kept in MEMORY_INTERVALS.items():
        cutoff = max(oldest, time.time() - kept) if kept else oldest
        db.exec_driver_sql(
            "DELETE FROM memory_sample WHERE interval = ? AND at < ?", (interval, cutoff)
        )
    db.exec_driver_sql("DELETE FROM usage WHERE at < ?", (oldest,))
    rows = db.exec_driver_sql(
        "SELECT id, created_at FROM request ORDER BY id LIMIT ?", (BATCH,)
    ).all()
    expired = [row.id for row in rows if row.created_at < oldest]
    if not expired and _used_bytes(db) > max_bytes:
        expired = [row.id for row in rows[: max(1, len(rows) // 10)]]
    if not expired:
        return False
    search.remove_up_to(db, expired[-1])
    db.exec_driver_sql("DELETE FROM content WHERE request_id <= ?", (expired[-1],))
    db.exec_driver_sql("DELETE FROM part WHERE last_request_id <= ?", (expired[-1],))
    db.exec_driver_sql("DELETE FROM request WHERE id <= ?", (expired[-1],))
    # A deletion only adds a marker to the text index; merging frees the space.
    db.exec_driver_sql("INSERT INTO request_text (request_text, rank) VALUES ('merge', -200)")
    _release_free_pages(db)
    return True


def _pragma(db: Connection, name: str) -> int:
    return int(db.exec_driver_sql(f"PRAGMA {name}").scalar_one())


def _used_bytes(db: Connection) -> int:
    return (_pragma(db, "page_count") - _pragma(db, "freelist_count")) * _pragma(db, "page_size")


def _release_free_pages(db: Connection) -> None:
    # Python's driver steps this pragma once, which frees one page.
    for _ in range(_pragma(db, "freelist_count")):
        db.exec_driver_sql("PRAGMA incremental_vacuum(1)").close()
