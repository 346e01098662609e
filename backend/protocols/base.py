"""What a protocol is: a reader of requests into a `Conversation`, and a writer of a `Reply`."""

import uuid
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from ..common.validation import check_template_variables, complaint_about
from ..conversation.reply import Event, Reply
from ..conversation.turns import Conversation, Json
from ..errors import BadRequest, ConsoleError, QueueFull, about_field
from ..wire.messages import Message
from . import limits, sse, unread
from .fields import Schema, not_among_tools
from .limits import FieldPath, field_name

# Other servers' names for the output limit, and for the thinking budget.
LIMIT_NAMES = (
    "max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict",
    "num_predict",
)  # fmt: skip
BUDGET_NAMES = ("thinking_budget_tokens", "thinking_token_budget", "reasoning_budget")
# What clients of other local servers write for "unset".
UNSET = (("stop", ""), *((name, -1) for name in (*LIMIT_NAMES, *BUDGET_NAMES, "thinking_budget")))
MAX_NOTES = 30

Task = Literal["chat", "count", "complete", "embed", "rank", "transcribe", "tokenize", "load"]


@dataclass(frozen=True)
class Choice:
    """One of several that a request has asked for."""

    index: int
    count: int
    prompt_index: int
    # An earlier choice has the same prompt.
    repeats_prompt: bool
    # Of the answer that they share.
    reply_id: str
    created: int


@dataclass
class Call:
    """A request that has passed validation."""

    protocol: "Protocol"
    # In its protocol's shape, as the log keeps it.
    body: Json
    conversation: Conversation
    characters: int = 0
    notes: list[Message] = field(default_factory=list)
    # Of the body, in bytes.
    size: int = 0
    # What the ids in its answer are made from.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    choice: Choice | None = None

    @property
    def model(self) -> str:
        return str(self.body["model"])

    @property
    def stream(self) -> bool:
        return bool(self.body.get("stream"))

    @property
    def asks_for_logprobs(self) -> bool:
        """On completions, 0 asks for them with no alternatives."""
        return self.body.get("logprobs", False) is not False


class Writer:
    """Gives a client the reply, as events while it grows or as one object at its end."""

    media_type = "application/json"

    def __init__(self, call: Call, reply: Reply) -> None:
        self.call = call
        self.reply = reply

    def begin(self) -> list[Json]:
        return []

    def write(self, event: Event) -> list[Json]:
        return []

    def keep_alive(self) -> list[Json]:
        """Events that add nothing, for clients that time only events. They may precede `begin`."""
        return []

    def finish(self) -> list[Json]:
        return []

    def whole(self) -> Json:
        raise NotImplementedError

    def while_waiting(self) -> bytes:
        """What may go ahead of `document`, to keep its connection alive."""
        return b" "  # JSON may begin with any amount of space

    def document(self) -> bytes:
        return to_json(self.whole())

    def failure(self, error: ConsoleError) -> list[Json]:
        return [self.call.protocol.error_body(error)]

    def finish_reason(self) -> str | None:
        """In the protocol's own word, which the log keeps too."""
        return self.reply.finish_reason


class AnswerWriter(Writer):
    """For a task with no reply to follow: the engine answers with one document."""

    def take(self, answer: Json) -> None:
        self._answer: Json = answer | {"model": self.call.model}

    def whole(self) -> Json:
        return self._answer


class Protocol:
    # Its name in the log, and its path under /v1 unless it has one of its own.
    route: ClassVar[str]
    own_path: ClassVar[str | None] = None
    schema: ClassVar[type[Schema]]
    writer: ClassVar[type[Writer]]
    # What is asked of the model: to answer a conversation, to count its tokens, to continue a
    # text, to embed texts, to rank them, to transcribe audio, or only to tokenize or to load.
    task: ClassVar[Task] = "chat"
    prompt_field: ClassVar[str] = "messages"
    limit_field: ClassVar[str] = "max_tokens"
    format_field: ClassVar[str] = "response_format"
    named_events: ClassVar[bool] = False
    stream_type: ClassVar[str] = "text/event-stream; charset=utf-8"
    keep_alive_comment: ClassVar[bytes] = sse.KEEP_ALIVE
    closing: ClassVar[bytes] = b""
    # Fields that another route would refuse, and that cannot change this one's answer.
    idle_fields: ClassVar[frozenset[str]] = frozenset()

    @property
    def path(self) -> str:
        return self.own_path or f"/v1/{self.route}"

    @property
    def generates(self) -> bool:
        return self.task in ("chat", "complete")

    def parse(self, data: bytes, notes: list[Message]) -> tuple[Json, int]:
        """The body, and how many characters of text it has."""
        return limits.parse(data, notes)

    def validate(self, body: Json, characters: int = 0) -> Call:
        body = {  # 40.0 is as whole a number as 40, in JSON
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in body.items()
            if (name, value) not in UNSET
        }
        own_names = set(self.schema.model_fields)
        for name, others in ((self.limit_field, LIMIT_NAMES), ("thinking_budget", BUDGET_NAMES)):
            for other in others:
                if name in own_names and other not in own_names and body.get(name) is None:
                    body[name] = body.pop(other, None)
        unread.refuse_meaningful(body, own_names | self.idle_fields, self.path)
        try:
            clean = self.schema.model_validate(body).model_dump(exclude_none=True, by_alias=True)
        except ValidationError as error:
            raise _name_the_field(error, body, self.schema) from None
        ignored = unread.check_nested(body, clean, self.path)
        self.check(clean)
        notes: list[Message] = []
        conversation = self.read(clean, notes)
        _check_conversation(conversation)
        notes += ignored
        return Call(self, clean, conversation, characters, list(dict.fromkeys(notes))[:MAX_NOTES])

    def check(self, body: Json) -> None:
        """Rules that span fields."""

    def read(self, body: Json, notes: list[Message]) -> Conversation:
        """Never raises for a body that any release has validated, since the log has those."""
        raise NotImplementedError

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


def _check_conversation(conversation: Conversation) -> None:
    options = conversation.options
    problem = check_template_variables(
        options.template_variables | {"enable_thinking": options.thinking}
    )
    if problem:
        raise BadRequest(about_field("chat_template_kwargs", problem), "chat_template_kwargs")
    if options.grammar and options.schema is not None:
        raise BadRequest(Message("Give a grammar or a JSON schema, but not both."), "grammar")
    if conversation.tool_choice == "required" and not conversation.described_tools:
        raise BadRequest(
            Message("tool_choice requires a call, but there is no tool."), "tool_choice"
        )
    chosen = conversation.chosen_tool
    if chosen and all(tool.name != chosen for tool in conversation.tools):
        raise not_among_tools(chosen)
    for turn in conversation.turns:
        if turn.role not in ("user", "tool") and turn.has_attachments:
            name = field_name(turn.attachments[0].path)
            raise BadRequest(
                Message("{field}: only a user's or a tool's message can have files.", field=name),
                name,
            )


def _name_the_field(error: ValidationError, body: Json, schema: type[BaseModel]) -> BadRequest:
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
    return BadRequest(complaint_about(name, complaint, schema, located(complaint)), name)
