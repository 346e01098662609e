"""Requests to /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from ...errors import ConsoleError, ContextExceeded
from .anthropic_relay import MessagesRelay
from .base import Call, Generation, Json, Name, Protocol, Schema, StopSequences, TokenCount
from .chat import TextPart
from .embeddings import WholeRelay

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
BY_TYPE = Field(discriminator="type")


class InlineSource(Schema):
    type: Literal["base64"]
    media_type: Annotated[str, Field(pattern=r"^image/[\w.+-]+$")]
    data: str


class UrlSource(Schema):
    type: Literal["url"]
    url: Annotated[str, Field(min_length=1)]


class ImageBlock(Schema):
    type: Literal["image"]
    source: Annotated[InlineSource | UrlSource, BY_TYPE]


class ToolUse(Schema):
    type: Literal["tool_use"]
    id: str
    name: Name
    input: Json


class ToolResult(Schema):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[TextPart | ImageBlock, BY_TYPE]] | None = None
    is_error: bool | None = None


class ThinkingBlock(Schema):
    type: Literal["thinking"]
    thinking: str


class RedactedThinking(Schema):
    type: Literal["redacted_thinking"]


Block = TextPart | ImageBlock | ToolUse | ToolResult | ThinkingBlock | RedactedThinking


class AnthropicMessage(Schema):
    role: Literal["user", "assistant", "system"]
    content: str | list[Annotated[Block, BY_TYPE]]


class Tool(Schema):
    type: Literal["custom"] | None = None
    name: Name
    description: str | None = None
    input_schema: Json


class ToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None


class Thinking(Schema):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: TokenCount | None = None


class OutputFormat(Schema):
    type: Literal["json_schema"]
    shape: Json = Field(alias="schema")


class OutputConfig(Schema):
    format: OutputFormat | None = None


class Conversation(Schema):
    model: Name
    messages: Annotated[list[AnthropicMessage], Field(min_length=1)]
    system: str | list[TextPart] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None


class MessagesRequest(Conversation, Generation):
    max_tokens: TokenCount | None = None
    stop_sequences: StopSequences | None = None
    output_config: OutputConfig | None = None
    # The earlier name of output_config.format.
    output_format: OutputFormat | None = None


class Messages(Protocol):
    route = "messages"
    schema: ClassVar[type[Schema]] = MessagesRequest
    relay = MessagesRelay
    format_field = "output_config.format"
    streams_tool_calls = False
    named_events = True

    def check(self, call: Call) -> None:
        if shape := call.body.pop("output_format", None):
            call.body.setdefault("output_config", {}).setdefault("format", shape)

    def continues_reply(self, body: Json) -> bool:
        *earlier, last = body["messages"]
        blocks = last["content"] if isinstance(last["content"], list) else []
        is_text = all(block["type"] == "text" for block in blocks)
        return bool(earlier) and last["role"] == "assistant" and is_text

    def error_body(self, error: ConsoleError) -> Json:
        message: str = error.message
        if isinstance(error, ContextExceeded):  # Claude Code compacts when it reads these words
            message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum"
        fallback = "invalid_request_error" if error.status < 500 else "api_error"
        return {
            "type": "error",
            "error": {"type": ERROR_TYPES.get(error.status, fallback), "message": message},
        }


class CountTokens(Messages):
    route = "messages/count_tokens"
    schema = Conversation
    relay = WholeRelay  # type: ignore[assignment]
    generates = False
