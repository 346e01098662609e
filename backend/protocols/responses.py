"""Read requests to /v1/responses."""

import json
from typing import ClassVar

from ..conversation.history import paragraphs
from ..conversation.turns import Conversation, Image, Json, Options, Part, ToolCall, Turn
from ..errors import BadRequest
from ..wire.messages import Message
from . import fields
from .base import Protocol, Writer
from .limits import FieldPath
from .responses_schema import TOOL_SEARCH, ResponsesRequest, flat_name, functions_of, items_of
from .responses_writer import InputTokensWriter, ResponsesWriter

LOGPROBS = "message.output_text.logprobs"


class Responses(Protocol):
    route = "responses"
    schema = ResponsesRequest
    writer: ClassVar[type[Writer]] = ResponsesWriter
    prompt_field = "input"
    limit_field = "max_output_tokens"
    format_field = "text.format"
    named_events = True

    def check(self, body: Json) -> None:
        if body.get("prompt_cache_options", {}).get("prewarm"):
            body["max_output_tokens"] = 0
        shape = body.get("text", {}).get("format", {})
        if shape.get("type") == "json_schema" and "schema" not in shape:
            raise BadRequest(Message("text.format.schema is missing."), "text.format")
        if not (body["input"] or body.get("instructions") or "previous_response_id" in body):
            raise BadRequest(Message("input is missing, or is empty."), "input")
        owners: dict[str, str | None] = {}
        for namespace, function in functions_of(body):
            name = flat_name(namespace, function["name"])
            if owners.setdefault(name, namespace) != namespace:
                raise BadRequest(
                    Message("Two tools would both have the name '{name}'.", name=name[:60]), "tools"
                )

    def read(self, body: Json, notes: list[Message]) -> Conversation:
        turns = []
        if body.get("instructions"):
            turns.append(Turn("system", [body["instructions"]]))
        for index, item in enumerate(items_of(body)):
            _read_item(turns, item, ("input", index), notes)
        tools = {}
        for namespace, function in functions_of(body):
            name = flat_name(namespace, function["name"])
            deferred = function.get("defer_loading", False)
            tools[name] = fields.tool_of(function, name, function.get("parameters"), deferred)
        conversation = Conversation(
            turns=turns,
            tools=list(tools.values()),
            parallel_calls=body.get("parallel_tool_calls", True),
            options=_options(body),
        )
        choice = body.get("tool_choice", "auto")
        if isinstance(choice, str):
            conversation.tool_choice = body.get("tool_choice", "auto")
        elif choice["type"] == "allowed_tools":
            fields.allow_only(conversation, list(map(_name_of, choice["tools"])), choice["mode"])
        else:
            conversation.tool_choice = "required"
            conversation.chosen_tool = _name_of(choice)
        conversation.reveal_tools([name for item in items_of(body) for name in _found_by(item)])
        return conversation


class InputTokens(Responses):
    route = "responses/input_tokens"
    writer = InputTokensWriter
    task = "count"
    named_events = False

    def check(self, body: Json) -> None:
        body.pop("stream", None)
        super().check(body)


def _options(body: Json) -> Options:
    shape = body.get("text", {}).get("format", {})
    options = fields.options_of(body, body.get("max_output_tokens"), shape, stop=[])
    if LOGPROBS in body.get("include", []) or body.get("top_logprobs"):
        options.sampling["logprobs"] = True
    else:
        options.sampling.pop("top_logprobs", None)
    return options


def _name_of(tool: Json) -> str:
    return flat_name(tool.get("namespace"), tool["name"])


def _found_by(item: Json) -> list[str]:
    """The tools that an item announces, such as a search's output."""
    if "tools" not in item:
        return []
    functions = functions_of({"input": [item]})
    return [flat_name(namespace, function["name"]) for namespace, function in functions]


def _read_item(turns: list[Turn], item: Json, path: FieldPath, notes: list[Message]) -> None:
    """The items of one reply are one turn."""
    match item.get("type", "message"):
        case "message" if item["role"] == "assistant":
            _reply_so_far(turns).parts += _parts(item["content"], (*path, "content"))
        case "message":
            turns.append(Turn(item["role"], _parts(item["content"], (*path, "content"))))
        case "reasoning":
            texts = [part["text"] for part in item.get("content") or item.get("summary", [])]
            if any(texts):
                turn = _reply_so_far(turns)
                turn.reasoning = paragraphs(turn.reasoning, *texts)
        case "function_call":
            call = fields.past_call(item["call_id"], _name_of(item), item["arguments"], notes)
            _reply_so_far(turns).calls.append(call)
        case "function_call_output":
            parts = _parts(item["output"], (*path, "output"))
            turns.append(Turn("tool", parts, call_id=item.get("call_id", "")))
        case "current_time_reminder":
            turns.append(Turn("developer", [f"The time is now {item['current_time']}."]))
        case "tool_search_call":
            arguments = json.dumps(item["arguments"], ensure_ascii=False)
            call = ToolCall(item.get("call_id", ""), TOOL_SEARCH, arguments)
            _reply_so_far(turns).calls.append(call)
        case "tool_search_output":
            found: list[Part] = [f"The tool {name} is now available." for name in _found_by(item)]
            found = found or ["No tool was found."]
            turns.append(Turn("tool", found, call_id=item.get("call_id", "")))


def _reply_so_far(turns: list[Turn]) -> Turn:
    if not turns or turns[-1].role != "assistant":
        turns.append(Turn("assistant"))
    return turns[-1]


def _parts(content: str | list[Json], path: FieldPath) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [_part(part, (*path, index)) for index, part in enumerate(content)]


def _part(part: Json, path: FieldPath) -> Part:
    if part["type"] == "input_image":
        return Image(part.get("image_url", ""), path)
    if part["type"] == "input_file":
        return fields.document(part, path)
    return str(part["refusal" if part["type"] == "refusal" else "text"])
