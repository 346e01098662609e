"""The responses that a client can fetch, continue, or refer to item by item."""

import asyncio
import contextlib
import os
import tempfile
import weakref
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import cachetools
from pydantic_core import from_json, to_json

from ..common import large_bodies
from ..common.units import MB
from ..conversation.turns import Json
from ..errors import NotFound
from ..protocols import limits
from ..protocols.base import Call
from ..protocols.responses_schema import REFERENCE, items_of
from ..protocols.responses_writer import ResponsesWriter, token_in
from ..store.requests import RequestLog
from ..wire.messages import Message
from . import logged_items

KEPT_BYTES = limits.MAX_BODY_BYTES
# A conversation refers to each of its replies for as long as it lasts, so these are kept apart
# from the inputs, which grow with every turn.
KEPT_OUTPUT_BYTES = 32 * MB
KEPT_DELETIONS = 10_000


class _Document:
    """JSON. A large one waits in a file that has no name."""

    def __init__(self, value: object, folder: Path) -> None:
        data = to_json(value)
        self.size = len(data)
        self._data: bytes | int = data
        if self.size > large_bodies.INLINE_BYTES:
            # On a full disk, it stays in memory.
            with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
                file.write(data)
                file.flush()
                self._data = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._data)

    def read(self) -> Json:
        data = self._data if isinstance(self._data, bytes) else os.pread(self._data, self.size, 0)
        document: Json = from_json(data)
        return document


@dataclass
class _Shelves:
    """Each key has its own, so that to any other a response does not exist."""

    most_bytes: int

    def __post_init__(self) -> None:
        self._by_key: dict[str, cachetools.LRUCache[str, _Document]] = defaultdict(
            lambda: cachetools.LRUCache(self.most_bytes, getsizeof=lambda one: one.size)
        )

    def put(self, key_id: str, token: str, document: _Document) -> None:
        """Past the limit, the key that holds most loses the one that it used least recently."""
        if document.size > self.most_bytes:
            return
        self._by_key[key_id][token] = document
        while sum(own.currsize for own in self._by_key.values()) > self.most_bytes:
            max(self._by_key.values(), key=lambda own: own.currsize).popitem()

    def get(self, key_id: str, token: str) -> _Document | None:
        return self._by_key[key_id].get(token)

    def remove(self, key_id: str, token: str) -> bool:
        return self._by_key[key_id].pop(token, None) is not None


class EarlierResponses:
    def __init__(self, folder: Path, log: RequestLog) -> None:
        self._folder = folder
        self._log = log
        # Each with its `input` and its `response`.
        self._whole = _Shelves(KEPT_BYTES)
        # Each with its output's items by their ids.
        self._outputs = _Shelves(KEPT_OUTPUT_BYTES)
        self._deleted = cachetools.LRUCache[str, bool](KEPT_DELETIONS)

    async def keep(self, writer: ResponsesWriter, key_id: str, is_done: bool) -> None:
        """A client keeps the items of a reply that it has stopped, and refers to them too."""
        call = writer.call
        if not call.body.get("store", True):
            return
        if writer.reply.parts:
            output = {item["id"]: item for item in writer.output()}
            self._outputs.put(key_id, call.token, _Document(output, self._folder))
        if is_done:
            whole = {"input": items_of(call.body), "response": writer.whole()}
            document = await large_bodies.run(call.size, lambda: _Document(whole, self._folder))
            self._whole.put(key_id, call.token, document)

    async def get(self, response_id: str, key_id: str) -> Json:
        whole = self._whole.get(key_id, response_id.removeprefix("resp_"))
        if whole is None:
            raise _not_kept(response_id)
        response: Json = (await large_bodies.run(whole.size, whole.read))["response"]
        return response

    async def delete(self, response_id: str, key_id: str) -> None:
        token = response_id.removeprefix("resp_")
        was_kept = any([self._whole.remove(key_id, token), self._outputs.remove(key_id, token)])
        if not was_kept:
            logged = logged_items.LoggedItems(self._log, key_id)
            if token in self._deleted or not await asyncio.to_thread(logged.reply_of, token):
                raise _not_kept(response_id)
        self._deleted[token] = True

    async def completed(self, call: Call, key_id: str) -> Call:
        """The call with all of its conversation in `input`."""
        items = items_of(call.body)
        has_references = any(item.get("type") == REFERENCE for item in items)
        previous = self._previous(call, key_id)
        if not (previous or has_references):
            return call
        size = call.size + (previous.size if previous else 0)
        if has_references:
            items, referred_bytes = await self._without_references(items, key_id)
            size += referred_bytes

        def join() -> Call:
            earlier = []
            if previous:
                document = previous.read()
                earlier = [*document["input"], *document["response"]["output"]]
            body = call.body | {"input": [*earlier, *items]}
            return call.protocol.validate(body, limits.check(body))

        whole = await large_bodies.run(size, join)
        whole.size = size
        whole.notes = list(dict.fromkeys(whole.notes + call.notes))
        return whole

    def _previous(self, call: Call, key_id: str) -> _Document | None:
        response_id = call.body.get("previous_response_id")
        if response_id is None:
            return None
        previous = self._whole.get(key_id, response_id.removeprefix("resp_"))
        if previous is None:
            raise NotFound(
                Message(
                    "The response '{name}' is not kept. Send the whole conversation in input.",
                    name=response_id[:100],
                ),
                "previous_response_id",
                "previous_response_not_found",
            )
        return previous

    async def _without_references(self, items: list[Json], key_id: str) -> tuple[list[Json], int]:
        """With the size of the outputs that were read. One that is no longer kept comes from the log."""
        tokens = {token_in(item["id"]) for item in items if item.get("type") == REFERENCE}
        kept = {token: self._outputs.get(key_id, token) for token in tokens - self._deleted.keys()}

        def look_up() -> tuple[list[Json], int]:
            outputs = {token: output.read() for token, output in kept.items() if output}
            logged = logged_items.LoggedItems(self._log, key_id)
            whole = []
            for index, item in enumerate(items):
                if item.get("type") != REFERENCE:
                    whole.append(item)
                    continue
                token = token_in(item["id"])
                found = None
                if item["id"] in outputs.get(token, ()):
                    found = [outputs[token][item["id"]]]
                elif token in kept and token not in outputs:
                    found = logged.find(item["id"])
                if found is None:
                    raise _unknown_item(item["id"], index)
                whole += found
            return whole, logged.size + sum(output.size for output in kept.values() if output)

        return await asyncio.to_thread(look_up)


def _not_kept(response_id: str) -> NotFound:
    message = Message("The response '{name}' is not kept.", name=response_id[:100])
    return NotFound(message, "response_id", "response_not_found")


def _unknown_item(item_id: str, index: int) -> NotFound:
    field = f"input[{index}].id"
    message = Message(
        "{field}: the item '{name}' is not kept. Send the item itself, as a client does when "
        "store is false.",
        field=field,
        name=item_id[:100],
    )
    return NotFound(message, field, "item_not_found")
