"""What a JSON schema says of a value, through its type lists, unions and references."""

import itertools
from collections.abc import Iterator
from typing import Any

from ..turns import Json

# References can multiply. No real schema needs this many steps for one value.
MAX_STEPS = 200
TYPE_NAMES = {
    bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object",
    type(None): "null",
}  # fmt: skip
# Spellings that people write, and JSON Schema does not have.
SYNONYMS = {"int": "integer", "float": "number", "bool": "boolean", "str": "string"}
SYNONYMS |= {"list": "array", "dict": "object"}


class Shape:
    """One value's schema, as a list of alternatives with no unions or references left in them."""

    def __init__(self, schema: Any, root: Json | None = None) -> None:
        self.schema = schema
        self.root: Json = root if root is not None else _object(schema)
        self._steps = itertools.count()
        self.branches = self._flatten(schema, followed=())

    @property
    def types(self) -> set[str]:
        """Empty if it does not say."""
        each = [types_of(branch) for branch in self.branches]
        if not all(each):
            return set()
        return set().union(*each)

    @property
    def choices(self) -> list[Any]:
        return [choice for branch in self.branches for choice in choices_of(branch)]

    @property
    def properties(self) -> list[str]:
        names = [name for branch in self.branches for name in _object(branch.get("properties"))]
        return list(dict.fromkeys(names))

    def member(self, name: str) -> "Shape | None":
        """None for a member that it does not describe."""
        found = [_object(branch.get("properties")).get(name) for branch in self.branches]
        if not any(schema is not None for schema in found):
            found = [
                _object(branch.get("additionalProperties")) or None for branch in self.branches
            ]
        return self._any_of(found)

    def item(self, index: int) -> "Shape | None":
        found = []
        for branch in self.branches:
            leading = _list(branch.get("prefixItems") or branch.get("items"))
            found.append(leading[index] if index < len(leading) else branch.get("items"))
        return self._any_of(found)

    def _any_of(self, schemas: list[Any]) -> "Shape | None":
        given = [schema for schema in schemas if schema is not None]
        if not given:
            return None
        if len(given) == 1:
            return Shape(given[0], self.root)
        return Shape({"anyOf": given}, self.root)

    def _flatten(self, schema: Any, followed: tuple[str, ...]) -> list[Json]:
        if not isinstance(schema, dict) or next(self._steps) > MAX_STEPS:
            return [{}]
        branches = [schema]
        for alternatives in self._conditions(schema, followed):
            pairs = itertools.islice(itertools.product(branches, alternatives), MAX_STEPS)
            branches = [_both(first, second) for first, second in pairs]
        return branches

    def _conditions(self, schema: Json, followed: tuple[str, ...]) -> Iterator[list[Json]]:
        """A value must meet one alternative of each."""
        reference = schema.get("$ref")
        if isinstance(reference, str) and reference not in followed:
            yield self._flatten(self._referred(reference), (*followed, reference))
        for part in _list(schema.get("allOf")):
            yield self._flatten(part, followed)
        for union in (_list(schema.get("anyOf")), _list(schema.get("oneOf"))):
            if union:
                yield [branch for part in union for branch in self._flatten(part, followed)]

    def _referred(self, reference: str) -> Any:
        target: Any = self.root
        for step in reference.split("/")[1:]:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            target = _object(target).get(step.replace("~1", "/").replace("~0", "~"))
        return target


def choices_of(branch: Json) -> list[Any]:
    if "const" in branch:
        return [branch["const"]]
    return _list(branch.get("enum"))


def required_of(branch: Json) -> list[str]:
    return [name for name in _list(branch.get("required")) if isinstance(name, str)]


def types_of(branch: Json) -> set[str]:
    declared = branch.get("type")
    names = {str(name).lower() for name in _list(declared) or [declared] if name}
    types = {SYNONYMS.get(name, name) for name in names} & set(TYPE_NAMES.values())
    types = types or {TYPE_NAMES[type(choice)] for choice in choices_of(branch)}
    if not types and "properties" in branch:
        types = {"object"}
    if not types and "items" in branch:
        types = {"array"}
    if types and branch.get("nullable") is True:
        types.add("null")
    return types


def _both(first: Json, second: Json) -> Json:
    merged = first | second
    shared = types_of(first) & types_of(second)
    if shared:
        merged["type"] = sorted(shared)
    if "properties" in first and "properties" in second:
        merged["properties"] = _object(first["properties"]) | _object(second["properties"])
    if "required" in merged:
        merged["required"] = required_of(first) + required_of(second)
    return merged


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
