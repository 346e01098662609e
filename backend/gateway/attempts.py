"""Recognise a request as the retry of one that was abandoned."""

import time

import xxhash
from pydantic_core import to_json

from ..conversation import chat_form
from ..conversation.turns import Turn
from ..store.tables import Request

KEPT = 256
KEPT_SECONDS = 3600
# A client may retry a moment before the console has noticed that it left.
OVERLAP_SECONDS = 2


class Attempts:
    def __init__(self) -> None:
        # prompt's digest: the first attempt's id, and when the latest ended
        self._abandoned: dict[int, tuple[int, float]] = {}

    def link(self, row: Request, turns: list[Turn], status: str) -> None:
        """Called as a request ends."""
        if not turns or (status == "done" and not self._abandoned):
            return
        digest = xxhash.xxh3_64_intdigest(to_json([row.model, chat_form.messages(turns)]))
        first, ended_at = self._abandoned.pop(digest, (row.id, 0))
        if first < row.id and -OVERLAP_SECONDS < row.created_at - ended_at < KEPT_SECONDS:
            row.retry_of = first
        if status == "cancelled":
            self._abandoned[digest] = row.retry_of or row.id, time.time()
            if len(self._abandoned) > KEPT:
                del self._abandoned[next(iter(self._abandoned))]
