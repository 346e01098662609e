"""Read conversations. No query grows with the log, or with a conversation's length."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import func
from sqlmodel import col, select

from ..errors import NotFound
from ..messages import Message
from .database import Database
from .requests import MAX_ID
from .tables import ConversationTotals, Link, Request


class ConversationLog:
    def __init__(self, database: Database) -> None:
        self._database = database

    def newest(self, limit: int, before_id: int = MAX_ID) -> list[tuple[ConversationTotals, str]]:
        """By their last request, which `before_id` bounds. Each has the words that it began with."""
        last = col(ConversationTotals.last_request_id)
        query = select(ConversationTotals, _opening()).where(last < before_id)
        with self._database.session() as session:
            return list(session.exec(query.order_by(last.desc()).limit(limit)))

    def get(self, conversation_id: int) -> tuple[ConversationTotals, str]:
        query = select(ConversationTotals, _opening()).where(
            ConversationTotals.id == conversation_id
        )
        with self._database.session() as session:
            found = session.exec(query).first() if conversation_id < MAX_ID else None
        if found is None:
            raise NotFound(Message("The log has no conversation {number}.", number=conversation_id))
        return found

    def turns(self, conversation_id: int, limit: int, before_id: int) -> Sequence[Any]:
        """Newest first, with the figures that a chart needs."""
        with self._database.engine.connect() as db:
            return db.exec_driver_sql(
                "SELECT id, number, relation, in_sub_agent, parent_id, prompt_tokens, cached_tokens, "
                "flagged, coalesce(cache_miss, 'null') != 'null' AS missed "
                "FROM link JOIN request ON id = request_id "
                "WHERE conversation_id = ? AND request_id < ? ORDER BY request_id DESC LIMIT ?",
                (conversation_id, before_id, limit),
            ).all()

    def links_of(self, request_ids: list[int]) -> dict[int, Link]:
        query = select(Link).where(col(Link.request_id).in_(request_ids))
        with self._database.session() as session:
            return {link.request_id: link for link in session.exec(query) if link.conversation_id}

    def ungrouped(self, limit: int) -> list[int]:
        """The oldest of the requests that an earlier format left."""
        query = select(Link.request_id).where(col(Link.conversation_id).is_(None))
        with self._database.session() as session:
            return list(session.exec(query.order_by(col(Link.request_id)).limit(limit)))


def _opening() -> Any:
    first = (
        select(Request.preview)
        .join(Link, col(Link.request_id) == Request.id)
        .where(Link.conversation_id == ConversationTotals.id)
        .order_by(col(Link.request_id))
        .limit(1)
    )
    return func.coalesce(first.scalar_subquery(), "")
