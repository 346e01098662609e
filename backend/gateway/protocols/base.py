"""What the protocols share. A schema lists its fields, and no other field reaches a worker."""

import json
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ...errors import BadRequest, ConsoleError, QueueFull
from ...messages import Message
from ...validation import complaint_about
from .. import images, sse
from ..limits import FieldPath, field_name
from ..reply import Reply

Json = dict[str, Any]

# field: the values of it that ask for nothing. Any other is refused, not dropped.
CANNOT_HONOUR: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "top_n_sigma": (0,),
    "typical_p": (1,),
    "adapter_path": (),
    "audio": (),
    "modalities": (["text"],),
    "functions": ([],),
    "function_call": ("none",),
    "web_search_options": (),
    "echo": (False,),
    "suffix": ("",),
    "dimensions": (),
    "background": (False,),
    "conversation": (),
    "truncation": ("disabled",),
    "mcp_servers": ([],),
    "container": (),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "stop": ([],),
    "tools": ([],),
    "response_format": ({"type": "text"},),
}
# What clients of other local servers write for "unset".
UNSET = (("stop", ""), ("max_tokens", -1))


class Schema(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)


Name = Annotated[str, Field(min_length=1, max_length=4096)]
TokenCount = Annotated[int, Field(ge=1, le=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
StopSequence = Annotated[str, Field(min_length=1, max_length=1000)]
StopSequences = Annotated[list[StopSequence], Field(max_length=64)]


class Generation(Schema):
    model: Name
    stream: bool | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0, le=10)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = None
    enable_thinking: bool | None = None
    thinking_budget: Annotated[int, Field(ge=0, le=2**31)] | None = None


@dataclass
class Call:
    """A request that has passed validation."""

    protocol: "Protocol"
    body: Json
    characters: int = 0
    notes: list[str] = field(default_factory=list)

    @property
    def model(self) -> str:
        return str(self.body["model"])

    @property
    def stream(self) -> bool:
        return bool(self.body.get("stream"))

    def images(self) -> list[images.Image]:
        key = self.protocol.prompt_field
        return list(images.find(self.body.get(key), (key,)))

    def mend_arguments(self, functions: list[Json]) -> None:
        """A call that the output limit cut off stays in a history, and must not end it."""
        broken = [f for f in functions if not _is_json_object(f["arguments"])]
        if names := [f["name"][:60] for f in broken if f["arguments"]]:
            self.notes.append(
                Message(
                    "The model saw these earlier calls without their arguments, which were no JSON "
                    "object: {names}.",
                    names=names[:30],
                )
            )
        for function in broken:
            function["arguments"] = "{}"

    @property
    def tool_choice(self) -> str:
        choice = self.body.get("tool_choice", "auto")
        return str(choice["type"] if isinstance(choice, dict) else choice)

    @property
    def requires_tool(self) -> bool:
        return self.tool_choice not in ("auto", "none")


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


class Relay:
    """Reads a worker's events into a `Reply`, and turns them into what the client expects."""

    def __init__(self, call: Call, reply: Reply) -> None:
        self.call = call
        self.reply = reply
        # The reply has all that it will get, even if the worker would go on.
        self.satisfied = False

    def feed(self, event: Json) -> list[Json]:
        raise NotImplementedError

    def finish(self) -> list[Json]:
        """The closing events. `reply.finish_reason` is set, by the engine or by the console."""
        raise NotImplementedError

    def whole(self) -> Json:
        """After `finish`, the answer for a client that does not stream."""
        raise NotImplementedError

    def failure(self, error: ConsoleError) -> list[Json]:
        return [self.call.protocol.error_body(error)]


class Protocol:
    route: ClassVar[str]
    schema: ClassVar[type[Schema]]
    relay: ClassVar[type[Relay]]
    prompt_field: ClassVar[str] = "messages"
    limit_field: ClassVar[str] = "max_tokens"
    format_field: ClassVar[str] = "response_format"
    # Whether it samples tokens, and so streams from the worker.
    generates: ClassVar[bool] = True
    streams_tool_calls: ClassVar[bool] = True
    named_events: ClassVar[bool] = False
    closing: ClassVar[bytes] = b""

    def validate(self, body: Json, characters: int = 0) -> Call:
        body = {  # 40.0 is as whole a number as 40, in JSON
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in body.items()
            if (name, value) not in UNSET
        }
        unknown = [
            n for n, v in body.items() if v is not None and n not in self.schema.model_fields
        ]
        for name in unknown:
            if name in CANNOT_HONOUR and body[name] not in CANNOT_HONOUR[name]:
                value = json.dumps(body[name])[:60]
                raise BadRequest(
                    Message(
                        "{name}={value} is not supported on /v1/{route}.",
                        name=name,
                        value=value,
                        route=self.route,
                    ),
                    name,
                )
        try:
            clean = self.schema.model_validate(body).model_dump(exclude_none=True, by_alias=True)
        except ValidationError as error:
            raise _name_the_field(error, body) from None
        call = Call(self, clean, characters)
        if ignored := [name[:60] for name in unknown if name not in CANNOT_HONOUR]:
            call.notes.append(
                Message("These fields have no effect here: {names}.", names=ignored[:30])
            )
        self.check(call)
        return call

    def check(self, call: Call) -> None:
        """Rules that span fields."""

    def continues_reply(self, body: Json) -> bool:
        """Whether the last message is the beginning of the reply."""
        return False

    def for_worker(self, body: Json) -> Json:
        return body

    def encode(self, events: list[Json]) -> bytes:
        return b"".join(sse.frame(event, self.named_events) for event in events)

    def error_body(self, error: ConsoleError) -> Json:
        kind = "invalid_request_error" if error.status < 500 else "server_error"
        kind = "rate_limit_error" if isinstance(error, QueueFull) else kind
        return {
            "error": {
                "message": error.message,
                "type": kind,
                "param": error.field,
                "code": error.code,
            }
        }


def _name_the_field(error: ValidationError, body: Json) -> BadRequest:
    """Of a union's complaints, the one that got furthest, at its place in the body."""

    def located(complaint: Any) -> FieldPath:
        value: Any = body
        path: list[str | int] = []
        for position, step in enumerate(complaint["loc"], 1):
            last = position == len(complaint["loc"])
            if not last and complaint["loc"][position] == step and isinstance(step, str):
                continue  # a union's label that is also the name of the member's field
            in_list = isinstance(value, list) and isinstance(step, int)
            if in_list or (isinstance(value, dict) and step in value):
                value = value[step]
            elif not (last and complaint["type"] == "missing"):
                continue
            path.append(step)
        return tuple(path)

    complaint = max(error.errors(include_url=False)[:50], key=lambda c: len(located(c)))
    name = field_name(located(complaint))
    return BadRequest(complaint_about(name, complaint), name)
