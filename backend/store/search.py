"""The full-text index over what is new in each request, its reply and its error.

Model, key, status and flag are indexed as words too, so that a search within them needs no scan.
"""

import hashlib
import re

from sqlalchemy import Connection

from .bodies import NO_BODY, pack, unpack

# Scripts written without spaces are indexed by character, and searched as phrases.
UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff]")
MAX_INDEXED_CHARACTERS = 1_000_000
WORD = re.compile(r"[^\W_]+")
# A deletion only adds a marker to the index. This drops the markers, and the words that they name.
COMPACT = "INSERT INTO request_text (request_text) VALUES ('optimize')"


def _spaced(text: str) -> str:
    return text if text.isascii() else UNSPACED.sub(r" \g<0> ", text)


def tags(model: str = "", status: str = "", flagged: bool = False, key: str = "") -> list[str]:
    words = []
    if model:
        words.append("m" + hashlib.sha256(model.encode()).hexdigest()[:12])
    if key:
        words.append("k" + hashlib.sha256(key.encode()).hexdigest()[:12])
    if status:
        words.append(status)
    if flagged:
        words.append("flagged")
    return [f"x0{word}" for word in words]


def add(db: Connection, request_id: int, text: str, row_tags: list[str]) -> None:
    columns = [_spaced(text[-MAX_INDEXED_CHARACTERS:]), " ".join(row_tags)]
    stored = db.exec_driver_sql(
        "INSERT INTO content (request_id, outline, indexed, words) VALUES (?, ?, ?, ?) "
        "ON CONFLICT DO UPDATE SET indexed = excluded.indexed, words = excluded.words "
        "WHERE indexed IS NULL",
        (request_id, NO_BODY, pack(columns), sum(1 for _ in WORD.finditer(columns[0]))),
    )
    if stored.rowcount:
        insert(db, request_id, columns)


def insert(db: Connection, request_id: int, columns: list[str]) -> None:
    db.exec_driver_sql(
        "INSERT INTO request_text (rowid, text, tags) VALUES (?, ?, ?)", (request_id, *columns)
    )


def remove(db: Connection, request_id: int) -> None:
    query = "SELECT indexed FROM content WHERE request_id = ?"
    indexed = db.exec_driver_sql(query, (request_id,)).scalar()
    if indexed:
        db.exec_driver_sql(
            "INSERT INTO request_text (request_text, rowid, text, tags) VALUES ('delete', ?, ?, ?)",
            (request_id, *unpack(indexed)),
        )


def match(text: str, row_tags: list[str]) -> str:
    """The user's words as quoted phrases: none of them is read as query syntax."""
    words = text.replace("\0", " ").replace('"', " ").split() or [""]
    phrases = " ".join(f'"{_spaced(word)}"' for word in words)
    return " AND ".join([f"text : ({phrases})", *(f"tags : {tag}" for tag in row_tags)])
