"""Check a finished answer against its whole JSON schema, of which decoding enforces only a part."""

import json
from collections.abc import Iterator
from typing import Any

import regex

from ..conversation.turns import Json
from ..messages import Message

# A client's pattern can take for ever on some texts.
PATTERN_SECONDS = 1
SAMPLE_CHARACTERS = 200


def check(answer: str, schema: Json) -> dict[str, Any] | Message | None:
    """A finding if the answer fails, or a note if it could not be checked."""
    import jsonschema  # on first use: most consoles never see a schema
    import referencing

    try:
        value = json.loads(answer)
    except (ValueError, RecursionError):
        return _finding(Message("The answer is not JSON, though a schema asked for it."), answer)
    standard = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    validator = jsonschema.validators.extend(standard, {"pattern": _pattern})  # type: ignore[no-untyped-call]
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


def _finding(detail: Message, sample: str) -> dict[str, Any]:
    return {"kind": "schema_mismatch", "detail": detail, "sample": sample[:SAMPLE_CHARACTERS]}
