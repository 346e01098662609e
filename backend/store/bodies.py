"""Request bodies, stored so that an agent's resent history costs nothing.

Each message is a part, stored once under its digest. A request keeps an outline: its small
values, and ranges of part ids in place of the large ones.
"""

import hashlib
import json
import zlib
from typing import Any

from pydantic_core import to_json
from sqlalchemy import Connection

CONVERSATION_KEYS = ("messages", "input")
# In a stored reply: a digest of the rendered prompt, which is too large to keep.
PROMPT_DIGEST = "prompt_digest"
PART_BYTES = 200
SQL_BATCH = 500


def pack(value: Any) -> bytes:
    return zlib.compress(to_json(value))


def unpack(data: bytes) -> Any:
    return json.loads(zlib.decompress(data))


def store(db: Connection, request_id: int, body: dict[str, Any]) -> None:
    outline: dict[str, Any] = {}
    for key, value in body.items():
        if key in CONVERSATION_KEYS and isinstance(value, list):
            outline[key] = {
                "items": _ranges(_store_parts(db, request_id, list(map(to_json, value))))
            }
            continue
        data = to_json(value)
        if len(data) > PART_BYTES:
            outline[key] = {"part": _store_parts(db, request_id, [data])[0]}
        else:
            outline[key] = {"value": value}
    db.exec_driver_sql(
        "INSERT OR REPLACE INTO content (request_id, outline) VALUES (?, ?)",
        (request_id, pack(outline)),
    )


def load(db: Connection, outline: bytes) -> dict[str, Any]:
    def parts(first: int, last: int) -> list[Any]:
        query = "SELECT data FROM part WHERE id BETWEEN ? AND ? ORDER BY id"
        return [unpack(data) for (data,) in db.exec_driver_sql(query, (first, last))]

    body = {}
    for key, entry in unpack(outline).items():
        if "items" in entry:
            body[key] = [item for span in entry["items"] for item in parts(*span)]
        elif "part" in entry:
            body[key] = parts(entry["part"], entry["part"])[0]
        else:
            body[key] = entry["value"]
    return body


def _store_parts(db: Connection, request_id: int, parts: list[bytes]) -> list[int]:
    digests = [hashlib.sha256(part).digest()[:16] for part in parts]
    ids: dict[bytes, int] = {}
    for start in range(0, len(digests), SQL_BATCH):
        batch = digests[start : start + SQL_BATCH]
        known = db.exec_driver_sql(
            "UPDATE part SET last_request_id = max(last_request_id, ?) "
            f"WHERE digest IN ({','.join('?' * len(batch))}) RETURNING digest, id",
            (request_id, *batch),
        )
        ids.update((digest, part_id) for digest, part_id in known)
    for digest, part in zip(digests, parts, strict=True):
        if digest not in ids:
            ids[digest] = db.exec_driver_sql(
                "INSERT INTO part (last_request_id, digest, data) VALUES (?, ?, ?)",
                (request_id, digest, zlib.compress(part)),
            ).lastrowid
    return [ids[digest] for digest in digests]


def _ranges(ids: list[int]) -> list[list[int]]:
    ranges: list[list[int]] = []
    for part_id in ids:
        if ranges and ranges[-1][1] + 1 == part_id:
            ranges[-1][1] = part_id
        else:
            ranges.append([part_id, part_id])
    return ranges
