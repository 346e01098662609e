"""Arguments get the types that their schema gives."""

import json

import pytest

from mlx_console.backend.conversation.turns import Tool
from support.parsing import parse

NULL, TEXT, WHOLE = {"type": "null"}, {"type": "string"}, {"type": "integer"}
DEFINITIONS = {
    "Count": WHOLE,
    "Alias": {"$ref": "#/$defs/Count"},
    "Circle": {"anyOf": [{"$ref": "#/$defs/Circle"}] * 20},
    "Point": {"type": "object", "properties": {"x": {"$ref": "#/$defs/Count"}, "name": TEXT}},
}
FROM_TEXT = [
    (TEXT, "5", "5"),
    (TEXT, "null", "null"),
    (TEXT, '{"a": 1}', '{"a": 1}'),
    (TEXT, '"quoted"', '"quoted"'),
    (WHOLE, "140.0", 140),
    (WHOLE, " 12345678901234567890123 ", 12345678901234567890123),
    (WHOLE, "007", 7),
    ({"type": "number"}, ".5", 0.5),
    (WHOLE, "next week", "next week"),
    ({"type": "number"}, "-2.5e3", -2500.0),
    ({"type": "number"}, "NaN", "NaN"),
    ({"type": "number"}, "1e999", "1e999"),
    ({"type": "boolean"}, "True", True),
    ({"type": "boolean"}, "maybe", "maybe"),
    ({"type": ["boolean", "null"]}, "false", False),
    ({"type": ["string", "null"]}, "hello there", "hello there"),
    ({"type": ["string", "null"]}, "12", "12"),
    ({"type": ["string", "null"]}, "null", None),
    ({"type": ["string", "integer"]}, "7", 7),
    ({"type": ["string", "number"]}, "1.10", "1.10"),
    ({"type": "integer", "nullable": True}, "None", None),
    ({"anyOf": [WHOLE, NULL]}, "5", 5),
    ({"oneOf": [{"const": 1}, {"const": "all"}]}, "1", 1),
    ({"allOf": [{"$ref": "#/$defs/Alias"}, {"minimum": 0}]}, "7", 7),
    ({"allOf": [{"type": ["string", "integer"]}, TEXT]}, "7", "7"),
    ({"enum": [1, 2, 3]}, "2", 2),
    ({"enum": ["1", "true", 2]}, "1", "1"),
    ({"$ref": "#/$defs/Circle"}, "3", 3),
    ({"$ref": "#/nowhere"}, "word", "word"),
    ({"type": "array", "items": WHOLE}, '["1", 2.0]', [1, 2]),
    ({"type": "array"}, "['a', True, None]", ["a", True, None]),
    ({"type": "array"}, "[1, 2", "[1, 2"),
    ({"$ref": "#/$defs/Point"}, '{"x": "4", "name": 1.10}', {"x": 4, "name": "1.10"}),
    ({"type": 5, "properties": [], "anyOf": {}}, "word", "word"),
]
FROM_JSON = [
    (WHOLE, '"5"', 5),
    ({"type": "boolean"}, '"false"', False),
    (TEXT, "3.10", "3.10"),
    ({"anyOf": [TEXT, WHOLE]}, '"5"', "5"),
    ({"type": "array", "items": TEXT}, '"[\\"a\\"]"', ["a"]),
    ({"type": "number"}, "2.0", 2.0),
]


def argument(family, text, schema):
    parameters = {"type": "object", "properties": {"v": schema}, "$defs": DEFINITIONS}
    [(_, arguments)], findings = parse(family, text, [Tool("f", None, parameters)])
    assert findings == []
    return json.dumps(arguments["v"])  # as text, since 1, 1.0 and True are equal


@pytest.mark.parametrize(("schema", "written", "value"), FROM_TEXT)
def test_a_value_without_quotes(schema, written, value):
    qwen = f"<tool_call>\n<function=f>\n<parameter=v>\n{written}\n</parameter>\n</function>\n</tool_call>"
    glm = f"<tool_call>f<arg_key>v</arg_key><arg_value>{written}</arg_value></tool_call>"
    assert argument("qwen3_coder", qwen, schema) == json.dumps(value)
    assert argument("glm", glm, schema) == json.dumps(value)


@pytest.mark.parametrize(("schema", "written", "value"), FROM_JSON)
def test_a_json_value_of_another_type(schema, written, value):
    text = f'[TOOL_CALLS]f[ARGS]{{"v": {written}}}'
    assert argument("mistral", text, schema) == json.dumps(value)
