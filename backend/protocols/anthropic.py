"""Read requests to /v1/messages and /v1/messages/count_tokens."""

import json
from typing import ClassVar

from ..conversation.history import paragraphs
from ..conversation.turns import (
    Conversation,
    Document,
    Image,
    Json,
    Options,
    Part,
    Role,
    Tool,
    ToolCall,
    Turn,
)
from ..errors import BadRequest, ConsoleError, ContextExceeded
from ..wire.messages import Message
from . import fields
from .anthropic_schema import CountRequest, MessagesRequest
from .anthropic_writer import CountWriter, MessagesWriter
from .base import Protocol, Writer
from .fields import Schema
from .limits import FieldPath

# Claude Code then sends the whole conversation, and asks for no thread again.
NO_THREADS = "thread_unsupported_request"
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class Messages(Protocol):
    route = "messages"
    schema: ClassVar[type[Schema]] = MessagesRequest
    writer: ClassVar[type[Writer]] = MessagesWriter
    format_field = "output_config.format"
    named_events = True

    def check(self, body: Json) -> None:
        # A thread's first request has the whole conversation, and any later one only its end.
        if body.pop("thread", {"type": "create"})["type"] != "create":
            raise BadRequest(
                Message("thread: the console keeps no threads. Send the whole conversation."),
                "thread",
                NO_THREADS,
            )
        shape = body.pop("output_format", None)
        if shape:
            body.setdefault("output_config", {}).setdefault("format", shape)
        choice = body.get("tool_choice", {})
        if choice.get("type") == "tool" and "name" not in choice:
            raise BadRequest(Message("tool_choice.name is missing."), "tool_choice.name")

    def read(self, body: Json, notes: list[Message]) -> Conversation:
        reader = _Reader(body.get("tools", []), notes)
        if body.get("system"):
            reader.read("system", body["system"], ("system",))
        for index, message in enumerate(body["messages"]):
            reader.read(message["role"], message["content"], ("messages", index, "content"))
        choice = body.get("tool_choice", {})
        conversation = Conversation(
            turns=reader.turns,
            tools=[tool for tool in reader.tools.values() if tool.name not in reader.removed],
            parallel_calls=not choice.get("disable_parallel_tool_use"),
            continues=_ends_with_begun_reply(body["messages"]),
            options=_options(body),
        )
        if choice.get("type") == "none":
            conversation.tool_choice = "none"
        elif choice.get("type") in ("any", "tool"):
            conversation.tool_choice = "required"
        if choice.get("type") == "tool":
            conversation.chosen_tool = choice.get("name")
        conversation.reveal_tools(reader.announced)
        return conversation

    def error_body(self, error: ConsoleError) -> Json:
        message: str = error.message
        if isinstance(error, ContextExceeded):  # Claude Code compacts when it reads these words
            message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum"
        fallback = "invalid_request_error" if error.status < 500 else "api_error"
        details: Json = {"type": ERROR_TYPES.get(error.status, fallback), "message": message}
        if error.code == NO_THREADS:
            details["details"] = {"error_code": NO_THREADS}
        return {"type": "error", "error": details}


class CountTokens(Messages):
    route = "messages/count_tokens"
    schema = CountRequest
    writer = CountWriter
    task = "count"
    idle_fields = frozenset({"stop_sequences", "compaction"})


def _ends_with_begun_reply(messages: list[Json]) -> bool:
    *earlier, last = messages
    blocks = last["content"] if isinstance(last["content"], list) else []
    is_text = all(block["type"] == "text" for block in blocks)
    return bool(earlier) and last["role"] == "assistant" and is_text


def _options(body: Json) -> Options:
    output = body.get("output_config", {})
    stop = body.get("stop_sequences", [])
    options = fields.options_of(body, body.get("max_tokens"), output.get("format", {}), stop)
    # Here, an effort is also given for replies with no thinking, and does not turn it on.
    if options.thinking is not False:
        options.effort = output.get("effort", options.effort)
    return options


def _tool(tool: Json) -> Tool:
    deferred = tool.get("defer_loading", False)
    read = fields.tool_of(tool, tool["name"], tool["input_schema"], deferred)
    if tool.get("input_examples"):  # no chat template has a place for them
        examples = [json.dumps(example, ensure_ascii=False) for example in tool["input_examples"]]
        listed = "\n".join(["Examples of its input:", *examples])
        read.description = paragraphs(read.description or "", listed)
    return read


class _Reader:
    def __init__(self, tools: list[Json], notes: list[Message]) -> None:
        self.turns: list[Turn] = []
        self.tools = {tool["name"]: _tool(tool) for tool in tools}
        self.announced: list[str] = []
        self.removed: set[str] = set()
        self._notes = notes

    def read(self, role: Role, content: str | list[Json], path: FieldPath) -> None:
        """One message can be several turns: each tool's result is its own."""
        if isinstance(content, str):
            self.turns.append(Turn(role, [content]))
            return
        turn = Turn(role)
        for index, block in enumerate(content):
            if block["type"] == "tool_result":
                self._add_unless_empty(turn)
                self.turns.append(self._result(block, (*path, index)))
                turn = Turn(role)
            elif block["type"] == "tool_use":
                arguments = json.dumps(block["input"], ensure_ascii=False)
                turn.calls.append(ToolCall(block["id"], block["name"], arguments))
            elif block["type"] == "thinking":
                turn.reasoning = paragraphs(turn.reasoning, block["thinking"])
            elif block["type"] in ("tool_addition", "tool_removal", "tool_reference"):
                self._change_tools(block)
            elif block["type"] != "redacted_thinking":
                turn.parts += self._parts(block, (*path, index))
        if turn.calls:
            turn.role = "assistant"
        if not self._add_unless_empty(turn) and (not content or role == "assistant"):
            self.turns.append(turn)

    def _add_unless_empty(self, turn: Turn) -> bool:
        has_content = bool(turn.parts or turn.calls or turn.reasoning)
        if has_content:
            self.turns.append(turn)
        return has_content

    def _result(self, block: Json, path: FieldPath) -> Turn:
        turn = Turn("tool", call_id=block["tool_use_id"])
        turn.parts = self._content(block.get("content", ""), (*path, "content"))
        if block.get("is_error") and "error" not in turn.text[:200].lower():
            turn.parts.insert(0, "Error:")
            self._notes.append(Message("A failed tool's result was marked with the word 'Error'."))
        return turn

    def _content(self, content: str | list[Json], path: FieldPath) -> list[Part]:
        if isinstance(content, str):
            return [content]
        return [part for n, block in enumerate(content) for part in self._parts(block, (*path, n))]

    def _parts(self, block: Json, path: FieldPath) -> list[Part]:
        match block["type"]:
            case "image":
                return [Image(_url(block["source"]), path)]
            case "document":
                return self._document(block, path)
            case "search_result":
                heading = f"{block['title']} ({block['source']})"
                return [heading, *self._content(block["content"], (*path, "content"))]
            case "tool_reference":
                self._change_tools(block)
                return [f"The tool {block['tool_name']} is now available."]
        return [block["text"]]

    def _document(self, block: Json, path: FieldPath) -> list[Part]:
        source, title = block["source"], block.get("title", "")
        parts: list[Part] = [block.get("context", "")]
        if source["type"] == "text":
            parts += [title, source["data"]]
        elif source["type"] == "content":
            parts += [title, *self._content(source["content"], (*path, "source", "content"))]
        else:
            parts.append(Document(_url(source), title, path))
        return list(filter(None, parts))

    def _change_tools(self, block: Json) -> None:
        reference = block.get("tool", {})
        name = block.get("tool_name") or reference.get("name") or reference.get("tool_name")
        if "definition" in reference:
            name = reference["definition"]["name"]
            self.tools[name] = _tool(reference["definition"])
        if block["type"] != "tool_removal":
            self.announced.append(name)
            self.removed.discard(name)
        elif name in self.tools:
            self.removed.add(name)


def _url(source: Json) -> str:
    if source["type"] == "base64":
        return f"data:{source['media_type']};base64,{source['data']}"
    return str(source.get("url", ""))
