"""Read requests to /v1/chat/completions."""

from typing import Annotated, ClassVar, Literal, Required

from pydantic import AfterValidator, Field, PlainSerializer
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from ..conversation.turns import Conversation, Image, Json, Options, Part, Tool, Turn
from ..errors import BadRequest
from ..wire.messages import Message
from . import fields, sse
from .base import Protocol, Writer
from .chat_writer import ChatWriter
from .fields import (
    BY_TYPE,
    Effort,
    Generation,
    Items,
    Name,
    Reasoning,
    Schema,
    StopSequence,
    StopSequences,
    Templated,
    Thinking,
    TokenCount,
)
from .limits import FieldPath


class TextPart(Schema):
    type: Literal["text"]
    text: str


class RefusalPart(Schema):
    type: Literal["refusal"]
    refusal: str


class ImageUrl(Schema):
    url: str


class ImagePart(Schema):
    type: Literal["image_url"]
    image_url: ImageUrl | str


class File(Schema):
    filename: str | None = None
    file_data: str | None = None


class FilePart(Schema):
    type: Literal["file"]
    file: File


class FunctionCall(Schema):
    name: Name
    arguments: str


class PastCall(Schema):
    id: str | None = None
    type: Literal["function"] | None = None
    function: FunctionCall


def _unchanged(role: str) -> str:
    """Lets the event loop run between messages, as a `Schema` does."""
    return role


Role = Annotated[
    Literal["system", "developer", "user", "assistant", "tool"],
    AfterValidator(_unchanged),
    PlainSerializer(_unchanged),
]


class ChatRequestMessage(TypedDict, total=False):
    """Not a `Schema`: a request has hundreds, and a dict is validated in half the time."""

    role: Required[Role]
    content: str | Items[Annotated[TextPart | RefusalPart | ImagePart | FilePart, BY_TYPE]] | None
    name: str | None
    refusal: str | None
    reasoning_content: str | None
    reasoning: str | None
    tool_calls: Items[PastCall] | None
    tool_call_id: str | None
    # DeepSeek's and Mistral's word for a begun reply, and Moonshot's.
    prefix: bool | None
    partial: bool | None


class Function(Schema):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class FunctionTool(Schema):
    type: Literal["function"]
    function: Function
    defer_loading: bool | None = None


class Named(Schema):
    name: Name


class ChosenTool(Schema):
    type: Literal["function"]
    function: Named


class AllowedTools(Schema):
    mode: Literal["auto", "required"]
    tools: Items[ChosenTool]


class AllowedChoice(Schema):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class JsonSchema(Schema):
    name: str | None = None
    shape: Json | None = Field(None, alias="schema")


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    shape: Json | None = Field(None, alias="schema")


class ChatReasoning(Reasoning):
    exclude: bool | None = None


class StreamOptions(Schema):
    include_usage: bool | None = None


class TextGeneration(Generation):
    max_tokens: TokenCount | None = None
    stop: StopSequence | StopSequences | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None


class ChatRequest(TextGeneration, Templated):
    messages: Annotated[Items[ChatRequestMessage], Field(min_length=1)]
    max_completion_tokens: TokenCount | None = None
    tools: Items[FunctionTool] | None = None
    tool_choice: (
        Literal["none", "auto", "required"] | Annotated[ChosenTool | AllowedChoice, BY_TYPE] | None
    ) = None
    response_format: ResponseFormat | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    parallel_tool_calls: bool | None = None
    continue_final_message: bool | None = None
    thinking: Thinking | bool | None = None
    reasoning: ChatReasoning | bool | None = None
    include_reasoning: bool | None = None
    # Ollama's.
    think: bool | Effort | None = None


class Chat(Protocol):
    route = "chat/completions"
    schema: ClassVar[type[Schema]] = ChatRequest
    writer: ClassVar[type[Writer]] = ChatWriter
    closing = sse.DONE

    def check(self, body: Json) -> None:
        if "max_completion_tokens" in body:
            body["max_tokens"] = body.pop("max_completion_tokens")
        shape = body.get("response_format", {})
        if shape.get("type") == "json_schema" and not shape.keys() & {"json_schema", "schema"}:
            raise BadRequest(
                Message("response_format.json_schema is missing."), "response_format.json_schema"
            )
        last = body["messages"][-1]
        if any([last.pop("prefix", False), last.pop("partial", False)]):
            body["continue_final_message"] = True
        is_begun = last["role"] == "assistant" and last.keys() <= {"role", "content", "name"}
        if body.get("continue_final_message") and not (is_begun and len(body["messages"]) > 1):
            raise BadRequest(
                Message("continue_final_message needs a last message of the assistant's, in text."),
                "continue_final_message",
            )

    def read(self, body: Json, notes: list[Message]) -> Conversation:
        conversation = Conversation(
            turns=[_turn(message, index, notes) for index, message in enumerate(body["messages"])],
            tools=[_tool(tool) for tool in body.get("tools", [])],
            parallel_calls=body.get("parallel_tool_calls", True),
            continues=body.get("continue_final_message", False),
            options=_options(body),
        )
        choice = body.get("tool_choice", "auto")
        if isinstance(choice, str):
            conversation.tool_choice = body.get("tool_choice", "auto")
        elif choice["type"] == "allowed_tools":
            allowed = choice["allowed_tools"]
            names = [tool["function"]["name"] for tool in allowed["tools"]]
            fields.allow_only(conversation, names, allowed["mode"])
        else:
            conversation.tool_choice = "required"
            conversation.chosen_tool = choice["function"]["name"]
        conversation.reveal_tools([])
        return conversation


def _options(body: Json) -> Options:
    shape = body.get("response_format", {})
    return fields.options_of(body, body.get("max_tokens"), shape, body.get("stop", []))


def _tool(tool: Json) -> Tool:
    function = tool["function"]
    deferred = tool.get("defer_loading") or function.get("defer_loading", False)
    return fields.tool_of(function, function["name"], function.get("parameters"), deferred)


def _turn(message: Json, index: int, notes: list[Message]) -> Turn:
    content = message.get("content", [])
    if isinstance(content, str):
        turn = Turn(message["role"], [content])
    else:
        path = ("messages", index, "content")
        turn = Turn(message["role"], [_part(part, (*path, n)) for n, part in enumerate(content)])
    if message.keys() == {"role", "content"}:
        return turn
    if message.get("refusal"):
        turn.parts = [*filter(None, turn.parts), message["refusal"]]
    turn.reasoning = message.get("reasoning_content") or message.get("reasoning", "")
    turn.call_id, turn.name = message.get("tool_call_id", ""), message.get("name", "")
    if turn.role == "assistant":
        for call in message.get("tool_calls", []):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            turn.calls.append(fields.past_call(call.get("id", ""), name, arguments, notes))
    return turn


def _part(part: Json, path: FieldPath) -> Part:
    if part["type"] == "image_url":
        reference = part["image_url"]
        return Image(reference["url"] if isinstance(reference, dict) else reference, path)
    if part["type"] == "file":
        return fields.document(part["file"], path)
    return str(part["refusal" if part["type"] == "refusal" else "text"])
