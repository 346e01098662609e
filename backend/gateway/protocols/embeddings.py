"""/v1/embeddings."""

from typing import Annotated, Literal

from pydantic import Field

from .base import Json, Name, Protocol, Relay, Schema

Text = Annotated[str, Field(min_length=1)]


class EmbeddingRequest(Schema):
    model: Name
    input: Text | Annotated[list[Text], Field(min_length=1, max_length=2048)]
    encoding_format: Literal["float", "base64"] | None = None


class WholeRelay(Relay):
    """For a route whose answer is one JSON object."""

    def feed(self, event: Json) -> list[Json]:
        self._answer = event | {"model": self.call.model} if "model" in event else event
        self.reply.take_usage(event.get("usage") or event)
        self.reply.finish_reason = "stop"
        return []

    def finish(self) -> list[Json]:
        return []

    def whole(self) -> Json:
        return self._answer


class Embeddings(Protocol):
    route = "embeddings"
    schema = EmbeddingRequest
    relay = WholeRelay
    prompt_field = "input"
    generates = False
