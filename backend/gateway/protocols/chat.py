"""Requests to /v1/chat/completions and /v1/completions."""

from itertools import groupby
from typing import Annotated, Literal

from pydantic import Field

from ...conversation import text_of
from ...errors import BadRequest
from ...messages import Message
from .. import sse
from .base import (
    Call,
    Generation,
    Json,
    Name,
    Protocol,
    Schema,
    StopSequence,
    StopSequences,
    TokenCount,
)  # fmt: skip
from .chat_relay import ChatRelay, CompletionRelay


class TextPart(Schema):
    type: Literal["text"]
    text: str


class ImageUrl(Schema):
    url: str


class ImagePart(Schema):
    type: Literal["image_url"]
    image_url: ImageUrl | str


class FunctionCall(Schema):
    name: Name
    arguments: str


class ToolCall(Schema):
    id: str | None = None
    type: Literal["function"] | None = None
    function: FunctionCall


class ChatRequestMessage(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class Function(Schema):
    name: Name
    description: str | None = None
    parameters: Json | None = None


class Tool(Schema):
    type: Literal["function"]
    function: Function


class Named(Schema):
    name: Name


class ChosenTool(Schema):
    type: Literal["function"]
    function: Named


class JsonSchema(Schema):
    name: str | None = None
    shape: Json = Field(alias="schema")


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Schema):
    include_usage: bool | None = None


class TemplateOptions(Schema, extra="forbid"):
    enable_thinking: bool | None = None


class TextGeneration(Generation):
    max_tokens: TokenCount | None = None
    stop: StopSequence | StopSequences | None = None
    stream_options: StreamOptions | None = None


class ChatRequest(TextGeneration):
    messages: Annotated[list[ChatRequestMessage], Field(min_length=1)]
    max_completion_tokens: TokenCount | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ChosenTool | None = None
    response_format: ResponseFormat | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    reasoning_effort: Annotated[str, Field(max_length=20)] | None = None
    chat_template_kwargs: TemplateOptions | None = None


class CompletionRequest(TextGeneration):
    prompt: Annotated[str, Field(min_length=1)] | list[Annotated[str, Field(min_length=1)]]


class Chat(Protocol):
    route = "chat/completions"
    schema = ChatRequest
    relay = ChatRelay
    closing = sse.DONE

    def check(self, call: Call) -> None:
        body = call.body
        if "max_completion_tokens" in body:
            body["max_tokens"] = body.pop("max_completion_tokens")
        body |= body.pop("chat_template_kwargs", {})
        calls = [c for message in body["messages"] for c in message.get("tool_calls", [])]
        call.mend_arguments([c["function"] for c in calls])
        for image in call.images():
            image.part["image_url"] = {"url": image.url}
            index = int(image.field.partition("[")[2].partition("]")[0])
            if body["messages"][index]["role"] not in ("user", "tool"):
                raise BadRequest(
                    Message(
                        "{field}: only a user's or a tool's message can have images.",
                        field=image.field,
                    ),
                    image.field,
                )
        shape = body.get("response_format", {})
        if shape.get("type") == "json_schema" and "json_schema" not in shape:
            raise BadRequest(
                Message("response_format.json_schema is missing."), "response_format.json_schema"
            )

    def for_worker(self, body: Json) -> Json:
        # Stop sequences are matched here, on the answer alone.
        rest = {name: value for name, value in body.items() if name != "stop"}
        if "messages" in rest:
            rest["messages"] = _with_tool_images_as_the_users(rest["messages"])
        return rest | {"stream_options": {"include_usage": True}}


def _with_tool_images_as_the_users(messages: list[Json]) -> list[Json]:
    """The engine reads images from a user's message only."""
    moved: list[Json] = []
    for is_tool, group in groupby(messages, lambda message: message["role"] == "tool"):
        shown: list[Json] = []
        for message in group:
            parts = message.get("content")
            if is_tool and isinstance(parts, list):
                shown += [part for part in parts if "image_url" in part]
                moved.append(message | {"content": text_of(message)})
            else:
                moved.append(message)
        if shown:
            moved.append({"role": "user", "content": shown})
    return moved


class Completions(Chat):
    route = "completions"
    schema = CompletionRequest  # type: ignore[assignment]
    relay = CompletionRelay
    prompt_field = "prompt"

    def check(self, call: Call) -> None:
        if isinstance(prompts := call.body["prompt"], list):
            if len(prompts) != 1:
                raise BadRequest(
                    Message("prompt must be one text: send one request for each."), "prompt"
                )
            call.body["prompt"] = prompts[0]
