"""/v1/rerank, in the form that Cohere and Jina made common."""

from typing import Annotated

from pydantic import Field

from ..conversation.turns import Conversation, Json, Turn
from ..errors import BadRequest
from ..wire.messages import Message
from .base import AnswerWriter, Protocol
from .fields import Items, Name, Schema

MAX_DOCUMENTS = 10_000


class TextDocument(Schema):
    text: str


class RerankRequest(Schema):
    model: Name
    query: str
    documents: Annotated[Items[str | TextDocument], Field(min_length=1, max_length=MAX_DOCUMENTS)]
    top_n: Annotated[int, Field(ge=1)] | None = None
    max_tokens_per_doc: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool | None = None
    # What counts as relevant, for a reranker of Qwen3's kind.
    instruction: Annotated[str, Field(max_length=10_000)] | None = None


def documents_of(body: Json) -> list[str]:
    return [one if isinstance(one, str) else one["text"] for one in body["documents"]]


class RerankWriter(AnswerWriter):
    def take(self, answer: Json) -> None:
        """Another server may leave its results unsorted, and ignore `top_n`."""
        body, texts = self.call.body, documents_of(self.call.body)
        ranked = sorted(answer["results"], key=lambda one: (-one["relevance_score"], one["index"]))
        results = []
        for one in ranked[: body.get("top_n")]:
            result = {"index": one["index"], "relevance_score": one["relevance_score"]}
            if one.get("truncated"):
                result["truncated"] = True
            if body.get("return_documents"):
                result["document"] = {"text": texts[one["index"]]}
            results.append(result)
        super().take({"id": self.call.token} | answer | {"results": results})


class Rerank(Protocol):
    route = "rerank"
    schema = RerankRequest
    writer = RerankWriter
    task = "rank"
    prompt_field = "query"

    def check(self, body: Json) -> None:
        if not body["query"].strip():
            raise BadRequest(Message("query must have some text."), "query")

    def read(self, body: Json, notes: list[Message]) -> Conversation:
        """The query is last, since the log shows what was said last."""
        return Conversation([Turn("user", [text]) for text in (*documents_of(body), body["query"])])
