"""What a worker is really asked: the request, checked against the model and given its defaults."""

import secrets
from dataclasses import dataclass
from typing import Any

from ..catalog.checkpoint import Model
from ..errors import BadRequest, ContextExceeded
from ..messages import Message
from ..settings.schema import ModelSettings
from ..supervisor.worker import Worker
from ..worker.wire import RequestOptions
from .protocols.base import Call, Json

# No tokenizer packs more text than this into a token, on average. Far longer prompts are
# refused by their size, since tokenizing them takes minutes and gigabytes.
MOST_CHARACTERS_PER_TOKEN = 24
ALWAYS_TOKENIZED = 1_000_000
# The engine derives its random keys from 32 bits.
SEED_RANGE = 2**31
THINKING_FIELDS = ("thinking", "reasoning", "reasoning_effort")
UNLOGGED = (
    "model", "messages", "input", "prompt", "system", "instructions", "tools", "stream_options",
    "context_management",
)  # fmt: skip


@dataclass(frozen=True)
class Prepared:
    body: Json
    options: RequestOptions

    def used(self) -> Json:
        """For the log. A schema is named, not copied: it is part of the body."""
        used = {name: value for name, value in self.body.items() if name not in UNLOGGED}
        for name in ("response_format", "text", "output_config"):
            shape = used.pop(name, None)
            if shape:
                used["format"] = shape.get("format", shape).get("type", "text")
        if self.options.continue_reply:
            used["continue_reply"] = True
        if self.options.force_thinking:
            used["force_thinking"] = True
        return used


def check_model(call: Call, model: Model, settings: ModelSettings) -> None:
    """What can be refused without loading the model."""
    route = call.protocol.route
    if (route == "embeddings") != (model.kind == "embedding") and not model.problem:
        raise BadRequest(
            Message(
                "{model} is a model of the kind '{kind}', which /v1/{route} cannot use.",
                model=model.id,
                kind=Message.term(str(model.kind)),
                route=route,
            ),
            "model",
        )
    images = call.images() if model.kind == "text" else []
    if images:
        raise BadRequest(
            Message(
                "{field}: {model} is a text model, and cannot read an image.",
                field=images[0].field,
                model=model.id,
            ),
            images[0].field,
        )
    limit = settings.context_length or model.context_length
    fewest_tokens = call.characters // MOST_CHARACTERS_PER_TOKEN
    if (
        call.protocol.generates
        and limit
        and call.characters > ALWAYS_TOKENIZED
        and fewest_tokens > limit
    ):
        raise ContextExceeded(fewest_tokens, limit, call.protocol.prompt_field, estimated=True)
    vocabulary = model.text_value("vocab_size") or 0
    if vocabulary and call.body.get("top_k", 0) >= vocabulary:
        raise BadRequest(
            Message(
                "top_k must be below the model's vocabulary of {vocabulary} tokens.",
                vocabulary=vocabulary,
            ),
            "top_k",
        )
    for token in call.body.get("logit_bias", {}):
        if not (
            token.isascii() and token.isdigit() and len(token) < 10 and int(token) < vocabulary
        ):
            raise BadRequest(
                Message(
                    "logit_bias: '{token}' is not a token id of this model, which has {vocabulary}.",
                    token=token[:20],
                    vocabulary=vocabulary,
                ),
                "logit_bias",
            )


def prepare(call: Call, worker: Worker, settings: ModelSettings) -> Prepared:
    _check_worker(call, worker)
    body = dict(call.body)
    continues = call.protocol.continues_reply(body)
    if not call.protocol.generates:
        return Prepared(body, RequestOptions(continue_reply=continues))
    body.setdefault(call.protocol.limit_field, settings.max_tokens)
    _set_sampling(body, worker.launch.model, settings)
    forced = False
    if continues:
        body["enable_thinking"] = False  # the answer has begun
    elif call.protocol.route != "completions":
        _set_thinking(body, settings)
        forced = settings.thinking == "forced" and _thinks(body)
    if worker.launch.engine.kind != "command" and call.protocol.route == "chat/completions":
        body["context_management"] = []  # or the engine summarises a long chat
    options = RequestOptions(continue_reply=continues, force_thinking=forced)
    return Prepared(body | {"stream": True}, options)


def _set_sampling(body: Json, model: Model, settings: ModelSettings) -> None:
    for name, value in _sampling_defaults(model, settings).items():
        body.setdefault(name, value)
    if body.get("top_k") == -1:
        body["top_k"] = 0
    if body.get("top_p") == 0:  # the likeliest token alone; the engine would keep them all
        body["temperature"], body["top_p"] = 0, 1
    if "seed" in body:
        body["seed"] %= 2 * SEED_RANGE
    elif body["temperature"] > 0:
        body["seed"] = secrets.randbelow(SEED_RANGE)


def _set_thinking(body: Json, settings: ModelSettings) -> None:
    if settings.thinking != "off" and not any(body.get(name) for name in THINKING_FIELDS):
        body.setdefault("enable_thinking", True)
    has_own_budget = "budget_tokens" in body.get("thinking", {})
    if settings.thinking_budget is not None and _thinks(body) and not has_own_budget:
        body.setdefault("thinking_budget", settings.thinking_budget)


def _thinks(body: Json) -> bool:
    if "enable_thinking" in body:
        return bool(body["enable_thinking"])
    effort = body.get("reasoning_effort") or body.get("reasoning", {}).get("effort") or "none"
    return effort != "none" or body.get("thinking", {}).get("type", "disabled") != "disabled"


def _sampling_defaults(model: Model, settings: ModelSettings) -> dict[str, Any]:
    defaults: dict[str, Any] = {"temperature": 0}
    if model.generation.get("do_sample") is not False:
        for name in ("temperature", "top_p", "top_k"):
            if isinstance(model.generation.get(name), int | float):
                defaults[name] = model.generation[name]
    for name in ("temperature", "top_p", "top_k", "repetition_penalty"):
        if getattr(settings, name) is not None:
            defaults[name] = getattr(settings, name)
    if defaults.get("top_k", 0) >= (model.text_value("vocab_size") or SEED_RANGE):
        defaults["top_k"] = 0  # the same thing, in the form that the engine takes
    return defaults


def _check_worker(call: Call, worker: Worker) -> None:
    launch = worker.launch
    uncorrected = not launch.corrections and launch.engine.kind != "command"
    if uncorrected and call.protocol.continues_reply(call.body):
        raise BadRequest(
            Message(
                "messages: the engine '{engine}' cannot continue an assistant's message.",
                engine=launch.engine.name,
            ),
            "messages",
        )
    if uncorrected and call.body.get("min_p"):
        raise BadRequest(
            Message(
                "min_p cannot be used on the engine '{engine}', which may ignore it.",
                engine=launch.engine.name,
            ),
            "min_p",
        )
    wants_tools = call.body.get("tools") and call.tool_choice != "none"
    tool_format = worker.report.facts.tools
    if wants_tools and tool_format and tool_format.parser is None:
        raise BadRequest(
            Message(
                "tools cannot be used with {model}: its chat template has no tool-call "
                "format that the engine can parse.",
                model=worker.launch.model.id,
            ),
            "tools",
        )
