"""A request in the form that the step loop takes."""

import json
from dataclasses import replace

from .. import wire
from ..conversation import chat_form, constraint
from ..conversation.turns import Image, Json, Turn
from ..protocols.embeddings import inputs_of
from ..protocols.rerank import documents_of
from .asked import Asked


def build(asked: Asked, request_id: int, key_id: str) -> wire.Request:
    body = asked.call.body
    task = asked.call.protocol.task
    if task == "embed":
        return wire.Embed(request_id, key_id, inputs_of(body), body.get("truncate", True))
    if task == "rank":
        shown = asked.dialect.quoting.text if asked.dialect.quoting else str
        documents = [shown(document) for document in documents_of(body)]
        instruction = body.get("instruction", "")
        instruction = shown(instruction) if instruction.strip() else None
        query, most_tokens = shown(body["query"]), body.get("max_tokens_per_doc")
        return wire.Rerank(request_id, key_id, query, documents, instruction, most_tokens)
    conversation = asked.conversation
    if asked.call.protocol.route == "detokenize":
        return wire.Detokenize(request_id, key_id, conversation.prompt_ids or [])
    prompt = _without_template(asked) if task in ("complete", "tokenize") else chat(asked)
    if asked.call.protocol.route == "tokenize":
        return _tokenize(request_id, key_id, prompt, body)
    return wire.Generate(
        request_id,
        key_id,
        conversation.prompt_ids or prompt,
        asked.max_tokens or 0,
        wire.Sampling(**asked.sampling),
        asked.grammars,
        render_only=asked.render_only or task == "count",
        call_forms=asked.call_forms,
        scores_prompt=conversation.scores_prompt,
    )


def _without_template(asked: Asked) -> str | wire.Infill:
    """A client may write control tokens in a plain prompt. Around a middle there is only code."""
    conversation = asked.conversation
    text = conversation.turns[0].text
    if not conversation.suffix:
        return text
    shown = asked.dialect.quoting.text if asked.dialect.quoting else str
    return wire.Infill(shown(text), shown(conversation.suffix))


def _tokenize(
    request_id: int, key_id: str, prompt: wire.Chat | wire.Infill | str, body: Json
) -> wire.Tokenize:
    if isinstance(prompt, wire.Chat) and not body.get("continue_final_message"):
        prompt = replace(prompt, opens_reply=body.get("add_generation_prompt", True))
    adds_special_tokens = body.get("add_special_tokens", True)
    names_tokens = body.get("return_token_strs", False)
    return wire.Tokenize(request_id, key_id, prompt, adds_special_tokens, names_tokens)


def chat(asked: Asked) -> wire.Chat:
    conversation = asked.conversation
    dialect = asked.dialect
    markers = dialect.family.reasoning
    shown = dialect.quoting.apply(conversation, markers) if dialect.quoting else conversation
    begins_answer = ""
    if conversation.continues:
        *earlier, begun = shown.turns
        shown = replace(shown, turns=earlier)
        begins_answer = markers.answer_headers[0] + begun.text
    fitted = asked.fitted(shown)
    variables = _variables(asked)
    if fitted.tools:
        variables["tools"] = [chat_form.tool(tool) for tool in fitted.tools]
    closings = constraint.reasoning_closings(conversation, markers, is_free=not asked.grammars)
    return wire.Chat(
        [_turn(turn) for turn in fitted.turns],
        wire.ReasoningMarkers(markers.open, markers.close, markers.in_channels, closings),
        variables=json.dumps(variables),
        arguments_as_text=dialect.rules.arguments_as_text,
        opens_reasoning=markers.open + markers.after_open if asked.thinking.forced else "",
        begins_answer=begins_answer,
        thinking_budget=asked.thinking.budget,
        engine_reads_reply=not dialect.raw,
    )


def _variables(asked: Asked) -> Json:
    """With the other names under which templates read them."""
    decided = asked.thinking
    variables: Json = {}
    if decided.enabled is not None:
        variables["enable_thinking"] = variables["reasoning"] = decided.enabled
    if isinstance(effort := decided.variables.get("reasoning_effort"), str):
        variables["reasoning_strength"] = effort
    if decided.budget is not None:
        variables["thinking_budget"] = decided.budget
    return variables | decided.variables


def _turn(turn: Turn) -> wire.Turn:
    content: str | list[str | wire.Image] = turn.text
    if turn.has_attachments:  # documents are texts by now
        content = [
            wire.Image(one.url) if isinstance(one, Image) else str(one) for one in turn.parts
        ]
    calls = [wire.ToolCall(call.id, call.name, call.arguments) for call in turn.calls]
    return wire.Turn(turn.role, content, turn.reasoning, calls, turn.call_id, turn.name)
