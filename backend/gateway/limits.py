"""Parse a request body within the limits that docs/api.md states."""

import json
import math
from typing import Any

from pydantic_core import from_json

from ..errors import BadRequest, TooLarge

MAX_BODY_BYTES = 128_000_000
MAX_TEXT_CHARACTERS = 8_000_000
MAX_VALUES = 1_000_000
MAX_DEPTH = 64
MAX_IMAGES = 256
MAX_IMAGE_BYTES = 20_000_000
MAX_IMAGE_PIXELS = 50_000_000

Path = tuple[str | int, ...]


def field_name(path: Path) -> str:
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return name.removeprefix(".").encode(errors="replace").decode()[:200]


def parse(data: bytes) -> tuple[dict[str, Any], int]:
    """The body, and how many characters of text it has, images aside."""
    # Counted before parsing, which takes a hundred bytes of memory for each empty list.
    if len(data) > MAX_TEXT_CHARACTERS and data.count(b",") > MAX_TEXT_CHARACTERS:
        raise TooLarge(f"The body has more than {MAX_VALUES:,} values.", "body")
    try:
        body, strict = from_json(data, allow_inf_nan=False, cache_strings=False), True
    except ValueError:
        body, strict = _parse_leniently(data), False
    if not isinstance(body, dict):
        raise BadRequest("The body must be a JSON object.", "body")
    return body, _Walk(check_text=not strict).measure(body)


def _parse_leniently(data: bytes) -> Any:
    """Python's parser takes NaN and lone surrogates, so the walk can then name the field."""
    try:
        return json.loads(data)
    except RecursionError as error:
        raise BadRequest(f"The body is nested deeper than {MAX_DEPTH} levels.", "body") from error
    except ValueError as error:
        raise BadRequest(f"The body is not valid JSON: {error}.", "body") from error


class _Walk:
    def __init__(self, check_text: bool) -> None:
        self._check_text = check_text
        self._characters = 0
        self._values = 0

    def measure(self, body: dict[str, Any]) -> int:
        self._visit(body, ())
        return self._characters

    def _visit(self, container: Any, path: Path) -> None:
        if len(path) >= MAX_DEPTH:
            name = field_name(path[:3])
            raise BadRequest(f"{name} is nested deeper than {MAX_DEPTH} levels.", name)
        self._values += len(container)
        if self._values > MAX_VALUES:
            raise TooLarge(f"The body has more than {MAX_VALUES:,} values.", field_name(path[:1]))
        for key, value in (
            container.items() if isinstance(container, dict) else enumerate(container)
        ):
            if self._check_text:
                _check_unicode((*path, key), key, value)
            if isinstance(value, str):
                if key not in ("url", "image_url", "data"):
                    self._characters += len(value)
            elif isinstance(value, dict | list):
                self._visit(value, (*path, key))
            elif isinstance(value, float) and not math.isfinite(value):
                name = field_name((*path, key))
                raise BadRequest(f"{name} must be a finite number.", name)
            if self._characters > MAX_TEXT_CHARACTERS:
                name = field_name((*path, key))
                raise TooLarge(
                    f"The request has more than {MAX_TEXT_CHARACTERS:,} characters of text, "
                    f"at {name}.",
                    name,
                )


def _check_unicode(path: Path, *values: Any) -> None:
    try:
        for value in values:
            if isinstance(value, str):
                value.encode()
    except UnicodeEncodeError as error:
        name = field_name(path)
        raise BadRequest(f"{name} has a lone surrogate, which is not text.", name) from error
