"""Read requests to Ollama's /api/chat, /api/generate, /api/embed and /api/embeddings."""

import json
from typing import ClassVar

from pydantic_core import to_json

from ..conversation.turns import Conversation, Image, Json, Options, Part, Tool, ToolCall, Turn
from ..errors import BadRequest, ConsoleError
from ..wire.messages import Message
from . import fields, ollama_schema, ollama_writer, unread
from .base import Call, Protocol, Writer
from .embeddings import inputs_of
from .fields import Schema
from .limits import FieldPath

ROOT = "/ollama"
# An option cannot stand in for one of these fields.
NOT_OPTIONS = ("model", "messages", "prompt", "input", "images", "suffix", "tools", "stream")
WHOLE_WINDOW = Message("repeat_last_n has no effect: repeat_penalty sees the whole conversation.")


class Ollama(Protocol):
    limit_field = "num_predict"
    format_field = "format"
    stream_type = "application/x-ndjson"
    keep_alive_comment = b""

    def validate(self, body: Json, characters: int = 0) -> Call:
        """The log keeps the options among the other fields, and takes them there too."""
        body = _with_options(body)
        window = body.pop("repeat_last_n", -1)
        if window == 0:  # Ollama's way to turn the penalty off
            body["repeat_penalty"] = 1
        call = Protocol.validate(self.protocol_for(body), body, characters)
        if window not in (0, -1):
            call.notes.append(WHOLE_WINDOW)
        return call

    def protocol_for(self, body: Json) -> Protocol:
        """One path of Ollama's can ask for different tasks."""
        return self

    def check(self, body: Json) -> None:
        if "stream" in self.schema.model_fields:
            body.setdefault("stream", True)

    def encode(self, events: list[Json]) -> bytes:
        return b"".join(to_json(event) + b"\n" for event in events)

    def error_body(self, error: ConsoleError) -> Json:
        return {"error": error.message}


def _with_options(body: Json) -> Json:
    """Without the fields that say nothing, as Go's zero values do."""
    options = body.get("options") or {}
    if not isinstance(options, dict):
        raise BadRequest(Message("options must be an object."), "options")
    joined = {name: value for name, value in options.items() if name not in NOT_OPTIONS}
    joined |= {name: value for name, value in body.items() if value is not None}
    joined.pop("options", None)
    if joined.get("num_predict") in (0, -1, -2):  # all mean no limit
        del joined["num_predict"]
    return {name: value for name, value in joined.items() if value not in (None, "", [])}


def asks_for_no_reply(body: Json) -> bool:
    """Ollama's clients load and unload a model in this way."""
    return not any(body.get(name) for name in ("messages", "prompt", "images", "suffix"))


class Load(Ollama):
    route = "ollama/load"
    own_path = f"{ROOT}/api/generate"
    schema = ollama_schema.LoadRequest
    writer = ollama_writer.LoadWriter
    task = "load"
    prompt_field = "model"
    idle_fields = frozenset(unread.CANNOT_HONOUR)

    def read(self, body: Json, notes: list[Message]) -> Conversation:
        return Conversation()


class Chat(Ollama):
    route = "ollama/chat"
    own_path = f"{ROOT}/api/chat"
    schema = ollama_schema.ChatRequest
    writer = ollama_writer.ChatWriter
    idle_fields = frozenset({"messages.images"})

    def protocol_for(self, body: Json) -> Protocol:
        return Load() if asks_for_no_reply(body) else self

    def read(self, body: Json, notes: list[Message]) -> Conversation:
        turns = [_turn(message, index) for index, message in enumerate(body["messages"])]
        *earlier, last = turns
        is_begun = last.role == "assistant" and bool(last.text) and not last.calls
        return Conversation(
            turns=turns,
            tools=[_tool(tool["function"]) for tool in body.get("tools", [])],
            continues=bool(earlier) and is_begun,
            options=_options(body),
        )


class Generate(Ollama):
    route = "ollama/generate"
    own_path = f"{ROOT}/api/generate"
    schema: ClassVar[type[Schema]] = ollama_schema.GenerateRequest
    writer: ClassVar[type[Writer]] = ollama_writer.GenerateWriter
    prompt_field = "prompt"

    def protocol_for(self, body: Json) -> Protocol:
        if asks_for_no_reply(body):
            return Load()
        for name in ("template", "context"):
            if name in body:
                raise unread.not_supported(name, json.dumps(body[name])[:60], self.path)
        if not (body.get("raw") or "suffix" in body):
            return self
        for name in ("system", "images"):
            if name in body:
                raise BadRequest(
                    Message("{field} cannot be used with raw or suffix.", field=name), name
                )
        return RawGenerate()

    def read(self, body: Json, notes: list[Message]) -> Conversation:
        turns = [Turn("system", [body["system"]])] if "system" in body else []
        turns.append(Turn("user", _parts(body["prompt"], body.get("images", []), ())))
        return Conversation(turns, options=_options(body))


class RawGenerate(Generate):
    """With no chat template around the prompt."""

    route = "ollama/generate_raw"
    schema = ollama_schema.RawRequest
    task = "complete"

    def read(self, body: Json, notes: list[Message]) -> Conversation:
        return Conversation(
            [Turn("user", [body["prompt"]])], options=_options(body), suffix=body.get("suffix")
        )


class Embed(Ollama):
    route = "ollama/embed"
    own_path = f"{ROOT}/api/embed"
    schema = ollama_schema.EmbedRequest
    writer: ClassVar[type[Writer]] = ollama_writer.EmbedWriter
    task = "embed"
    prompt_field = "input"
    idle_fields = frozenset(unread.CANNOT_HONOUR)  # apps send the options of their chats here too

    def protocol_for(self, body: Json) -> Protocol:
        return self if "input" in body else Load()

    def read(self, body: Json, notes: list[Message]) -> Conversation:
        return Conversation([Turn("user", [str(text)]) for text in inputs_of(body)])


class Embeddings(Embed):
    """The earlier route, for one text."""

    route = "ollama/embeddings"
    own_path = f"{ROOT}/api/embeddings"
    writer = ollama_writer.EmbeddingWriter

    def validate(self, body: Json, characters: int = 0) -> Call:
        text = body.get("prompt") or body.get("input")
        if not isinstance(text, str | None):
            raise BadRequest(Message("prompt must be one text."), "prompt")
        return super().validate(body | {"prompt": None, "input": text}, characters)


def _options(body: Json) -> Options:
    given = body.get("format")
    shape: Json = {}
    if isinstance(given, dict):
        shape = {"type": "json_schema", "schema": given}
    elif given == "json":
        shape = {"type": "json_object"}
    return fields.options_of(body, body.get("num_predict"), shape, body.get("stop", []))


def _tool(function: Json) -> Tool:
    parameters = function.get("parameters")
    if parameters:  # Go writes null for a list that was left out
        parameters = {name: value for name, value in parameters.items() if value is not None}
    return fields.tool_of(function, function["name"], parameters, deferred=False)


def _turn(message: Json, index: int) -> Turn:
    parts = _parts(message.get("content", ""), message.get("images", []), ("messages", index))
    turn = Turn(message["role"], parts, message.get("thinking", ""))
    turn.call_id = message.get("tool_call_id", "")
    turn.name = message.get("tool_name", "")
    if turn.role == "assistant":
        for call in message.get("tool_calls", []):
            arguments = json.dumps(call["function"].get("arguments", {}), ensure_ascii=False)
            turn.calls.append(ToolCall(call.get("id", ""), call["function"]["name"], arguments))
    return turn


def _parts(text: str, images: list[str], path: FieldPath) -> list[Part]:
    """The images come first, as in Ollama."""
    parts: list[Part] = []
    for index, data in enumerate(images):
        url = data if data.startswith("data:") else f"data:image/*;base64,{data}"
        parts.append(Image(url, (*path, "images", index)))
    if text or not parts:
        parts.append(text)
    return parts
