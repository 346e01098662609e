"""What a worker is really asked, and what the log says of that."""

from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_core import to_json

from .. import wire
from ..common import large_bodies
from ..conversation import chat_form
from ..conversation.turns import Conversation, Json
from ..errors import WorkerFailed
from ..protocols.base import Call
from ..settings.schema import ModelSettings
from ..supervisor.attached_worker import AttachedWorker
from ..supervisor.loop_worker import LoopWorker
from ..supervisor.server_worker import ServerWorker
from ..supervisor.worker import Worker
from ..wire.messages import Message
from . import (
    checks,
    forms,
    loop_request,
    output_limit,
    raw_prompts,
    sampling,
    server_request,
    thinking,
)
from .asked import Asked

# The parts of a body that are its content, and not a parameter.
UNLOGGED = (
    "model", "messages", "input", "prompt", "system", "instructions", "tools", "stream_options",
    "response_format", "text", "output_config", "grammar", "json_schema", "query", "documents",
    "instruction", "images", "format", "metadata", "suffix", "tokens",
)  # fmt: skip
MAX_LOGGED_BYTES = 32_000
TOOLS_UNSEEN = Message("The server's chat template lists no tools, so the model may not see them.")
TOOLS_LEFT_OUT = Message("The tools were left out, since this model has no known way to call one.")
FORMAT_BORROWED = Message(
    "No grammar is known for this model's own calls, so it wrote the required one as JSON."
)
NO_LOGITS_CACHED = Message("All of its prompt was computed, since the cache keeps no logprobs.")


@dataclass
class EngineRequest:
    call: Call
    # The key whose caches it may use. "" is the console's own, or none.
    key_id: str
    # For the log: the values that it runs with, and what was changed on the way.
    used: Json
    notes: list[Message] = field(default_factory=list)
    # Nobody has limited the reply's length.
    is_open_ended: bool = False
    # As it is sent: to the step loop under this id, or to a server's route.
    data: bytes = b""
    id: int = 0
    route: str = ""
    asked: Asked | None = None


async def prepare(
    call: Call,
    conversation: Conversation,
    worker: Worker,
    settings: ModelSettings,
    render_only: bool = False,
    key_id: str = "",
) -> EngineRequest:
    """`conversation` is the call's own, with its attachments resolved."""
    dialect = worker.dialect.for_reply_to(conversation)
    is_optional = conversation.tool_choice == "auto" and conversation.tools
    leaves_tools_out = dialect.lacks_call_format and is_optional
    if leaves_tools_out:
        conversation = replace(conversation, tools=[])
    grammars = await forms.grammars_for(call, conversation, worker, settings, key_id)
    call_forms = (
        None if render_only else await forms.call_forms_for(call, conversation, worker, key_id)
    )

    def build() -> EngineRequest:
        checks.check_worker(call, worker)
        raw_prompts.check(call, worker.launch)
        used = {name: value for name, value in call.body.items() if name not in UNLOGGED}
        request = EngineRequest(call, key_id, used)
        asked = Asked(call, conversation, dialect, grammars, render_only, call_forms)
        request.asked = asked
        if call.protocol.generates or call.protocol.task == "count":
            _decide(request, asked, worker, settings)
        if leaves_tools_out:
            asked.notes.append(TOOLS_LEFT_OUT)
        if dialect is not worker.dialect:
            asked.notes.append(FORMAT_BORROWED)
        if forms.leaves_strict_to_engine(call, conversation, dialect):
            asked.notes.append(forms.STRICT_UNENFORCED)
        if isinstance(worker, AttachedWorker) and worker.drops_tools and conversation.tools:
            asked.notes.append(TOOLS_UNSEEN)
        if isinstance(worker, LoopWorker):
            request.id = next(worker.request_ids)
            line = wire.encode(loop_request.build(asked, request.id, key_id))
            request.data = f"{line}\n".encode()
        elif isinstance(worker, ServerWorker | AttachedWorker):
            request.route, body = server_request.build(asked, worker.launch.engine)
            request.data = to_json(body | {"model": worker.served_name})
        request.notes += asked.notes
        if call.size > MAX_LOGGED_BYTES:
            _leave_out_large_values(request)
        return request

    return await large_bodies.run(call.size, build)


async def resumed(
    request: EngineRequest, worker: Worker, written: list[int], **changes: Any
) -> EngineRequest:
    """The same request, with the same seed, to go on after these tokens. `changes` are to its `Generate`."""
    if not isinstance(worker, LoopWorker):
        raise WorkerFailed(
            Message("Its model was loaded again on an engine that cannot continue a reply.")
        )
    request_id = next(worker.request_ids)

    def build() -> EngineRequest:
        generate = wire.decode(request.data)
        line = wire.encode(replace(generate, id=request_id, written=written, **changes))
        return replace(request, id=request_id, data=f"{line}\n".encode())

    return await large_bodies.run(len(request.data), build)


def _leave_out_large_values(request: EngineRequest) -> None:
    """Every list of requests reads the parameters. The stored body still has these."""
    for name, value in list(request.used.items()):
        if len(to_json(value)) > MAX_LOGGED_BYTES:
            del request.used[name]
            request.notes.append(
                Message("{name} was used, but is too large to list as a parameter.", name=name)
            )


def _decide(request: EngineRequest, asked: Asked, worker: Worker, settings: ModelSettings) -> None:
    """Fill in what the request leaves to the model's settings."""
    protocol = asked.call.protocol
    conversation = asked.conversation
    options = conversation.options
    used = request.used
    decided = asked.thinking = thinking.decide(conversation, worker.dialect, settings)
    is_chat = protocol.task != "complete"
    thinks = decided.is_expected and is_chat
    asked.sampling = sampling.complete(options.sampling, worker.launch.model, settings, thinks)
    asked.max_tokens = settings.max_tokens if options.max_tokens is None else options.max_tokens
    if asked.max_tokens is None:
        request.is_open_ended = True
        asked.max_tokens = output_limit.default(worker.launch) or None
    if protocol.task != "count":
        used |= asked.sampling
        if asked.max_tokens is not None:
            used[protocol.limit_field] = asked.max_tokens
    if is_chat:
        used |= decided.logged()
    if conversation.scores_prompt:
        asked.notes.append(NO_LOGITS_CACHED)
    if conversation.suffix:
        used["fill_in_the_middle"] = True
    if conversation.continues:
        used["continue_reply"] = True
    if options.grammar:
        used["format"] = "grammar"
    elif options.schema is not None:
        used["format"] = chat_form.response_format(options.schema)["type"]
