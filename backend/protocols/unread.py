"""The fields that a request has and its protocol does not read: refused if they matter, else noted."""

import json
from collections.abc import Iterator
from typing import Any

from ..conversation.turns import Json
from ..errors import BadRequest
from ..wire.messages import Message

# A field that would change a request's meaning, with the values of it that ask for nothing. It is
# refused only on a route that does not read it.
CANNOT_HONOUR: dict[str, tuple[Any, ...]] = {
    # Several replies, or more than text.
    "n": (1,),
    "best_of": (1,),
    "use_beam_search": (False,),
    "audio": (),
    "modalities": (["text"],),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "echo": (False,),
    "dimensions": (),
    # Other samplers.
    "top_n_sigma": (0, -1),
    "typical_p": (1,),
    "top_a": (0,),
    "tfs_z": (1,),
    "p_less": (False,),
    "mirostat": (0,),
    "mirostat_mode": (0,),
    "options": ({},),
    "dynatemp_range": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "no_repeat_ngram_size": (0,),
    "repeat_last_n": (-1,),
    "repetition_context_size": (),
    "presence_context_size": (),
    "frequency_context_size": (),
    "bad_words": ([],),
    "allowed_token_ids": (),
    # Where a reply ends.
    "stop": ([],),
    "stop_sequences": ([],),
    "stop_token_ids": ([],),
    "include_stop_str_in_output": (False,),
    "min_tokens": (0,),
    "min_new_tokens": (0,),
    "ignore_eos": (False,),
    # A reply's form.
    "response_format": ({"type": "text"},),
    "structured_outputs": ({},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "output_config": ({},),
    "regex": (),
    "ebnf": (),
    "format": ("",),
    "thinking": (False, {"type": "disabled"}),
    "reasoning": (False, {"enabled": False}, {"effort": "none"}),
    "reasoning.exclude": (False,),
    "include_reasoning": (True,),
    # What the prompt is made of.
    "system": ("",),
    "instructions": ("",),
    "prompt": (),
    "suffix": ("",),
    "documents": ([],),
    "chat_template": (),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "truncation": ("disabled", "auto"),
    "truncate_prompt_tokens": (),
    "prompt_name": (),
    "relevant_spans": (),
    "rank_fields": ([], ["text"]),
    "tools": ([],),
    "functions": ([],),
    "function_call": ("none",),
    "messages.function_call": (),
    "messages.audio": (),
    "messages.images": ([],),
    # What only another server has.
    "adapter_path": (),
    "lora": ([],),
    "web_search_options": (),
    "moderation": (),
    "background": (False,),
    "conversation": (),
    "previous_response_id": (),
    "compaction": (),
    "mcp_servers": ([],),
    "container": (),
}
MESSAGE_FIELDS = {name.partition(".")[2] for name in CANNOT_HONOUR if name.startswith("messages.")}
MOST_LISTED = 30


def refuse_meaningful(body: Json, read: set[str], path: str) -> None:
    """`read` has the names of the route's own fields."""
    for name in [name for name in body if name not in read]:
        _refuse_unless_idle(name, name, body[name], path)
    messages = body.get("messages")
    refused_in_messages = {name for name in MESSAGE_FIELDS if f"messages.{name}" not in read}
    for index, message in enumerate(messages if isinstance(messages, list) else []):
        if isinstance(message, dict):
            for name in refused_in_messages & message.keys():
                place = f"messages[{index}].{name}"
                _refuse_unless_idle(f"messages.{name}", place, message[name], path)


def _refuse_unless_idle(name: str, place: str, value: Any, path: str) -> None:
    if value is not None and name in CANNOT_HONOUR and value not in CANNOT_HONOUR[name]:
        raise not_supported(place, json.dumps(value)[:60], path)


def not_supported(name: str, value: str, path: str) -> BadRequest:
    message = Message(
        "{name}={value} is not supported on {route}.", name=name, value=value, route=path
    )
    return BadRequest(message, name)


def check_nested(body: Json, validated: Json, path: str) -> list[Message]:
    """Refuses what validation has dropped from within a field. Returns a note of all that is idle."""
    names = []
    for name, value in _dropped(body, validated):
        if "." in name:
            _refuse_unless_idle(name, name, value, path)
        if name not in CANNOT_HONOUR:
            names.append(name[:60])
    if not names:
        return []
    return [Message("These fields have no effect here: {names}.", names=names[:MOST_LISTED])]


def _dropped(given: Json, kept: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in given.items():
        if value is not None and name not in kept:
            yield prefix + name, value
        elif isinstance(value, dict) and isinstance(kept[name], dict):
            yield from _dropped(value, kept[name], f"{prefix}{name}.")
