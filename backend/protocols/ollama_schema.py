"""The fields of Ollama's requests, once their `options` are among them."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from ..conversation.turns import Json
from .chat import FunctionTool
from .fields import (
    Effort,
    Generation,
    Items,
    Name,
    Schema,
    StopSequence,
    StopSequences,
    Templated,
    TokenCount,
)


class CalledFunction(Schema):
    name: Name
    arguments: Json | None = None


class PastCall(Schema):
    id: str | None = None
    function: CalledFunction


def _in_lower_case(role: object) -> object:
    return role.lower() if isinstance(role, str) else role


class OllamaMessage(Schema):
    role: Annotated[Literal["system", "user", "assistant", "tool"], BeforeValidator(_in_lower_case)]
    content: str | None = None
    thinking: str | None = None
    # Each in base64.
    images: Items[str] | None = None
    tool_calls: Items[PastCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class Tool(FunctionTool):
    type: Literal["function"] = "function"


class LoadRequest(Schema):
    model: Name
    stream: bool | None = None


class ReplyRequest(Generation, Templated):
    num_predict: TokenCount | None = None
    stop: StopSequence | StopSequences | None = None
    format: Literal["", "json"] | Json | None = None
    think: bool | Effort | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None


class ChatRequest(ReplyRequest):
    messages: Items[OllamaMessage]
    tools: Items[Tool] | None = None


class GenerateRequest(ReplyRequest):
    prompt: str = ""
    system: str | None = None
    images: Items[str] | None = None
    raw: bool | None = None


class RawRequest(ReplyRequest):
    prompt: str = ""
    suffix: str | None = None
    raw: bool | None = None


class EmbedRequest(Schema):
    model: Name
    input: str | Annotated[Items[str], Field(min_length=1, max_length=2048)]
    dimensions: Annotated[int, Field(ge=1)] | None = None
    truncate: bool | None = None
