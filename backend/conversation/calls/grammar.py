"""Build a grammar in llguidance's Lark syntax, which the worker enforces while decoding."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from ..turns import Json, Tool
from .enforceable import closed, enforceable, without_unenforceable
from .schemas import Shape, choices_of, required_of, types_of

# A model that may write any amount of space can do so for ever.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Keywords that llguidance does not know are passed over.
LENIENT = {"lenient": True, "coerce_one_of": True}
# This much of a closing tag ends a value. A weak model misspells the rest, and writes on for ever.
TELLING_LENGTH = 7
STRING_LIMITS = ("enum", "const", "pattern", "format", "minLength", "maxLength")
SINGLE_QUOTED = r"/'([^'\\]|\\[^uUx])*'/"
ANY_TEXT = "(?s:.*)"
# How much of an answer's schema is enforced: all, what can be, or that less its costly limits. Of a
# tool's schema, the first two enforce what can be, and the last only names and types.
Strictness = Literal["exact", "lenient", "structure"]


def lenient(schema: Json, keeps_costly: bool = True) -> Json:
    """An answer's schema, less what llguidance cannot enforce."""
    relaxed: Json = without_unenforceable(schema, keeps_costly)
    return relaxed | {"x-guidance": JSON_STYLE | LENIENT}


class Grammar:
    def __init__(self, strictness: Strictness = "exact") -> None:
        self.rules: list[str] = []
        self.structure_only = strictness == "structure"
        self._is_exact = strictness == "exact"

    def shape_of(self, tool: Tool) -> Shape:
        return Shape(enforceable(tool.parameters or {}, self.structure_only))

    def rule(self, body: str) -> str:
        name = f"rule_{len(self.rules)}"
        self.rules.append(f"{name}: {body}")
        return name

    def until(self, pattern: str, end: str) -> str:
        """Text that matches the pattern, up to the first `end`."""
        name = f"rule_{len(self.rules)}"
        self.rules.append(f"{name}[lazy]: ({pattern}) {literal(end)}")
        return name

    def json(self, schema: Json) -> str:
        if self._is_exact:
            return self.rule("%json " + json.dumps(schema | {"x-guidance": JSON_STYLE}))
        return self.rule("%json " + json.dumps(lenient(schema, not self.structure_only)))

    def argument_json(self, shape: Shape) -> str:
        schema = shape.schema if isinstance(shape.schema, dict) else {}
        if schema is not shape.root and '"$ref"' in json.dumps(schema):
            # Its references point into the tool's whole schema, which must come along.
            text = json.dumps(schema | {"$defs": {"tool": shape.root}})
            schema = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/tool'))
        schema = closed(schema) | {"x-guidance": JSON_STYLE | LENIENT}
        return self.rule("%json " + json.dumps(schema))

    def arguments_object(self, shape: Shape) -> str:
        schema = shape.root | {"type": "object"}
        if not shape.properties:
            schema.setdefault("additionalProperties", False)
        return self.argument_json(Shape(schema))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def one_of(texts: list[str] | tuple[str, ...]) -> str:
    return "(" + " | ".join(json.dumps(text, ensure_ascii=False) for text in texts) + ")"


@dataclass(frozen=True)
class Parameters:
    """How a format that is not JSON writes each argument, with KEY and VALUE in their places."""

    # A string that is written as it is. None if strings are quoted as in JSON.
    verbatim: str | None
    other: str
    separator: str = ""
    # The model was trained on arguments in the order of their names, not of the schema.
    by_name: bool = False

    def write(self, arguments: Json) -> str:
        written = []
        for key, value in arguments.items():
            form, text = self.other, json.dumps(value, ensure_ascii=False)
            if self.verbatim and isinstance(value, str):
                form, text = self.verbatim, value
            before, after = _around_value(form, key)
            written.append(before + text + after)
        return self.separator.join(written)

    def grammar(self, grammar: Grammar, shape: Shape) -> str:
        resolved = dict.fromkeys(("$ref", "allOf", "anyOf", "oneOf"))
        branches = [Shape(branch | resolved, shape.root) for branch in shape.branches]
        return grammar.rule(" | ".join(self._in_order(grammar, branch) for branch in branches))

    def _in_order(self, grammar: Grammar, branch: Shape) -> str:
        """Any parameter that is not required may be left out."""
        required = required_of(branch.schema)
        keys = list(dict.fromkeys([*branch.properties, *required]))
        if self.by_name:
            keys.sort(key=str.lower)
        as_first = as_later = grammar.rule('""')
        for key in reversed(keys):
            parameter = self._parameter(grammar, key, branch.member(key) or Shape({}))
            first = f"{parameter} {as_later}"
            later = f"{literal(self.separator)} {first}"
            if key not in required:
                first, later = f"{first} | {as_first}", f"{later} | {as_later}"
            as_first, as_later = grammar.rule(first), grammar.rule(later)
        return as_first

    def _parameter(self, grammar: Grammar, key: str, shape: Shape) -> str:
        ways = []
        strings = [b for b in shape.branches if "string" in (types_of(b) or {"string"})]
        if self.verbatim and strings:
            before, after = _around_value(self.verbatim, key)
            ways.append(f"{literal(before)} {_verbatim(grammar, strings, after)}")
        other_types: set[str] = set()
        for branch in shape.branches:
            if not choices_of(branch) or not all(isinstance(c, str) for c in choices_of(branch)):
                other_types |= types_of(branch) - {"string"}
        if other_types or not ways:
            value_shape = shape
            if ways:
                narrowed = {"allOf": [shape.schema], "type": sorted(other_types)}
                value_shape = Shape(narrowed, shape.root)
            value = grammar.argument_json(value_shape)
            if "boolean" in other_types and not shape.choices:
                value = f'({value} | "True" | "False")'
            if strings and not self.verbatim and strings[0].keys().isdisjoint(STRING_LIMITS):
                value = f"({value} | {SINGLE_QUOTED})"
            before, after = _around_value(self.other, key)
            ways.append(f"{literal(before)} {value} {literal(after)}")
        return grammar.rule(" | ".join(ways))


def _verbatim(grammar: Grammar, branches: list[Json], after: str) -> str:
    """A string and its closing tag. It cannot quote the tags, so it is read as it was enforced."""
    closing = after.removeprefix("\n")
    telling, rest = closing[:TELLING_LENGTH], closing[TELLING_LENGTH:]
    tags = one_of([telling, telling.replace("</", "<")])
    patterns = " | ".join(_string_pattern(branch) for branch in branches)
    text = f"(({patterns}) & ~(/{ANY_TEXT}/ {tags} /{ANY_TEXT}/))"
    if closing != after:
        # If the line break may be left out, it can count as a character of the string.
        is_free = all(branch.keys().isdisjoint(STRING_LIMITS) for branch in branches)
        text += r" /\n?/" if is_free else r" /\n/"
    return f"{grammar.until(text, telling)} {literal(rest)}"


def _around_value(form: str, key: str) -> tuple[str, str]:
    before, _, after = form.partition("VALUE")
    return before.replace("KEY", key), after


def _string_pattern(branch: Json) -> str:
    choices = [choice for choice in choices_of(branch) if isinstance(choice, str)]
    if choices:
        return one_of(choices)
    fewest, most = _count(branch.get("minLength")) or "0", _count(branch.get("maxLength"))
    length = f"/(?s:.{{{fewest},{most}}})/"
    pattern = branch.get("pattern")
    if pattern is None:
        return length
    start = "" if pattern.startswith("^") else ANY_TEXT
    end = "" if pattern.endswith("$") else ANY_TEXT
    inner = re.sub(r"\\?/", r"\\/", pattern.removeprefix("^").removesuffix("$"))
    return f"({length} & /{start}(?:{inner}){end}/)"


def _count(value: Any) -> str:
    return str(value) if isinstance(value, int) else ""
