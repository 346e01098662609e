"""The work on a tool's schema grows no faster than the schema."""

import json

import pytest

from mlx_console.backend.conversation import constraint, families
from mlx_console.backend.conversation.call_reader import UNTYPED, CallReader
from mlx_console.backend.conversation.calls.grammar import OverBudget
from mlx_console.backend.conversation.calls.references import standalone
from mlx_console.backend.conversation.families.family import PLAIN
from mlx_console.backend.conversation.reply import Reply
from mlx_console.backend.conversation.turns import Conversation, Tool
from mlx_console.backend.watch.reply_watch import ReplyWatch
from support import hostile

# Each level doubles the alternatives, and each alternative has all of the fields.
MULTIPLYING = {
    "properties": {f"p{n}": {"type": "integer"} for n in range(2000)},
    "allOf": [{"anyOf": [{"properties": {}}, {"required": ["p0"]}]}] * 2000,
}


def grammar(family, schema, most_work):
    conversation = Conversation(tools=[Tool("f", None, schema)], tool_choice="required")
    return constraint.grammars_for(conversation, family, False, most_work)[0]


@pytest.mark.parametrize("family", families.ALL, ids=lambda family: family.name)
def test_a_required_calls_grammar_grows_with_its_fields_and_no_faster(family):
    few, many = (grammar(family, hostile.many_fields(n, 10), 5000 * n) for n in (100, 400))
    assert len(many.rules) < 4.5 * len(few.rules)


def test_building_stops_at_its_budget():
    family = next(one for one in families.ALL if one.name == "qwen3_coder")
    with pytest.raises(OverBudget):
        grammar(family, MULTIPLYING, 100_000)


def test_a_parameter_takes_along_only_what_it_refers_to():
    node = {"properties": {"$defs": {"$ref": "#/$defs/A%20node"}, "x": {"const": {"$ref": "#"}}}}
    root = {"$defs": {"A node": node, "Unused": {}}}
    part = {"$ref": "#/$defs/part0"}
    assert standalone({"items": {"$ref": "#/$defs/A%20node"}}, root) == {
        "items": part,
        "$defs": {"part0": {"properties": node["properties"] | {"$defs": part}}},
    }


def delivered(schema, arguments):
    reply = Reply(ReplyWatch())
    CallReader(PLAIN, [Tool("f", None, schema)], reply).deliver_parsed(
        "f", json.dumps(arguments), "id", cut_off=False
    )
    return json.loads(reply.calls[0].arguments), reply.notes


def test_arguments_stay_as_written_where_their_schema_multiplies():
    assert delivered(MULTIPLYING, {"p1": "5"}) == ({"p1": "5"}, [UNTYPED])


def test_a_long_call_of_a_recursive_schema_gets_all_of_its_types():
    node = {"properties": {"n": {"type": "integer"}, "more": {"items": {"$ref": "#"}}}}
    arguments, notes = delivered(node, {"more": [{"n": "5", "more": [{"n": "6"}]}] * 5000})
    assert (arguments, notes) == ({"more": [{"n": 5, "more": [{"n": 6}]}] * 5000}, [])
