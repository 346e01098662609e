"""The fields of a request to /v1/responses."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from ..conversation.turns import Json
from .chat import RefusalPart
from .fields import BY_TYPE, Generation, Items, Name, Reasoning, Schema, Templated, TokenCount

# The name under which the model sees the client's search for tools.
TOOL_SEARCH = "tool_search"
REFERENCE = "item_reference"


class TextPart(Schema):
    type: Literal["input_text", "output_text", "text"]
    text: str


class ImagePart(Schema):
    type: Literal["input_image"]
    image_url: str | None = None


class FilePart(Schema):
    type: Literal["input_file"]
    filename: str | None = None
    file_data: str | None = None


Content = str | Items[Annotated[TextPart | RefusalPart | ImagePart | FilePart, BY_TYPE]]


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
    call_id: str | None = None
    output: Content


class ReasoningText(Schema):
    type: str
    text: str


class ReasoningItem(Schema):
    type: Literal["reasoning"]
    summary: Items[ReasoningText] | None = None
    content: Items[ReasoningText] | None = None


class Function(Schema):
    type: Literal["function"]
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class Namespace(Schema):
    type: Literal["namespace"]
    name: Name
    description: str | None = None
    tools: Items[Function]


class ToolSearch(Schema):
    """The client's own search for its deferred tools."""

    type: Literal["tool_search"]
    execution: Literal["client"]
    description: str | None = None
    parameters: Json | None = None


class SearchCall(Schema):
    type: Literal["tool_search_call"]
    call_id: str | None = None
    arguments: Json


class SearchOutput(Schema):
    type: Literal["tool_search_output"]
    call_id: str | None = None
    tools: Items[Annotated[Function | Namespace, BY_TYPE]]


class AdditionalTools(Schema):
    type: Literal["additional_tools"]
    tools: Items[Annotated[Function | Namespace, BY_TYPE]]


class TimeReminder(Schema):
    type: Literal["current_time_reminder"]
    current_time: str


class Reference(Schema):
    """To an item of an earlier response's output."""

    type: Annotated[Literal["item_reference"], BeforeValidator(lambda _: REFERENCE)] = (
        "item_reference"
    )
    id: Name


def _item_type(item: Any) -> str:
    kind = item.get("type") if isinstance(item, dict) else getattr(item, "type", None)
    if not kind and isinstance(item, dict) and "id" in item and item.keys() <= {"id", "type"}:
        return REFERENCE
    return str(kind or "message")


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[FunctionCall, Tag("function_call")]
    | Annotated[FunctionOutput, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[SearchCall, Tag("tool_search_call")]
    | Annotated[SearchOutput, Tag("tool_search_output")]
    | Annotated[AdditionalTools, Tag("additional_tools")]
    | Annotated[TimeReminder, Tag("current_time_reminder")]
    | Annotated[Reference, Tag(REFERENCE)],
    Discriminator(_item_type),
]


class ChosenTool(Schema):
    type: Literal["function"]
    name: Name
    namespace: str | None = None


class AllowedTools(Schema):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[ChosenTool]


class Format(Schema):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    shape: Json | None = Field(None, alias="schema")


class TextOptions(Schema):
    format: Format | None = None


class PromptCacheOptions(Schema):
    prewarm: bool | None = None


class ResponsesRequest(Generation, Templated):
    input: str | Items[Item] = ""
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    tools: Items[Annotated[Function | Namespace | ToolSearch, BY_TYPE]] | None = None
    parallel_tool_calls: bool | None = None
    tool_choice: (
        Literal["none", "auto", "required"] | Annotated[ChosenTool | AllowedTools, BY_TYPE] | None
    ) = None
    text: TextOptions | None = None
    reasoning: Reasoning | None = None
    previous_response_id: Name | None = None
    store: bool | None = None
    include: Items[str] | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    prompt_cache_options: PromptCacheOptions | None = None
    metadata: Json | None = None


def flat_name(namespace: str | None, name: str) -> str:
    """Chat templates know no namespaces."""
    return f"{namespace}__{name}" if namespace else name


def items_of(body: Json) -> list[Json]:
    items: str | list[Json] = body["input"]
    if isinstance(items, str):
        return [{"role": "user", "content": items}] if items else []
    return items


def functions_of(body: Json) -> list[tuple[str | None, Json]]:
    """Each function with its namespace: those that are declared, then those that items add."""
    found = [tool for item in items_of(body) for tool in item.get("tools", [])]
    functions: list[tuple[str | None, Json]] = []
    for tool in (*body.get("tools", []), *found):
        if tool["type"] == "namespace":
            functions += [(tool["name"], function) for function in tool["tools"]]
        else:
            functions.append((None, {"name": TOOL_SEARCH} | tool))
    return functions
