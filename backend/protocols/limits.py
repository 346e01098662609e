"""Parse a request body within the limits that docs/api.md states."""

import json
import math
import re
from typing import Any

from pydantic_core import from_json

from ..errors import BadRequest, TooLarge
from ..wire.messages import Message

MAX_BODY_BYTES = 128_000_000
MAX_TEXT_CHARACTERS = 8_000_000
MAX_VALUES = 1_000_000
MAX_DEPTH = 64
MAX_IMAGES = 256
MAX_REQUEST_PIXELS = 1_000_000_000
MAX_DOCUMENTS = 1000
# A chat template takes up to 25 microseconds to write each, and a worker's streams wait meanwhile.
MAX_TOOL_VALUES = 50_000
# The protocols' own fields, on the way from a body to a file. Whatever is reached by another name,
# such as a tool's schema or a call's input, is the client's own, and all of it is text.
MESSAGE_LISTS = ("messages", "input")
PART_FIELDS = ("content", "output", "source", "file", "image_url", "images")
# A longer number counts as text, by its digits.
NUMBER_BITS = 64
TOO_MANY_VALUES = Message("The body has more than {limit:,} values.", limit=MAX_VALUES)
# Past strings and empty containers, to the comma or bracket that the next value follows.
TO_NEXT_VALUE = rb'(?:"[^"\\]*+(?:\\.[^"\\]*+)*+"|[\[{]\s*+[\]}]|[^"\[{,]++)*+[\[{,]'

FieldPath = tuple[str | int, ...]


def field_name(path: FieldPath) -> str:
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return name.removeprefix(".").encode(errors="replace").decode()[:200]


def parse(data: bytes, notes: list[Message] | None = None) -> tuple[dict[str, Any], int]:
    """The body, and how many characters of text it has, images and documents aside.

    With `notes`, half a character is replaced and noted. Without, it is refused.
    """
    if _has_too_many_values(data):
        raise TooLarge(TOO_MANY_VALUES, "body")
    try:
        body = _decode(data)
    except RecursionError as error:
        raise BadRequest(
            Message("The body is nested deeper than {limit} levels.", limit=MAX_DEPTH), "body"
        ) from error
    except ValueError as error:
        raise BadRequest(
            Message("The body is not valid JSON: {error}.", error=error), "body"
        ) from error
    if not isinstance(body, dict):
        raise BadRequest(Message("The body must be a JSON object."), "body")
    return body, check(body, notes)


def _decode(data: bytes) -> Any:
    try:
        return from_json(data, cache_strings="keys")
    except ValueError:
        # Python's parser also reads UTF-16 and half an emoji, but takes five times a body's size.
        return json.loads(data)


def _has_too_many_values(data: bytes) -> bool:
    """No parser stops at a number of values, and a body of empty lists takes 25 times its size."""
    if sum(map(data.count, b",[{")) <= MAX_VALUES:
        return False
    return bool(re.match(b"(?:%s){%d}+" % (TO_NEXT_VALUE, MAX_VALUES + 1), data))


def check(body: dict[str, Any], notes: list[Message] | None = None) -> int:
    """Raises if a parsed body is past a limit. Returns its characters of text, images and documents aside."""
    walk = _Walk(notes)
    walk.visit(body, (), is_protocols=True)
    return walk.characters


class _Walk:
    def __init__(self, notes: list[Message] | None) -> None:
        self.characters = 0
        self._notes = notes
        self._values = 0

    def visit(
        self, container: dict[str, Any] | list[Any], path: FieldPath, is_protocols: bool
    ) -> None:
        """`is_protocols`: the container is the body, a message or a part, or a list of them."""
        if len(path) >= MAX_DEPTH:
            name = field_name(path[:3])
            raise BadRequest(
                Message("{name} is nested deeper than {limit} levels.", name=name, limit=MAX_DEPTH),
                name,
            )
        self._values += len(container)
        if self._values > MAX_VALUES:
            raise TooLarge(TOO_MANY_VALUES, field_name(path[:1]))
        if isinstance(container, dict) and not all(map(str.isascii, container)):
            members = [(self._text(key, (*path, key)), one) for key, one in container.items()]
            container.clear()
            container.update(members)
        if isinstance(container, dict) and not is_protocols:
            self._count(sum(map(len, container)), path)
        items: Any = container.items() if isinstance(container, dict) else enumerate(container)
        for key, value in items:
            if isinstance(value, str):
                if not value.isascii():
                    container[key] = self._text(value, (*path, key))
                if not (is_protocols and _is_file(container, path, key)):
                    self._count(len(value), (*path, key))
            elif isinstance(value, (dict, list)):
                self.visit(value, (*path, key), is_protocols and _leads_to_files(path, key))
            elif isinstance(value, int) and value.bit_length() > NUMBER_BITS:
                self._count(int(value.bit_length() * math.log10(2)), (*path, key))
            elif isinstance(value, float) and not math.isfinite(value):
                name = field_name((*path, key))
                raise BadRequest(Message("{name} must be a finite number.", name=name), name)

    def _count(self, characters: int, path: FieldPath) -> None:
        self.characters += characters
        if self.characters > MAX_TEXT_CHARACTERS:
            raise too_much_text(field_name(path))

    def _text(self, text: str, path: FieldPath) -> str:
        """JavaScript cuts a text by UTF-16 units, and its client resends the half for ever."""
        try:
            text.encode()
            return text
        except UnicodeEncodeError as error:
            name = field_name(path)
            if self._notes is None:
                raise BadRequest(
                    Message("{name} has a lone surrogate, which is not text.", name=name), name
                ) from error
        if not self._notes:
            self._notes.append(
                Message("Half a character, as in {name}, was replaced by U+FFFD.", name=name)
            )
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _leads_to_files(path: FieldPath, key: str | int) -> bool:
    if not path:
        return key in MESSAGE_LISTS or key == "images"
    return isinstance(key, int) or key in PART_FIELDS


def _is_file(part: Any, path: FieldPath, key: str | int) -> bool:
    if not path:
        return False
    if path[-1] == "images":  # Ollama's
        return True
    if key == "data":  # a source of the type `text` has its text there
        return bool(part.get("type") == "base64")
    if key in ("url", "image_url"):
        return bool(part[key].startswith("data:"))
    return key == "file_data"


def too_much_text(name: str) -> TooLarge:
    return TooLarge(
        Message(
            "The request has more than {limit:,} characters of text, at {name}.",
            limit=MAX_TEXT_CHARACTERS,
            name=name,
        ),
        name,
    )
