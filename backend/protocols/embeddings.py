"""/v1/embeddings."""

import base64
import math
import struct
from typing import Annotated, Literal

from pydantic import Field

from ..conversation.turns import Conversation, Json, Turn
from ..errors import BadRequest
from ..wire.messages import Message
from .base import AnswerWriter, Protocol
from .fields import Items, Name, Schema

Tokens = Annotated[Items[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1)]
Batch = Field(min_length=1, max_length=2048)


class EmbeddingRequest(Schema):
    model: Name
    input: str | Annotated[Items[str], Batch] | Tokens | Annotated[Items[Tokens], Batch]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None
    own_token_ids: bool | None = None
    truncate: bool | None = None


def inputs_of(body: Json) -> list[str] | list[list[int]]:
    given = body["input"]
    if isinstance(given, str) or isinstance(given[0], int):
        return [given]
    return list(given)


class EmbeddingWriter(AnswerWriter):
    def take(self, answer: Json) -> None:
        """The engine's answer. With `dimensions`, it was asked for floats."""
        super().take(answer)
        dimensions = self.call.body.get("dimensions")
        if dimensions:
            for entry in answer["data"]:
                entry["embedding"] = self._shortened(entry["embedding"], dimensions)

    def _shortened(self, vector: list[float], dimensions: int) -> list[float] | str:
        if dimensions > len(vector):
            raise BadRequest(
                Message("dimensions must be at most this model's {count}.", count=len(vector)),
                "dimensions",
            )
        length = math.hypot(*vector[:dimensions]) or 1
        vector = [value / length for value in vector[:dimensions]]
        if self.call.body.get("encoding_format") == "base64":
            return base64.b64encode(struct.pack(f"<{dimensions}f", *vector)).decode()
        return vector


class Embeddings(Protocol):
    route = "embeddings"
    schema = EmbeddingRequest
    writer = EmbeddingWriter
    task = "embed"
    prompt_field = "input"

    def check(self, body: Json) -> None:
        if isinstance(inputs_of(body)[0], list) and not body.get("own_token_ids"):
            raise BadRequest(
                Message(
                    "input has token ids, which most clients make with OpenAI's tokenizer and not "
                    "this model's. Send texts: in LangChain, set check_embedding_ctx_length=False. "
                    'If the ids are the model\'s own, add "own_token_ids": true.'
                ),
                "input",
            )

    def read(self, body: Json, notes: list[Message]) -> Conversation:
        return Conversation([Turn("user", [str(one)]) for one in inputs_of(body)])
