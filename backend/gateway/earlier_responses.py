"""The conversations that `previous_response_id` can continue. They are kept in memory only."""

import cachetools
from pydantic_core import from_json, to_json

from ..errors import NotFound
from ..messages import Message
from ..protocols import limits
from ..protocols.base import Call
from ..protocols.responses_schema import items_of
from ..protocols.responses_writer import ResponsesWriter

KEPT_BYTES = limits.MAX_BODY_BYTES


class EarlierResponses:
    def __init__(self) -> None:
        # A response's id: its input and output items, as JSON.
        self._kept = cachetools.LRUCache[str, bytes](KEPT_BYTES, getsizeof=len)

    def keep(self, writer: ResponsesWriter) -> None:
        body = writer.call.body
        if body.get("store", True):
            items = to_json([*items_of(body), *writer.output()])
            if len(items) <= KEPT_BYTES:
                self._kept[writer.id] = items

    def continued(self, call: Call) -> Call:
        """The call with all of its conversation in `input`."""
        response_id = call.body["previous_response_id"]
        if response_id not in self._kept:
            raise NotFound(
                Message(
                    "The response '{name}' is not kept. Send the whole conversation in input.",
                    name=response_id[:100],
                ),
                "previous_response_id",
                "previous_response_not_found",
            )
        body = call.body | {"input": [*from_json(self._kept[response_id]), *items_of(call.body)]}
        whole = call.protocol.validate(body, limits.check(body))
        whole.notes = list(dict.fromkeys(whole.notes + call.notes))
        return whole
