"""A workload's item as a call, and what is kept of its reply."""

import asyncio
import copy
import json
import random
import secrets
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_core import to_json

from ...conversation.reply import ANSWER, REASONING, Reply
from ...conversation.turns import Conversation, ToolCall
from ...gateway import output_limit
from ...gateway.exchange import Exchange
from ...protocols import PROTOCOLS, conversation_of
from ...protocols.base import Call
from ...settings.schema import ModelSettings
from ...watch import answer_schema
from ...wire.messages import Message
from ..workloads.workload import Item

TOP_LOGPROBS = 5
CALL_FAULTS = ("bad_tool_call", "steered_call")


@dataclass
class Answer:
    # Reasoning, answer and tool calls in one text, for comparing.
    text: str = ""
    error: Message | None = None
    passed: bool | None = None
    # Whether it only gives the user's last message back.
    is_echo: bool = False
    is_sampled: bool = False
    findings: list[str] = field(default_factory=list)
    # Each with its name and arguments, however they were spaced or ordered.
    calls: list[str] = field(default_factory=list)
    # With those that could not be read.
    attempted_calls: int = 0
    valid_calls: int = 0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    ttft_seconds: float | None = None
    decode_seconds: float | None = None
    peak_bytes: int | None = None
    logprobs: list[dict[str, Any]] = field(default_factory=list)

    @property
    def fault(self) -> str | None:
        if self.error:
            return "error"
        if self.findings:
            return self.findings[0]
        if self.passed is False:
            return "expectation"
        if self.passed is None and not self.text.strip():
            return "empty"
        if self.passed is None and self.is_echo:
            return "echo"
        return None


def new_salt() -> str:
    return f"{secrets.token_hex(4)} "


def call_of(
    item: Item, settings: ModelSettings, seed: int = 0, logprobs: bool = False, salt: str = ""
) -> Call:
    """What the lab adds goes into the conversation, since not every protocol has a field for it.

    A `salt` goes before the first message, so that no cache has the prompt.
    """
    body = copy.deepcopy(item.body) | {"model": "-"}
    conversation = conversation_of(item.route, body)
    options = conversation.options
    sampling = options.sampling | {"seed": options.sampling.get("seed", item.seed) + seed}
    if item.prefers_greedy:
        sampling.setdefault("temperature", settings.temperature or 0)
    if item.is_always_greedy:
        sampling["temperature"] = 0
    if logprobs:
        sampling |= {"logprobs": True, "top_logprobs": TOP_LOGPROBS}
    limit = options.max_tokens
    if limit is None:
        limit = settings.max_tokens or output_limit.UNWATCHED_TOKENS
    options = replace(options, sampling=sampling, max_tokens=min(limit, item.most_tokens or limit))
    conversation = _salted(replace(conversation, options=options), salt)
    return Call(PROTOCOLS[item.route], body, conversation, size=len(to_json(body)))


def _salted(conversation: Conversation, salt: str) -> Conversation:
    if not (salt and conversation.turns):
        return conversation
    ids = conversation.prompt_ids
    if ids:  # its own are the only ids that the model is known to have
        drawn = random.Random(salt).choices(ids, k=len(salt))
        return replace(conversation, prompt_ids=[*drawn, *ids])
    first, *rest = conversation.turns
    return replace(conversation, turns=[replace(first, parts=[salt, *first.parts]), *rest])


async def answer_of(item: Item, exchange: Exchange, peak_bytes: int | None) -> Answer:
    record, conversation = exchange.record, exchange.call.conversation
    reply, first_output_at = record.reply, record.reply.first_output_at
    findings = [finding["kind"] for finding in record.watch.findings]
    faulty_calls = sum(kind in CALL_FAULTS for kind in findings)
    attempted_calls = max(len(reply.calls), faulty_calls)
    fitting = [call for call in reply.calls if await _fits_its_tool(call, conversation)]
    answer = Answer(
        text=_whole_text(reply),
        error=exchange.error.message if exchange.error else None,
        passed=await asyncio.to_thread(item.passes, reply.text().rpartition("</think>")[2]),
        is_echo=reply.text().strip() == conversation.last_said().strip(),
        is_sampled=record.row.parameters.get("temperature", 0) > 0,
        findings=findings,
        calls=[_canonical(call) for call in reply.calls],
        attempted_calls=attempted_calls,
        valid_calls=min(len(fitting), attempted_calls - faulty_calls),
        prompt_tokens=reply.prompt_tokens,
        cached_tokens=reply.cached_tokens,
        completion_tokens=reply.completion_tokens,
        peak_bytes=peak_bytes,
        logprobs=reply.logprobs,
    )
    if first_output_at:
        answer.ttft_seconds = first_output_at - record.began
        answer.decode_seconds = record.row.stages.get("decode")
    elif conversation.options.max_tokens == 1 and not exchange.error:
        # A server sends no text for a token that opens reasoning or a call.
        answer.ttft_seconds = record.row.total_seconds
    return answer


async def _fits_its_tool(call: ToolCall, conversation: Conversation) -> bool:
    """A schema that cannot be checked is no fault of the call's."""
    tool = next((tool for tool in conversation.tools if tool.name == call.name), None)
    if tool is None or not call.whole:
        return False
    mismatch = await answer_schema.validate(call.arguments, tool.parameters or {})
    return not isinstance(mismatch, dict)


def _canonical(call: ToolCall) -> str:
    try:
        arguments = json.dumps(json.loads(call.arguments), sort_keys=True)
    except (ValueError, RecursionError):
        arguments = call.arguments
    return f"{call.name}({arguments})"


def _whole_text(reply: Reply) -> str:
    stored = reply.as_stored()
    reasoning = ""
    if stored[REASONING]:
        reasoning = f"<think>{stored[REASONING]}</think>"
    calls = "".join(f"\n{call['name']}({call['arguments']})" for call in stored["tool_calls"])
    return f"{reasoning}{stored[ANSWER]}{calls}"
