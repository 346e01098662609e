"""The grammars for a reply that must have a form, built without holding up the console."""

import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import replace

import cachetools
import xxhash
from pydantic_core import to_json

from .. import wire
from ..bounded.work import Work
from ..common import large_bodies
from ..common.units import MB
from ..conversation import constraint, schema_trial
from ..conversation.calls.grammar import OverBudget
from ..conversation.dialect import Dialect
from ..conversation.families.family import PLAIN
from ..conversation.turns import Conversation, Json
from ..errors import BadRequest, about_field
from ..portable.bounds import Bounds, Exceeded
from ..protocols.base import Call
from ..settings.schema import ModelSettings
from ..supervisor.worker import Worker
from ..wire.messages import Message
from . import thinking

# In the units of a `Budget`. Forty usual tools take less, and so need no child process.
WORK_IN_CONSOLE = 300_000
BOUNDS = Bounds(seconds=3, bytes=500 * MB)
BUILD = Work(constraint.grammars_for, BOUNDS)
BUILD_FOR_CALLS = Work(constraint.call_forms_for, BOUNDS)
TRY = Work(schema_trial.compile_once, BOUNDS)

STRICT_UNENFORCED = Message(
    "Whether a strict tool's schema is enforced is up to the engine. Each call is checked afterwards."
)

_harmless: cachetools.LRUCache[Hashable, bool] = cachetools.LRUCache(1000)


async def grammars_for(
    call: Call, conversation: Conversation, worker: Worker, settings: ModelSettings, key_id: str
) -> list[wire.Grammar]:
    """Empty if the reply is free, or if a server builds the grammar itself."""
    if not constraint.has_form(conversation):
        return []
    schema = conversation.options.schema
    with _refusing(call):
        if worker.launch.runs_loop:
            dialect = worker.dialect.for_reply_to(conversation)
            return await _build(call, conversation, dialect, settings, key_id)
        if schema is not None and not worker.launch.engine.is_foreign:
            await _try(call, schema, key_id)
        return []


async def call_forms_for(
    call: Call, conversation: Conversation, worker: Worker, key_id: str
) -> wire.CallForms | None:
    """None if the reply can open no call, has a grammar throughout, or is not ours to read."""
    has_tools = call.protocol.generates and bool(conversation.callable_tools)
    if not (has_tools and _holds_calls(worker.dialect)) or constraint.has_form(conversation):
        return None
    family = worker.dialect.family
    with _refusing(call):
        with contextlib.suppress(OverBudget):
            return await large_bodies.run(
                call.size, lambda: constraint.call_forms_for(conversation, family, WORK_IN_CONSOLE)
            )
        return await BUILD_FOR_CALLS.run(key_id, replace(conversation, turns=[]), family)


def _holds_calls(dialect: Dialect) -> bool:
    return dialect.raw and bool(dialect.family.calls)


def leaves_strict_to_engine(call: Call, conversation: Conversation, dialect: Dialect) -> bool:
    is_strict = any(tool.strict for tool in conversation.callable_tools)
    return is_strict and call.protocol.generates and not _holds_calls(dialect)


def field_of(call: Call) -> str:
    """The field of the request that asks for the form."""
    if call.conversation.tool_choice == "required" or not constraint.has_form(call.conversation):
        return "tools"
    given = [name for name in ("grammar", "json_schema") if name in call.body]
    return given[0] if given else call.protocol.format_field


@contextlib.contextmanager
def _refusing(call: Call) -> Iterator[None]:
    """A form that cannot be built is refused by the name of its field."""
    try:
        yield
    except Exceeded as error:
        raise _refusal(call, error.reason) from None
    except BadRequest as error:
        raise _refusal(call, error.message) from None


def _refusal(call: Call, reason: Message) -> BadRequest:
    field = field_of(call)
    problem = Message("It cannot be enforced: {error}", error=reason)
    return BadRequest(about_field(field, problem), field)


async def _build(
    call: Call, conversation: Conversation, dialect: Dialect, settings: ModelSettings, key_id: str
) -> list[wire.Grammar]:
    if call.protocol.task == "complete":
        family = PLAIN
        thinks = False
    else:
        family = dialect.family
        thinks = thinking.decide(conversation, dialect, settings).is_expected
    try:
        return await large_bodies.run(
            call.size,
            lambda: constraint.grammars_for(conversation, family, thinks, WORK_IN_CONSOLE),
        )
    except OverBudget:
        return await BUILD.run(key_id, replace(conversation, turns=[]), family, thinks)


async def _try(call: Call, schema: Json, key_id: str) -> None:
    """mlx-vlm's own server compiles a schema in its own process, and would end with it."""
    text = await large_bodies.run(call.size, lambda: to_json(schema))
    name = key_id, xxhash.xxh3_128_digest(text)
    if name not in _harmless:
        await TRY.run(key_id, text)
        _harmless[name] = True
