"""The request fields that the protocols share, and how they are read."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, computed_field

from ..conversation.calls.arguments import as_text
from ..conversation.turns import Conversation, Document, Json, Options, Tool, ToolCall
from ..errors import BadRequest
from ..wire.messages import Message
from .limits import FieldPath

SAMPLING = (
    "temperature", "top_p", "top_k", "min_p", "seed", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "logit_bias", "logprobs", "top_logprobs",
)  # fmt: skip
# In llama.cpp, and so in many clients.
RANDOM_SEED = -1
THINKING_TYPES = {"enabled": True, "adaptive": True, "disabled": False, "between_tools": False}
NO_REASONING = ("none", "off", "disabled", "false", "0")
T = TypeVar("T")


class Schema(BaseModel):
    """Lists its fields. No other field is read, or reaches a worker."""

    model_config = ConfigDict(strict=True, defer_build=True)

    # Pydantic keeps Python's lock until it calls into Python. These two calls change nothing, and
    # let the event loop run while a long request is validated and dumped.
    def model_post_init(self, context: Any) -> None:
        pass

    @computed_field
    def pause(self) -> None:
        pass


# Checked up to its first bad item, since a complaint about each could take seconds.
FAIL_FAST = Field(fail_fast=True)
Items = Annotated[list[T], FAIL_FAST]
Name = Annotated[str, Field(min_length=1, max_length=4096)]
TokenCount = Annotated[int, Field(ge=0, le=2**31)]
Budget = Annotated[int, Field(ge=0, le=2**31)]
Scaling = Annotated[float, Field(gt=0, le=10)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
StopSequence = Annotated[str, Field(min_length=1, max_length=1000)]
StopSequences = Annotated[Items[StopSequence], Field(max_length=64)]
Effort = Annotated[str, Field(max_length=20)]
BY_TYPE = Field(discriminator="type")


class Generation(Schema):
    model: Name
    stream: bool | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    repetition_penalty: Scaling | None = None
    # The same, in llama.cpp and Ollama.
    repeat_penalty: Scaling | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[dict[str, Bias], FAIL_FAST] | None = None
    enable_thinking: bool | None = None
    thinking_budget: Budget | None = None
    # llama.cpp's names for the form of the answer.
    grammar: Annotated[str, Field(max_length=1_000_000)] | None = None
    json_schema: Json | None = None


class Templated(Schema):
    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json | None = None


class Thinking(Schema):
    """Anthropic's, which DeepSeek and Z.ai take on chat completions too."""

    type: Literal["enabled", "adaptive", "disabled", "between_tools", "auto"]
    budget_tokens: Budget | None = None
    clear_thinking: bool | None = None


class Reasoning(Schema):
    """OpenAI's, with what OpenRouter adds."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Budget | Literal[-1] | None = None


def options_of(body: Json, max_tokens: int | None, shape: Json, stop: str | list[str]) -> Options:
    """Each protocol has its own place for the limit, the answer's format and the stop sequences."""
    variables = dict(body.get("chat_template_kwargs", {}))
    thinking, reasoning = _as_object(body.get("thinking")), _as_object(body.get("reasoning"))
    think = body.get("think")
    if isinstance(think, str):
        reasoning, think = {"effort": think} | reasoning, None
    effort = (reasoning.get("effort") or body.get("reasoning_effort", "")).strip().lower() or None
    if effort in NO_REASONING:
        effort = "none"
    if "clear_thinking" in thinking:
        variables.setdefault("clear_thinking", thinking["clear_thinking"])
    # The more explicit come first.
    wishes = (
        variables.pop("enable_thinking", None),
        body.get("enable_thinking"),
        THINKING_TYPES.get(thinking.get("type", ""), thinking.get("enabled")),
        reasoning.get("enabled"),
        think,
        effort != "none" if effort else None,
        True if "reasoning" in body and "exclude" not in reasoning else None,
    )
    budgets = (
        body.get("thinking_budget"),
        thinking.get("budget_tokens"),
        reasoning.get("max_tokens"),
    )
    budget = _first_given(budgets)
    return Options(
        sampling=_sampling(body),
        max_tokens=max_tokens,
        stop=[stop] if isinstance(stop, str) else stop,
        thinking=_first_given(wishes),
        thinking_budget=None if budget == -1 else budget,
        effort=effort,
        template_variables=variables,
        schema=_first_given((_schema_of(shape), body.get("json_schema"))),
        grammar=body.get("grammar") or None,
    )


def _as_object(value: Json | bool | None) -> Json:
    return {"enabled": value} if isinstance(value, bool) else value or {}


def _first_given(values: tuple[Any, ...]) -> Any:
    return next((value for value in values if value is not None), None)


def _sampling(body: Json) -> Json:
    sampling = {name: body[name] for name in SAMPLING if name in body}
    if "repeat_penalty" in body:
        sampling.setdefault("repetition_penalty", body["repeat_penalty"])
    if sampling.get("seed") == RANDOM_SEED:
        del sampling["seed"]
    return sampling


def _schema_of(shape: Json) -> Json | None:
    """None for text. llama.cpp's `json_object` may have a schema too."""
    if shape.get("type", "text") == "text":
        return None
    given = (shape.get("json_schema", {}).get("schema"), shape.get("schema"), {"type": "object"})
    schema: Json = _first_given(given)
    return schema


def document(file: Json, path: FieldPath) -> Document:
    """OpenAI's file, whose data is a data URI or plain base64."""
    data = file.get("file_data", "")
    if data and not data.startswith("data:"):
        data = f"data:;base64,{data}"
    return Document(data, file.get("filename", ""), path)


def tool_of(given: Json, name: str, parameters: Json | None, deferred: bool) -> Tool:
    return Tool(name, given.get("description"), parameters, deferred, given.get("strict", False))


def allow_only(
    conversation: Conversation, names: list[str], mode: Literal["auto", "required"]
) -> None:
    """A free reply can be kept from calling a tool only by not showing it."""
    known = {tool.name for tool in conversation.tools}
    allowed = set(names)
    for name in sorted(allowed - known):
        raise not_among_tools(name)
    conversation.tools = [tool for tool in conversation.tools if tool.name in allowed]
    conversation.tool_choice = mode


def not_among_tools(name: str) -> BadRequest:
    message = Message("tool_choice names '{name}', which is not among the tools.", name=name[:60])
    return BadRequest(message, "tool_choice")


def past_call(call_id: str, name: str, arguments: str, notes: list[Message]) -> ToolCall:
    """A call that the output limit cut off stays in a history, and must not end it."""
    try:
        values = json.loads(arguments)
        if isinstance(values, dict):
            may_have_half_pair = "\\ud" in arguments or "\\uD" in arguments
            return ToolCall(call_id, name, as_text(values) if may_have_half_pair else arguments)
    except (ValueError, RecursionError):
        pass
    if arguments:
        notes.append(
            Message(
                "The model saw these earlier calls without their arguments, which were no JSON "
                "object: {names}.",
                names=name[:60],
            )
        )
    return ToolCall(call_id, name, "{}")
