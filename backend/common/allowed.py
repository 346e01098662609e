"""What a JSON schema allows, in words that follow "must be"."""

import json
from typing import Any

from ..wire.messages import Message

Schema = dict[str, Any]

# Each puts its unit after a number or a range.
UNITS = {
    "GB": Message("{amount} GB", amount=""),
    "MB": Message("{amount} MB", amount=""),
    "tokens": Message("{amount} tokens", amount=""),
    "pixels": Message("{amount} pixels", amount=""),
    "seconds": Message("{amount} seconds", amount=""),
    "minutes": Message("{amount} minutes", amount=""),
    "days": Message("{amount} days", amount=""),
}


def alternatives(schema: Schema, root: Schema) -> list[Schema]:
    """The members of a union, without null. `root` has the definitions that they refer to."""
    if "$ref" in schema:
        return alternatives(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    members = schema.get("anyOf") or schema.get("oneOf")
    if members:
        return [one for member in members for one in alternatives(member, root)]
    return [] if schema.get("type") == "null" else [schema]


def in_words(members: list[Schema], unit: str | None = None) -> Message:
    """Such as "a whole number from 1 to 31 tokens", or "text, or a list"."""
    words, *others = dict.fromkeys(_one_in_words(member, unit) for member in members)
    for other in others:
        words = Message("{allowed}, or {other}", allowed=words, other=other)
    return words


def _one_in_words(schema: Schema, unit: str | None) -> Message:
    if "const" in schema:
        return Message.quote(json.dumps(schema["const"]))
    if "enum" in schema:
        return Message("one of {choices}", choices=list(map(_choice, schema["enum"])))
    match schema.get("type"):
        case "integer":
            return _number(Message("a whole number"), schema, unit)
        case "number":
            return _number(Message("a number"), schema, unit)
        case "boolean":
            return Message("true or false")
        case "string":
            return _text(schema)
        case "array":
            return _list(schema)
        case "object" if "maxProperties" in schema:
            return Message("a JSON object of at most {most:,} keys", most=schema["maxProperties"])
        case "object":
            return Message("a JSON object")
    return Message("a JSON value")


def _choice(value: Any) -> str:
    return value if value and isinstance(value, str) else json.dumps(value)


def _number(noun: Message, schema: Schema, unit: str | None) -> Message:
    bounds = _bounds(schema)
    if bounds is None:
        return noun
    if unit:
        bounds = UNITS[unit].with_values({"amount": bounds})
    return Message("{number} {bounds}", number=noun, bounds=bounds)


def _bounds(schema: Schema) -> Message | None:
    least, most = schema.get("minimum"), schema.get("maximum")
    above, below = schema.get("exclusiveMinimum"), schema.get("exclusiveMaximum")
    if below is not None and schema["type"] == "integer":
        most, below = int(below) - 1, None
    if least is not None and most is not None:
        return Message("from {least} to {most}", least=_figure(least), most=_figure(most))
    bounds = []
    if least is not None:
        bounds.append(Message("of at least {least}", least=_figure(least)))
    if above is not None:
        bounds.append(Message("above {bound}", bound=_figure(above)))
    if most is not None:
        bounds.append(Message("up to {most}", most=_figure(most)))
    if below is not None:
        bounds.append(Message("below {bound}", bound=_figure(below)))
    if len(bounds) == 2:
        return Message("{lower} and {upper}", lower=bounds[0], upper=bounds[1])
    return bounds[0] if bounds else None


def _figure(number: float) -> str:
    return f"{number:,}".removesuffix(".0")


def _text(schema: Schema) -> Message:
    least, most = schema.get("minLength"), schema.get("maxLength")
    if "pattern" in schema:
        return Message("text that matches {pattern}", pattern=schema["pattern"])
    if least and most:
        return Message("text of {least:,} to {most:,} characters", least=least, most=most)
    if most:
        return Message("text of at most {most:,} characters", most=most)
    if least == 1:
        return Message("text that is not empty")
    if least:
        return Message("text of at least {least:,} characters", least=least)
    return Message("text")


def _list(schema: Schema) -> Message:
    least, most = schema.get("minItems"), schema.get("maxItems")
    if least and most:
        return Message("a list of {least:,} to {most:,} items", least=least, most=most)
    if most and schema.get("items", {}).get("type") == "string":
        return Message("a list of at most {most:,} texts", most=most)
    if most:
        return Message("a list of at most {most:,} items", most=most)
    if least == 1:
        return Message("a list that is not empty")
    if least:
        return Message("a list of at least {least:,} items", least=least)
    return Message("a list")
