"""Requests to /v1/responses."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from .base import Call, Generation, Json, Name, Protocol, Schema, TokenCount
from .responses_relay import ResponsesRelay

BY_TYPE = Field(discriminator="type")


class TextPart(Schema):
    type: Literal["input_text", "output_text", "text"]
    text: str


class ImagePart(Schema):
    type: Literal["input_image"]
    image_url: str


Content = str | list[Annotated[TextPart | ImagePart, BY_TYPE]]


class MessageItem(Schema):
    type: Literal["message"] | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class FunctionCall(Schema):
    type: Literal["function_call"]
    call_id: str
    name: Name
    namespace: str | None = None
    arguments: str


class FunctionOutput(Schema):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


class ReasoningText(Schema):
    type: str
    text: str


class ReasoningItem(Schema):
    type: Literal["reasoning"]
    summary: list[ReasoningText] | None = None
    content: list[ReasoningText] | None = None


def _item_type(item: Any) -> str:
    kind = item.get("type") if isinstance(item, dict) else getattr(item, "type", None)
    return str(kind or "message")


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[FunctionCall, Tag("function_call")]
    | Annotated[FunctionOutput, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(_item_type),
]


class Function(Schema):
    type: Literal["function"]
    name: Name
    description: str | None = None
    parameters: Json | None = None


class Namespace(Schema):
    type: Literal["namespace"]
    name: Name
    description: str | None = None
    tools: list[Function]


class ChosenTool(Schema):
    type: Literal["function"]
    name: Name


class Format(Schema):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    shape: Json | None = Field(None, alias="schema")


class TextOptions(Schema):
    format: Format | None = None


class Reasoning(Schema):
    effort: Annotated[str, Field(max_length=20)] | None = None


class ResponsesRequest(Generation):
    input: Annotated[str, Field(min_length=1)] | Annotated[list[Item], Field(min_length=1)]
    instructions: str | None = None
    # The engine breaks off a response whose temperature is beyond the protocol's range.
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    max_output_tokens: TokenCount | None = None
    tools: list[Annotated[Function | Namespace, BY_TYPE]] | None = None
    tool_choice: Literal["none", "auto", "required"] | ChosenTool | None = None
    text: TextOptions | None = None
    reasoning: Reasoning | None = None
    previous_response_id: Name | None = None
    store: bool | None = None


class Responses(Protocol):
    route = "responses"
    schema = ResponsesRequest
    relay = ResponsesRelay
    prompt_field = "input"
    limit_field = "max_output_tokens"
    format_field = "text.format"
    named_events = True

    def check(self, call: Call) -> None:
        if isinstance(items := call.body["input"], list):
            call.mend_arguments([item for item in items if item.get("type") == "function_call"])
