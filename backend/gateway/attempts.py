"""Recognise a request as the retry of one that was abandoned."""

import time

import xxhash

from .. import large_bodies
from ..conversation import chat_form
from ..protocols.base import Call
from ..store.tables import Request

KEPT = 256
KEPT_SECONDS = 3600
# A client may retry a moment before the console has noticed that it left.
OVERLAP_SECONDS = 2


class Attempts:
    def __init__(self) -> None:
        # prompt's digest: the first attempt's id, and when the latest ended
        self._abandoned: dict[int, tuple[int, float]] = {}

    async def link(self, row: Request, call: Call, status: str) -> None:
        """Called as a request ends."""
        if status != "cancelled" and not self._abandoned:
            return
        digest = await large_bodies.run(call.size, lambda: _digest(row.model, call))
        first, ended_at = self._abandoned.pop(digest, (row.id, 0))
        if first < row.id and -OVERLAP_SECONDS < row.created_at - ended_at < KEPT_SECONDS:
            row.retry_of = first
        if status == "cancelled":
            self._abandoned[digest] = row.retry_of or row.id, time.time()
            if len(self._abandoned) > KEPT:
                del self._abandoned[next(iter(self._abandoned))]


def _digest(model: str, call: Call) -> int:
    prompt = [model, chat_form.messages(call.conversation.turns)]
    return xxhash.xxh3_64_intdigest(large_bodies.encode(prompt, call.size))
