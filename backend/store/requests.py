"""Read the request log. Every query follows an index, so its cost does not grow with the log."""

import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import func, text
from sqlmodel import Session, col, or_, select
from sqlmodel.sql.expression import SelectOfScalar

from ..errors import BadRequest, NotFound
from ..wire.messages import Message
from . import bodies, search
from .database import Database
from .keys import REVOKED
from .tables import STATUSES, Content, Link, Request

MAX_ID = 2**63 - 1
# So many rows near a moment give its id, since any one of them may have been stamped by a wrong clock.
NEAR_ROWS = 2000
IS_HOLDERS = "(:key_id IS NULL OR (key_id != :key_id) = :is_earlier)"


@dataclass(frozen=True)
class Filter:
    model: str = ""
    status: str = ""
    text: str = ""
    flagged: bool = False
    since: float | None = None
    until: float | None = None
    before_id: int = MAX_ID
    after_id: int = 0
    key: str = ""
    conversation: int | None = None


@dataclass(frozen=True)
class Holder:
    """Whose requests a key's name stands for."""

    name: str
    # The key that has the name now. Where none has, the name stands for all that ever had it.
    key_id: str | None
    # It stands for the keys that had the name before that one.
    is_earlier: bool = False


@dataclass(frozen=True)
class Stored:
    request: Request
    body: dict[str, Any] | None
    reply: dict[str, Any] | None
    prompt_digest: str | None = None

    def replayable_body(self) -> dict[str, Any]:
        if self.request.route.startswith("audio/"):
            message = Message(
                "Request {number} cannot be replayed: the log keeps no audio.",
                number=self.request.id,
            )
            raise BadRequest(message)
        if self.body is None:
            raise BadRequest(
                Message(
                    "Request {number} cannot be replayed: its body was not stored (store_bodies "
                    "was off, or the request was refused as malformed, or was refused and large).",
                    number=self.request.id,
                )
            )
        return self.body

    def body_with_seed(self) -> dict[str, Any]:
        """With the seed that it ran with, which the console chose if the client gave none."""
        seed = self.request.parameters.get("seed")
        return self.replayable_body() if seed is None else self.replayable_body() | {"seed": seed}


class RequestLog:
    def __init__(self, database: Database, key_ids: Callable[[], dict[str, str]] = dict) -> None:
        """`key_ids` says which key has each name now. Only a filter by key needs it."""
        self._database = database
        self._key_ids = key_ids

    def last_id(self) -> int:
        with self._database.engine.connect() as db:
            query = "SELECT seq FROM sqlite_sequence WHERE name = 'request'"
            return db.exec_driver_sql(query).scalar() or 0

    def newest(self, where: Filter, limit: int) -> list[Request]:
        if where.status and where.status not in STATUSES:
            raise BadRequest(
                Message("status must be one of {statuses}.", statuses=STATUSES), "status"
            )
        holder = self._holder(where.key)
        with self._database.session() as session:
            first = first_id_at(session, where.since) if where.since else 0
            first, end = max(first, min(where.after_id, MAX_ID - 1) + 1), where.before_id
            if where.until:
                end = min(end, last_id_before(session, where.until) + 1)
            query = select(Request).order_by(col(Request.id).desc()).limit(limit)
            # The ids only narrow the search: a wrong clock can have stamped a row between them.
            span = {"since": where.since or -math.inf, "until": where.until or math.inf}
            if where.text.strip():
                found = _matching(session, where, holder, first, end, span, limit)
                return list(session.exec(query.where(col(Request.id).in_(found))))
            if where.conversation is not None:
                query = _in_conversation(where.conversation, first, end).limit(limit)
            else:
                query = query.where(Request.id >= first, Request.id < end)
            if where.key:
                is_holders = text(IS_HOLDERS).bindparams(
                    key_id=holder.key_id, is_earlier=holder.is_earlier
                )
                query = query.where(Request.key == holder.name, is_holders)
            if where.since or where.until:
                in_span = text("+created_at >= :since AND +created_at < :until")
                query = query.where(in_span.bindparams(**span))
            if where.model:
                query = query.where(Request.model == where.model)
            if where.flagged:
                # The + keeps SQLite on the index of flagged rows, which are few.
                query = query.where(text("flagged = 1 AND :status IN ('', +status)"))
                query = query.params(status=where.status)
            elif where.status:
                query = query.where(Request.status == where.status)
            return list(session.exec(query))

    def _holder(self, shown_name: str) -> Holder:
        ids = self._key_ids() if shown_name else {}
        name = shown_name.removesuffix(REVOKED)
        if shown_name not in ids and name in ids:
            return Holder(name, ids[name], is_earlier=True)
        return Holder(shown_name, ids.get(shown_name))

    def every(self, where: Filter) -> Iterator[Request]:
        while True:
            page = self.newest(where, 200)
            if not page:
                return
            yield from page
            where = replace(where, before_id=page[-1].id)

    def get(self, request_id: int, with_body: bool = True) -> Stored:
        with self._database.session() as session:
            request = session.get(Request, request_id) if 0 < request_id < MAX_ID else None
            if request is None:
                raise NotFound(Message("The log has no request {number}.", number=request_id))
            content = session.get(Content, request_id)
            if content is None:
                return Stored(request, None, None)
            try:
                reply = bodies.unpack(content.reply) if content.reply else None
                body = bodies.load(session.connection(), content.outline) if with_body else None
            except zlib.error as error:
                raise self._database.found_damage() from error
            return Stored(
                request, body or None, reply, (reply or {}).pop(bodies.PROMPT_DIGEST, None)
            )

    def rows(self, request_ids: list[int]) -> list[Request]:
        return self._database.all(select(Request).where(col(Request.id).in_(request_ids)))

    def attempts(self, request: Request) -> list[Request]:
        first = request.retry_of or request.id
        query = select(Request).where(or_(Request.id == first, Request.retry_of == first))
        return sorted(self._database.all(query), key=lambda attempt: attempt.id)


def name_requests(request_ids: list[int]) -> Message:
    if len(request_ids) == 1:
        return Message("request {number}", number=request_ids[0])
    return Message("requests {numbers}", numbers=request_ids)


def _in_conversation(conversation_id: int, first: int, end: int) -> SelectOfScalar[Request]:
    linked = col(Link.request_id)
    query = select(Request).join(Link, linked == Request.id).order_by(linked.desc())
    return query.where(Link.conversation_id == conversation_id, linked >= first, linked < end)


def _matching(
    session: Session,
    where: Filter,
    holder: Holder,
    first: int,
    end: int,
    span: dict[str, float],
    limit: int,
) -> list[int]:
    if where.conversation is not None:
        last = select(func.max(Link.request_id)).where(Link.conversation_id == where.conversation)
        first, end = max(first, where.conversation), min(end, (session.scalar(last) or 0) + 1)
    tags = search.tags(where.model, where.status, where.flagged, holder.name)
    values = {"words": search.match(where.text, tags), "conversation": where.conversation}
    found = session.connection().exec_driver_sql(
        "SELECT rowid FROM request_text WHERE request_text MATCH :words "
        "AND rowid >= :first AND rowid < :end AND (SELECT created_at >= :since "
        f"AND created_at < :until AND {IS_HOLDERS} FROM request WHERE id = request_text.rowid) "
        "AND (:conversation IS NULL OR :conversation = (SELECT conversation_id FROM link "
        "WHERE request_id = request_text.rowid)) ORDER BY rowid DESC LIMIT :limit",
        {**values, **span, **vars(holder), "first": first, "end": end, "limit": limit},
    )
    return list(found.scalars())


def first_id_at(session: Session, moment: float) -> int:
    query = select(Request.id).where(Request.created_at >= moment).order_by(col(Request.created_at))
    return session.scalar(select(func.min(query.limit(NEAR_ROWS).subquery().c.id))) or MAX_ID


def last_id_before(session: Session, moment: float) -> int:
    latest_first = col(Request.created_at).desc()
    query = select(Request.id).where(Request.created_at < moment).order_by(latest_first)
    return session.scalar(select(func.max(query.limit(NEAR_ROWS).subquery().c.id))) or 0
