"""Put each request in a conversation, and keep the conversation's totals."""

import json
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection
from sqlmodel import select

from ..conversation.traces import Beginning, ReplyTraces, Traces
from .tables import Relation, Request

# Of the requests with one history, such as "hello", the newest so many are considered.
CANDIDATES = 32
# How long after a request's end a retry, a sub-agent or a summary of it may begin.
HANDOVER_SECONDS = 600
EARLIER = (
    "SELECT link.*, request.client, request.status, "
    "request.created_at + coalesce(request.total_seconds, 0) AS ended_at, "
    "EXISTS (SELECT 1 FROM link AS child WHERE child.parent_id = link.request_id "
    "AND child.relation IN ('next', 'branch')) AS is_continued "
    "FROM link JOIN request ON request.id = link.request_id WHERE request.key_id = ? "
)


@dataclass(frozen=True)
class Place:
    conversation_id: int
    parent_id: int | None = None
    relation: Relation = "start"
    in_sub_agent: bool = False


def add(db: Connection, row: Request, traces: Traces) -> None:
    """When the request arrives, so that its conversation shows it while it runs."""
    place = _place_of(db, row, traces)
    last = "SELECT number FROM link WHERE conversation_id = ? ORDER BY request_id DESC LIMIT 1"
    number = (db.exec_driver_sql(last, (place.conversation_id,)).scalar() or 0) + 1
    db.exec_driver_sql(
        "INSERT OR REPLACE INTO link (request_id, number, history, instructions, is_tallied, "
        "conversation_id, parent_id, relation, in_sub_agent) VALUES (?, ?, ?, ?, 0, ?, ?, ?, ?)",
        (row.id, number, traces.history, traces.instructions, *vars(place).values()),
    )
    enter(db, row, place.conversation_id, place.in_sub_agent)


def wait_in_line(db: Connection, request_id: int) -> bool:
    """Behind the requests that wait to be grouped, if any do: it may continue one of them."""
    queued = db.exec_driver_sql(
        "INSERT INTO link (request_id, number, relation, in_sub_agent, is_tallied) "
        "SELECT ?, 0, 'start', 0, 0 WHERE EXISTS (SELECT 1 FROM link WHERE conversation_id IS NULL)",
        (request_id,),
    )
    return bool(queued.rowcount)


def enter(db: Connection, row: Request, conversation_id: int, in_sub_agent: bool) -> None:
    """A conversation shows its first client and its latest model, whatever its sub-agents use."""
    db.exec_driver_sql(
        "INSERT INTO conversation VALUES (?, ?, ?, ?, ?, ?, 1, 0, 0, 0, 0, 0, '{}') "
        "ON CONFLICT DO UPDATE SET requests = requests + 1, "
        "last_request_id = max(last_request_id, excluded.last_request_id), "
        "last_at = max(last_at, excluded.last_at), model = iif(?, model, excluded.model)",
        (conversation_id, row.id, row.created_at, row.client, row.key, row.model, in_sub_agent),
    )


def finish(db: Connection, row: Request, reply: ReplyTraces | None) -> None:
    """When the request has ended. One that is in no conversation is left alone."""
    conversation_id = db.exec_driver_sql(
        "UPDATE link SET is_tallied = 1, reply = ? WHERE request_id = ? AND NOT is_tallied "
        "AND conversation_id IS NOT NULL RETURNING conversation_id",
        (reply.reply if reply else None, row.id),
    ).scalar()
    if conversation_id is None:
        return
    tally(db, row, conversation_id, 1)
    if reply and reply.marks:
        marks = [(digest, row.id) for digest in reply.marks]
        db.exec_driver_sql("INSERT OR IGNORE INTO mark VALUES (?, ?)", marks)


def tally(db: Connection, row: Request, conversation_id: int, sign: int) -> None:
    query = "SELECT stages FROM conversation WHERE id = ?"
    stages = json.loads(db.exec_driver_sql(query, (conversation_id,)).scalar() or "{}")
    for name, seconds in row.stages.items():
        stages[name] = max(0, round(stages.get(name, 0) + sign * seconds, 6))
    figures = {
        "prompt_tokens": row.prompt_tokens or 0,
        "cached_tokens": row.cached_tokens or 0,
        "completion_tokens": row.completion_tokens or 0,
        "flagged": row.flagged,
        "cache_misses": bool(row.cache_miss),
    }
    changes = ", ".join(f"{name} = {name} + ?" for name in figures)
    db.exec_driver_sql(
        f"UPDATE conversation SET {changes}, stages = ? WHERE id = ?",
        (*(sign * value for value in figures.values()), json.dumps(stages), conversation_id),
    )


def remove(db: Connection, request_id: int) -> None:
    """Before the request's own row is deleted."""
    db.exec_driver_sql("DELETE FROM mark WHERE request_id = ?", (request_id,))
    link = db.exec_driver_sql(
        "DELETE FROM link WHERE request_id = ? RETURNING conversation_id, is_tallied", (request_id,)
    ).first()
    if link is None or link.conversation_id is None:
        return
    if link.is_tallied:
        found = db.execute(select(Request).where(Request.id == request_id)).one()
        tally(db, Request(**found._asdict()), link.conversation_id, -1)
    chosen = (link.conversation_id,)
    db.exec_driver_sql("UPDATE conversation SET requests = requests - 1 WHERE id = ?", chosen)
    db.exec_driver_sql("DELETE FROM conversation WHERE id = ? AND requests <= 0", chosen)


def _place_of(db: Connection, row: Request, traces: Traces) -> Place:
    if traces.history is None:
        return Place(row.id)
    for same in _with_history(db, row, traces.history, 1):
        was_given_up = same.status in ("cancelled", "failed", "interrupted")
        if was_given_up and same.instructions == traces.instructions and _is_recent(same, row):
            return _after(same, "retry")
    parent = _with_longest_beginning(db, row, traces)
    if parent and not parent.is_continued:
        return _after(parent, "next")
    # A client that has trimmed or summarised its history is further on than its beginning shows.
    replier = _marked(db, row, traces.last_reply)
    if _is_further(replier, parent) and replier.client == row.client:
        parent = replier
    caller = _marked(db, row, traces.tasks)
    if caller and not parent and _is_recent(caller, row):
        return Place(caller.conversation_id, caller.request_id, "sub-agent", in_sub_agent=True)
    quoted = _marked(db, row, traces.quotes)
    if _is_further(quoted, parent) and _is_recent(quoted, row) and quoted.client == row.client:
        if traces.is_one_off and not parent:
            return Place(quoted.conversation_id, quoted.request_id, "aside", in_sub_agent=True)
        return _after(quoted, "quote")
    if parent:
        return _after(parent, "branch" if parent.is_continued else "next")
    return Place(row.id)


def _after(earlier: Any, relation: Relation) -> Place:
    # An aside that is followed was a summary, and the main thread goes on from it.
    in_sub_agent = earlier.in_sub_agent and (earlier.relation != "aside" or relation == "retry")
    return Place(earlier.conversation_id, earlier.request_id, relation, in_sub_agent)


def _is_further(earlier: Any, parent: Any) -> bool:
    if earlier is None or parent is None:
        return earlier is not None
    is_later = earlier.request_id > parent.request_id
    return bool(is_later and earlier.conversation_id == parent.conversation_id)


def _with_longest_beginning(db: Connection, row: Request, traces: Traces) -> Any:
    found = (_likeliest(db, beginning, row, traces) for beginning in traces.beginnings)
    return next(filter(None, found), None)


def _likeliest(db: Connection, beginning: Beginning, row: Request, traces: Traces) -> Any:
    """Two conversations can begin alike. Each then goes on from a request that no other has."""

    def likeness(earlier: Any) -> tuple[bool, ...]:
        return (
            earlier.reply == beginning.reply,
            earlier.instructions == traces.instructions,
            earlier.client == row.client,
            not earlier.is_continued,
        )

    best = max(_with_history(db, row, beginning.history, CANDIDATES), key=likeness, default=None)
    if best is None or not beginning.is_common:
        return best
    same_reply, same_instructions, same_client, is_open = likeness(best)
    is_likely = (
        same_reply or same_instructions or (same_client and is_open and _is_recent(best, row))
    )
    return best if is_likely else None


def _with_history(db: Connection, row: Request, history: int, limit: int) -> list[Any]:
    query = f"{EARLIER} AND history = ? ORDER BY link.request_id DESC LIMIT ?"
    return list(db.exec_driver_sql(query, (row.key_id, history, limit)))


def _marked(db: Connection, row: Request, digests: list[int]) -> Any:
    """The newest request whose reply had any of these."""
    if not digests:
        return None
    newest = "SELECT max((SELECT max(request_id) FROM mark WHERE digest = value)) FROM json_each(?)"
    query = f"{EARLIER} AND link.request_id = ({newest})"
    return db.exec_driver_sql(query, (row.key_id, json.dumps(digests))).first()


def _is_recent(earlier: Any, row: Request) -> bool:
    return bool(row.created_at - earlier.ended_at < HANDOVER_SECONDS)
