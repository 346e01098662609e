"""The fields of Anthropic's requests."""

from typing import Annotated, Literal

from pydantic import Field

from ..conversation.turns import Json
from .chat import TextPart
from .fields import (
    BY_TYPE,
    Effort,
    Generation,
    Items,
    Name,
    Schema,
    StopSequences,
    Templated,
    Thinking,
    TokenCount,
)


class InlineSource(Schema):
    type: Literal["base64"]
    media_type: Annotated[str, Field(pattern=r"^[\w.+-]+/[\w.+-]+$")]
    data: str


class UrlSource(Schema):
    type: Literal["url"]
    url: Annotated[str, Field(min_length=1)]


class FileSource(Schema):
    type: Literal["file"]


class ImageBlock(Schema):
    type: Literal["image"]
    source: Annotated[InlineSource | UrlSource | FileSource, BY_TYPE]


class TextSource(Schema):
    type: Literal["text"]
    data: str


class ContentSource(Schema):
    type: Literal["content"]
    content: str | Items[Annotated[TextPart | ImageBlock, BY_TYPE]]


class DocumentBlock(Schema):
    type: Literal["document"]
    source: Annotated[InlineSource | UrlSource | FileSource | TextSource | ContentSource, BY_TYPE]
    title: str | None = None
    context: str | None = None


class SearchResult(Schema):
    type: Literal["search_result"]
    source: str
    title: str
    content: Items[TextPart]


class ToolReference(Schema):
    type: Literal["tool_reference"]
    tool_name: Name


Content = TextPart | ImageBlock | DocumentBlock | SearchResult | ToolReference


class Tool(Schema):
    type: Literal["custom"] | None = None
    name: Name
    description: str | None = None
    input_schema: Json
    input_examples: Items[Json] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ChangedTool(Schema):
    """A reference to a tool, or its definition."""

    type: str | None = None
    name: str | None = None
    tool_name: str | None = None
    definition: Tool | None = None


class ToolChange(Schema):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool | None = None


class ToolUse(Schema):
    type: Literal["tool_use"]
    id: str
    name: Name
    input: Json


class ToolResult(Schema):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[Content, BY_TYPE]] | None = None
    is_error: bool | None = None


class ThinkingBlock(Schema):
    type: Literal["thinking"]
    thinking: str


class RedactedThinking(Schema):
    type: Literal["redacted_thinking"]


Block = Content | ToolChange | ToolUse | ToolResult | ThinkingBlock | RedactedThinking


class AnthropicMessage(Schema):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Annotated[Block, BY_TYPE]]


class ToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class Thread(Schema):
    type: str


class OutputFormat(Schema):
    type: Literal["json_schema"]
    shape: Json = Field(alias="schema")


class OutputConfig(Schema):
    format: OutputFormat | None = None
    effort: Effort | None = None


class CountRequest(Templated):
    model: Name
    messages: Annotated[Items[AnthropicMessage], Field(min_length=1)]
    system: str | Items[TextPart] | None = None
    tools: Items[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    thread: Thread | None = None


class MessagesRequest(CountRequest, Generation):
    max_tokens: TokenCount | None = None
    stop_sequences: StopSequences | None = None
    # The earlier name of output_config.format.
    output_format: OutputFormat | None = None
