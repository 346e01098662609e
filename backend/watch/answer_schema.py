"""Check a finished answer against its whole JSON schema, of which decoding enforces only a part."""

import asyncio
import json
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import regex

from ..conversation.reply import ANSWER, Reply
from ..conversation.turns import Conversation, Json
from ..messages import Message
from .reply_watch import Finding, ReplyWatch

# A client's pattern can take for ever on some texts.
PATTERN_SECONDS = 1
SAMPLE_CHARACTERS = 200


async def check(conversation: Conversation, reply: Reply, watch: ReplyWatch) -> None:
    """The watch gets a finding if the answer fails, and the reply a note if it cannot be checked."""
    schema = conversation.options.schema
    if schema is None or reply.finish_reason != "stop" or conversation.continues:
        return
    result = await asyncio.to_thread(_validate, reply.text(), schema)
    if isinstance(result, Message):
        reply.notes.append(result)
    else:
        watch.notice(result)


def _validate(answer: str, schema: Json) -> Finding | Message | None:
    import jsonschema  # on first use: most consoles never see a schema
    import referencing

    try:
        value = json.loads(answer)
    except (ValueError, RecursionError):
        return _finding(Message("The answer is not JSON, though a schema asked for it."), answer)
    standard = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    validator = jsonschema.validators.extend(standard, OWN_CHECKS)  # type: ignore[no-untyped-call]
    # With a registry of its own, a reference to an address is never fetched.
    options = {"registry": referencing.Registry(), "format_checker": standard.FORMAT_CHECKER}
    try:
        error = jsonschema.exceptions.best_match(validator(schema, **options).iter_errors(value))
    except Exception as failure:  # a schema is the client's own, and can be wrong in any way
        return Message(
            "The answer could not be checked against its schema: {error}",
            error=f"{type(failure).__name__}: {failure}"[:SAMPLE_CHARACTERS],
        )
    if error is None:
        return None
    # The place is the schema's, so that the detail quotes nothing of the reply.
    place = "/".join(map(str, error.absolute_schema_path))[:SAMPLE_CHARACTERS]
    detail = Message("The answer breaks its schema's rule at {place}.", place=place)
    return _finding(detail, json.dumps(error.instance, ensure_ascii=False))


def _pattern(validator: Any, pattern: str, instance: Any, schema: Json) -> Iterator[Exception]:
    """Python's own patterns have no time limit, and lack JavaScript's `\\p{…}`."""
    from jsonschema import ValidationError

    if isinstance(instance, str) and not regex.search(pattern, instance, timeout=PATTERN_SECONDS):
        yield ValidationError("it does not match the pattern")


def _multiple_of(validator: Any, step: Any, instance: Any, schema: Json) -> Iterator[Exception]:
    """As they are written. In binary fractions, 19.99 is no multiple of 0.01."""
    from jsonschema import ValidationError

    if validator.is_type(instance, "number") and Fraction(str(instance)) % Fraction(str(step)):
        yield ValidationError("it is no multiple")


OWN_CHECKS = {"pattern": _pattern, "multipleOf": _multiple_of}


def _finding(detail: Message, sample: str) -> Finding:
    sample = sample[:SAMPLE_CHARACTERS].encode(errors="replace").decode()
    return {"kind": "schema_mismatch", "channel": ANSWER, "detail": detail, "sample": sample}
