"""Follow a schema's references."""

from typing import Any
from urllib.parse import unquote

from ..turns import Json

DEFINITIONS = ("$defs", "definitions")
# Their values are data, in which "$ref" means nothing.
DATA = ("const", "enum")
# Their keys are the client's names, and no keywords.
NAMED = ("properties", "patternProperties")


def target_of(reference: str, root: Json) -> Any:
    """None if the schema has no such place."""
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(target, list) and step.isdecimal() and len(step) < 10:
            target = target[int(step)] if int(step) < len(target) else None
        else:
            return None
    return target


def standalone(schema: Json, root: Json) -> Json:
    """A part of the root, with only those definitions that it leads to."""
    names: dict[str, str] = {}
    waiting: list[str] = []

    def renamed(reference: str) -> str:
        is_pointer = reference == "#" or reference.startswith("#/")
        if not is_pointer or target_of(reference, root) is None:
            return reference  # for llguidance to refuse
        if reference not in names:
            names[reference] = f"part{len(names)}"
            waiting.append(reference)
        return f"#/$defs/{names[reference]}"

    def copied(value: Any) -> Any:
        if isinstance(value, list):
            return [copied(item) for item in value]
        if not isinstance(value, dict):
            return value
        copy: Json = {}
        for name, item in value.items():
            if name == "$ref" and isinstance(item, str):
                copy[name] = renamed(item)
            elif name in NAMED and isinstance(item, dict):
                copy[name] = {key: copied(member) for key, member in item.items()}
            elif name in DATA:
                copy[name] = item
            elif name not in DEFINITIONS:
                copy[name] = copied(item)
        return copy

    whole: Json = copied(schema)
    while waiting:
        reference = waiting.pop()
        whole.setdefault("$defs", {})[names[reference]] = copied(target_of(reference, root))
    return whole
