"""A schema, which was written to be read or validated, as one that llguidance can enforce."""

import re
from typing import Any

from ..turns import Json
from .schemas import required_of, types_of

SCHEMA_MAPS = ("properties", "$defs", "definitions", "patternProperties")
SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
SCHEMAS = ("items", "additionalProperties")
STRUCTURE = (*SCHEMA_MAPS, *SCHEMA_LISTS, *SCHEMAS, "type", "required", "enum", "const", "$ref")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# Limits that can be sound, and yet fail to compile.
COSTLY = ("pattern", "patternProperties", "format", "multipleOf", "maxLength", "maxItems")
# They say nothing of what is valid. Without them, like parameters have one rule.
ANNOTATIONS = ("description", "title", "default", "examples", "$comment")
LARGEST_BOUND = 2**53
# A look around, a back reference, or an anchor inside a pattern.
NOT_REGULAR = re.compile(r"\(\?[=!<]|\\[bB1-9]|(?<![\[\\])\^|(?<!\\)\$")


def enforceable(schema: Any, structure_only: bool = False) -> Any:
    """`structure_only` drops every limit on a value, for when one of them cannot be compiled."""
    if isinstance(schema, list):
        return [enforceable(one, structure_only) for one in schema]
    if not isinstance(schema, dict):
        return schema
    kept: Json = {}
    for name, value in schema.items():
        if name in ANNOTATIONS:
            continue
        if name in SCHEMA_MAPS and isinstance(value, dict):
            kept[name] = {key: enforceable(one, structure_only) for key, one in value.items()}
        elif name in SCHEMA_LISTS or name in SCHEMAS:
            kept[name] = enforceable(value, structure_only)
        elif name in STRUCTURE or (not structure_only and _can_be_enforced(name, value)):
            kept[name] = value
    kept.pop("type", None)
    if "type" in schema and types_of(schema):
        kept["type"] = sorted(types_of(schema))
    if "required" in kept:
        kept["required"] = required_of(kept)
    return kept


def without_unenforceable(schema: Any, keeps_costly: bool) -> Any:
    """For an answer's schema, in which a mistake such as an unknown type stays an error."""
    if isinstance(schema, list):
        return [without_unenforceable(one, keeps_costly) for one in schema]
    if not isinstance(schema, dict):
        return schema
    dropped = set() if keeps_costly else set(COSTLY)
    if "patternProperties" in dropped & schema.keys():
        dropped.add("additionalProperties")  # or it would apply to the members that they allowed
    kept: Json = {}
    for name, value in schema.items():
        if name in dropped or not _can_be_enforced(name, value):
            continue
        if name in SCHEMA_MAPS and isinstance(value, dict):
            value = {key: without_unenforceable(one, keeps_costly) for key, one in value.items()}
        elif name in SCHEMA_LISTS or name in SCHEMAS:
            value = without_unenforceable(value, keeps_costly)
        kept[name] = value
    return kept


def closed(schema: Any) -> Any:
    """An object gets only the members that it lists, or a weak model would invent some."""
    if not isinstance(schema, dict):
        return schema
    if "items" in schema:
        return schema | {"items": closed(schema["items"])}
    if not schema.get("properties") or not _lists_all_members(schema):
        return schema
    members = {name: closed(member) for name, member in schema["properties"].items()}
    return {"additionalProperties": False, **schema, "properties": members}


def _can_be_enforced(name: str, value: Any) -> bool:
    if name in BOUNDS:
        return type(value) in (int, float) and abs(value) < LARGEST_BOUND
    if name == "pattern":
        inner = str(value).removeprefix("^").removesuffix("$")
        return isinstance(value, str) and not NOT_REGULAR.search(inner)
    return name not in ("$schema", "$id")


def _lists_all_members(schema: Json) -> bool:
    combines = schema.keys() & {*SCHEMA_LISTS, "$ref", "patternProperties"}
    properties = schema["properties"]
    return not combines and isinstance(properties, dict) and {*required_of(schema)} <= {*properties}
