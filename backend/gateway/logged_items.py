"""A response's items as the log has them, so that a saved chat goes on after a restart."""

import re

from ..conversation.reply import ANSWER, REASONING
from ..conversation.turns import Json
from ..errors import NotFound
from ..protocols.responses_writer import token_in
from ..store.requests import RequestLog
from ..store.tables import Request

TOKEN = "[0-9a-f]{32}"
ITEM_ID = re.compile(rf"(?P<kind>msg|rs|fc)_{TOKEN}(?P<index>[0-9]{{1,6}})")


def token_of(row: Request) -> str:
    """It names the request, and no other of the same number in another home."""
    return f"{row.id:016x}{int(row.created_at * 1e6):016x}"


class LoggedItems:
    """For one request. It reads the database."""

    def __init__(self, log: RequestLog, key_id: str) -> None:
        # Of the texts that it has given.
        self.size = 0
        self._log = log
        self._key_id = key_id
        self._replies: dict[str, Json | None] = {}
        self._given: set[tuple[str, str]] = set()

    def find(self, item_id: str) -> list[Json] | None:
        """The log joins a reply's passages, so the first item of a kind stands for them all."""
        parts = ITEM_ID.fullmatch(item_id)
        token = token_in(item_id)
        if parts and token not in self._replies:
            self._replies[token] = self.reply_of(token)
        reply = self._replies.get(token)
        if not (parts and reply):
            return None
        if parts["kind"] == "fc":
            return self._call(reply["tool_calls"], int(parts["index"]))
        if (token, parts["kind"]) in self._given:
            return []
        self._given.add((token, parts["kind"]))
        text = reply[ANSWER if parts["kind"] == "msg" else REASONING]
        self.size += len(text)
        if parts["kind"] == "msg":
            return [{"role": "assistant", "content": text}]
        return [{"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]}]

    def _call(self, calls: list[Json], index: int) -> list[Json] | None:
        if index >= len(calls):
            return None
        call = calls[index]
        self.size += len(call["arguments"])
        item = {"type": "function_call", "call_id": call["id"], "name": call["name"]}
        return [item | {"arguments": call["arguments"]}]

    def reply_of(self, token: str) -> Json | None:
        if not re.fullmatch(TOKEN, token):
            return None
        try:
            stored = self._log.get(int(token[:16], 16), with_body=False)
        except NotFound:
            return None
        row = stored.request
        is_own = row.key_id == self._key_id and token_of(row) == token
        if is_own and row.parameters.get("store", True):
            return stored.reply
        return None
