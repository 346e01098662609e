"""What is wrong with a request or a setting. Pydantic finds it, and the words are ours."""

import functools
import json
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from ..wire.messages import Message
from . import allowed
from .allowed import Schema

# Transformers takes these as its own arguments, and never passes them to a chat template.
RESERVED_VARIABLES = (
    "self", "processor", "messages", "conversation", "conversations", "tools", "chat_template",
    "tokenize", "add_generation_prompt", "continue_final_message", "padding", "truncation",
    "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask",
    "tokenizer_kwargs", "processor_kwargs", "load_audio_from_video",
)  # fmt: skip
HAS_NUL = Message("it has a NUL character, which is not text.")
LONGEST_QUOTE = 60
# By the first word of a complaint's type, the JSON type that was wanted.
WANTED_TYPES = {
    "int": "integer", "float": "number", "finite": "number", "greater": "number", "less": "number",
    "bool": "boolean", "string": "string", "list": "array", "tuple": "array", "too": "array",
    "dict": "object", "model": "object",
}  # fmt: skip
# A complaint's context, as the keywords of a JSON schema.
KEYWORDS = {
    "ge": ["minimum"],
    "gt": ["exclusiveMinimum"],
    "le": ["maximum"],
    "lt": ["exclusiveMaximum"],
    "min_length": ["minLength", "minItems"],
    "max_length": ["maxLength", "maxItems"],
    "pattern": ["pattern"],
}


def has_nul(value: Any) -> bool:
    """In any key or text of a JSON value."""
    if isinstance(value, dict):
        return any(map(has_nul, value)) or any(map(has_nul, value.values()))
    if isinstance(value, list):
        return any(map(has_nul, value))
    return isinstance(value, str) and "\0" in value


def check_template_variables(variables: dict[str, Any]) -> Message | None:
    """What is wrong with them, if anything."""
    for name in variables:
        if name in RESERVED_VARIABLES:
            return Message("'{name}' is not a variable that a template can be given.", name=name)
    if not isinstance(variables.get("enable_thinking"), bool | None):
        return Message("enable_thinking must be true or false.")
    return None


def must_be(name: str, expected: Message, given: Any) -> Message:
    """A list or an object is not quoted, since it may be of any size."""
    if isinstance(given, str):
        shown = f"'{_shortened(given)}'"
    elif isinstance(given, float) or (isinstance(given, int) and abs(given) < 10**LONGEST_QUOTE):
        shown = json.dumps(given)
    else:
        return Message("{name} must be {expected}.", name=name, expected=expected)
    return Message(
        "{name} must be {expected}, not {given}.", name=name, expected=expected, given=shown
    )


def _shortened(text: str) -> str:
    start = text[:LONGEST_QUOTE].encode(errors="replace").decode()
    return f"{start}…" if len(text) > LONGEST_QUOTE else start


def complaint_about(
    name: str,
    complaint: ErrorDetails,
    model: type[BaseModel] | None = None,
    path: Sequence[str | int] = (),
) -> Message:
    """A complaint has only the bound that was crossed. The field at `path` in `model` has all.

    The value is not quoted, since the log keeps errors even where it keeps no prompts.
    """
    context = complaint.get("ctx", {})
    match complaint["type"]:
        case "missing":
            return Message("{field} is required.", field=name)
        case "string_unicode":
            return not_unicode(name)
        case "union_tag_not_found":
            return Message("{field} must be a JSON object that has a type.", field=name)
        case "union_tag_invalid":
            return Message(
                "{field}: the type '{given}' is not supported; use {expected}.",
                field=name,
                given=_shortened(context["tag"]),
                expected=context["expected_tags"],
            )
    members = (_declared(model, path) if model else []) or _wanted_by(complaint)
    if not members:
        return Message("{field} has a value that it cannot take.", field=name)
    return Message("{name} must be {expected}.", name=name, expected=allowed.in_words(members))


def not_unicode(name: str) -> Message:
    return Message("{field} has half of a surrogate pair, which is not text.", field=name)


@functools.cache
def schema_of(model: type[BaseModel]) -> Schema:
    return model.model_json_schema()


def _declared(model: type[BaseModel], path: Sequence[str | int]) -> list[Schema]:
    """What the field may be. Nothing where the members of a union around it disagree."""
    root = schema_of(model)
    fields = [root]
    for step in path:
        holders = [one for field in fields for one in allowed.alternatives(field, root)]
        fields = [field for holder in holders if (field := _inside(holder, step))]
    declarations = [allowed.alternatives(field, root) for field in fields]
    declarations = [members for members in declarations if members]
    if len({allowed.in_words(members) for members in declarations}) != 1:
        return []
    return declarations[0]


def _inside(holder: Schema, step: str | int) -> Schema | None:
    if isinstance(step, int):
        return holder.get("items")
    field = holder.get("properties", {}).get(step) or holder.get("additionalProperties")
    return field if isinstance(field, dict) else None


def _wanted_by(complaint: ErrorDetails) -> list[Schema]:
    """As much of the field's schema as the complaint itself tells."""
    context = complaint.get("ctx", {})
    if complaint["type"] == "literal_error":
        choices = context["expected"].replace(" or ", ", ").split(", ")
        return [{"enum": [choice.strip("'") for choice in choices]}]
    wanted = WANTED_TYPES.get(complaint["type"].partition("_")[0])
    if wanted is None:
        return []
    limits = {word: value for key, value in context.items() for word in KEYWORDS.get(key, [])}
    return [{"type": wanted} | limits]
