"""Render a conversation with the model's chat template."""

import functools
import json
from dataclasses import dataclass
from typing import Any

from mlx_vlm import prompt_utils

from ... import wire
from ...wire.messages import Message
from ...wire.texts import shared_length
from ..patches import tool_order
from .model import Model
from .refusals import unusable

QUESTION = {"role": "user", "content": "Q"}
ANSWER = {"role": "assistant", "content": "A"}
# These models have no template, and are given the last message alone.
LAST_MESSAGE_ONLY = ("paligemma", "florence2", "falcon_ocr")
KEPT_OPENINGS = 64


@dataclass(frozen=True)
class Rendered:
    text: str
    opens_reasoning: bool = False
    # Its end that the next prompt will not repeat. Qwen3.5's template, for one, ends a prompt with
    # the opening of a think block, and leaves that out when the reply has become history.
    passing_text: str = ""


class Template:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._reply_opening = functools.lru_cache(KEPT_OPENINGS)(self._find_reply_opening)
        tool_order.install()

    def render(self, chat: wire.Chat, finds_passing_text: bool) -> Rendered:
        try:
            text = self._apply(self._messages(chat), chat.variables, chat.opens_reply)
        except Exception as error:  # a template is the model's own code, and raises what it likes
            refusal = Message("The model's chat template rejected this: {error}", error=error)
            raise unusable(refusal) from error
        if not chat.opens_reply:
            return Rendered(text)
        lasting = len(text)
        opening = self._reply_opening(chat.variables) if finds_passing_text else ""
        if opening:
            lasting -= shared_length(text[-len(opening) :][::-1], opening[::-1])
        if not _opens_reasoning(text, chat):
            text += chat.opens_reasoning
        elif chat.begins_answer:
            text += chat.reasoning.close
        text += chat.begins_answer
        return Rendered(text, _opens_reasoning(text, chat), text[lasting:])

    def _messages(self, chat: wire.Chat) -> list[Any]:
        """In the form that the engine knows for this architecture."""
        model = self._model
        messages: list[Any] = prompt_utils.apply_chat_template(
            model.processor,
            model.config,
            [_message(turn) for turn in chat.turns],
            return_messages=True,
            num_images=len(images_of(chat)),
        )
        if chat.arguments_as_text:  # the engine has parsed them, into copies of the messages
            for message in messages:
                for call in message.get("tool_calls", []) if isinstance(message, dict) else []:
                    function = call["function"]
                    function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return messages

    def _apply(self, messages: list[Any], variables: str, opens_reply: bool = True) -> str:
        model = self._model
        if model.config.model_type in LAST_MESSAGE_ONLY:
            return str(messages[-1])
        options = {"tools": None} | json.loads(variables)
        return str(
            prompt_utils.get_chat_template(model.processor, messages, opens_reply, **options)
        )

    def _find_reply_opening(self, variables: str) -> str:
        try:
            prompt = self._apply([QUESTION], variables)
            later = self._apply([QUESTION, ANSWER, QUESTION], variables)
        except Exception:  # a template that insists on other turns is taken to repeat its prompts
            return ""
        return prompt[shared_length(prompt, later) :]


def images_of(chat: wire.Chat) -> list[str]:
    lists = [turn.content for turn in chat.turns if isinstance(turn.content, list)]
    return [part.url for parts in lists for part in parts if isinstance(part, wire.Image)]


def _opens_reasoning(text: str, chat: wire.Chat) -> bool:
    return text[-100:].rstrip().endswith(chat.reasoning.open)


def _message(turn: wire.Turn) -> dict[str, Any]:
    message: dict[str, Any] = {"role": turn.role, "content": turn.content}
    if isinstance(turn.content, list):
        message["content"] = [_part(part) for part in turn.content if part]
    if turn.calls:
        message["tool_calls"] = [_call(call) for call in turn.calls]
    if turn.call_id:
        message["tool_call_id"] = turn.call_id
    if turn.name:
        message["name"] = turn.name
    if turn.reasoning:
        message["reasoning_content"] = message["reasoning"] = turn.reasoning
    return message


def _part(part: str | wire.Image) -> dict[str, str]:
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}


def _call(call: wire.ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
