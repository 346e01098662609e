"""Every real template of the families, with no engine: what goes into it, and what comes out."""

import json
import re

import llguidance
import pytest

from mlx_console.backend.conversation import chat_form, constraint, families, fitting
from mlx_console.backend.conversation.template_rules import rules_of
from mlx_console.backend.protocols import PROTOCOLS, conversation_of
from support import histories
from support.histories import CALLS, NOTE, QUESTION, RESULTS, ROUTES, SYSTEM, TEXT, THOUGHT
from support.parsing import parse
from support.scripted import END

# The start of a template's name, and its family. The longest start counts.
FAMILY_OF = {
    "deepseek_r1": "deepseek_v3", "deepseekv3": "deepseek_v3", "deepseekv3_v5": "deepseek_v3_1",
    "deepseekv3_v6": "deepseek_v3_1", "deepseekv4_1": "deepseek_v4_1", "gemma": "gemma3",
    "gemma4": "gemma4", "glm": "glm", "glm4moe": "glm4_5", "gptoss": "gpt_oss", "lfm2": "lfm2",
    "llama3": "llama3", "mistral_large": "mistral", "mistral_medium": "mistral",
    "nemotron": "qwen3_coder", "qwen2_5": "qwen", "qwen2_5_vl": None, "qwen3": "qwen",
    "qwen3_5": "qwen3_coder", "qwen3_6": "qwen3_coder", "qwen3_8": "qwen3_coder",
    "qwen3_coder": "qwen3_coder", "mistral": None,
}  # fmt: skip
CONTENT = [SYSTEM, QUESTION, TEXT, "a/α.py", "b.py", *RESULTS.values(), NOTE]


@pytest.fixture(scope="module")
def templates(real_templates):
    return {
        name: text for name, text in real_templates.items() if name.startswith(tuple(FAMILY_OF))
    }


def family_of(template):
    return families.recognise(template) or families.family.PLAIN


def our_prompt(template, route, body):
    """As the worker renders what the console sends it."""
    conversation = PROTOCOLS[route].validate(body | {"model": "m"}).conversation
    rules = rules_of(template)
    fitted = fitting.fit(conversation, family_of(template), rules)
    messages = chat_form.messages(fitted.turns)
    for call in (call for message in messages for call in message.get("tool_calls", [])):
        values = json.loads(call["function"]["arguments"])
        as_text = json.dumps(values, ensure_ascii=False)
        call["function"]["arguments"] = as_text if rules.arguments_as_text else values
    tools = [chat_form.tool(tool)["function"] for tool in fitted.tools]
    return histories.transformers_prompt(template, messages, tools), fitted.notes


def test_each_template_has_its_family(templates):
    assert len(templates) > 70
    for name, template in templates.items():
        start = max((start for start in FAMILY_OF if name.startswith(start)), key=len)
        assert getattr(families.recognise(template), "name", None) == FAMILY_OF[start], name


@pytest.mark.parametrize("note_role", ["user", "system"])
def test_a_history_renders_on_every_route_as_transformers_renders_it(templates, note_role):
    """Where Transformers refuses the history or loses some of it, ours has it all, with a note."""
    unchanged = 0
    for name, template in templates.items():
        results = [our_prompt(template, r, histories.agent_body(r, note_role)) for r in ROUTES]
        prompt, notes = results[0]
        assert results == [(prompt, notes)] * 3, name
        assert [text for text in CONTENT if text not in prompt] == [], name
        assert re.search(".*".join([QUESTION, *RESULTS.values(), NOTE]), prompt, re.DOTALL), name
        try:
            theirs = histories.transformers_prompt(template, histories.for_transformers(note_role))
        except Exception:
            theirs = ""
        is_whole = all(text in theirs for text in [*CONTENT, histories.READ["description"]])
        if is_whole and theirs.index(NOTE) > theirs.index(RESULTS["call_second"]):
            assert (prompt, notes) == (theirs, []), name
            unchanged += 1
        else:
            assert notes, name
    assert unchanged > 35


def test_a_late_system_message_keeps_the_prompt_before_it(templates):
    for name, template in templates.items():
        before, _ = our_prompt(template, "messages", histories.agent_body("messages", None))
        after, _ = our_prompt(template, "messages", histories.agent_body("messages", "system"))
        last = RESULTS["call_second"]
        assert after.partition(last)[0] == before.partition(last)[0], name
        assert (THOUGHT in after) == (THOUGHT in before), name


def test_untidy_histories_lose_nothing(templates):
    def turn(role, text, *call_ids):
        function = {"name": "read", "arguments": '{"path": "x"}'}
        calls = [{"id": call_id, "function": function} for call_id in call_ids]
        return {"role": role, "content": text, "tool_calls": calls}

    def result(call_id, text):
        return {"role": "tool", "tool_call_id": call_id, "content": text}

    untidy = [
        [turn("assistant", "T1"), turn("user", "T2"), turn("user", "T3")],
        [turn("user", "T1"), turn("assistant", "T2"), turn("assistant", "T3"), turn("user", "T4")],
        [turn("user", "T1"), turn("assistant", ""), turn("user", "T2")],
        [turn("system", "T1")],
        [turn("user", "T1"), turn("assistant", "T2", "a"), result("a", "T3"), turn("assistant", "T4", "b"), result("b", "T5")],
        [turn("user", "T1"), turn("assistant", "T2<|channel|>final<|message|>"), turn("user", "T3")],
        [turn("user", "T1"), result("a", "T2"), turn("user", "T3")],
        [turn("user", "T1"), turn("assistant", "", "a"), turn("user", "T2")],
        [turn("user", "T1"), turn("assistant", "", "", ""), result("", "T2"), result("", "T3")],
        [turn("user", "T1"), turn("assistant", "", "a", "b"), turn("user", "T4"), result("b", "T3"), result("a", "T2")],
        [turn("system", "T1"), turn("developer", "T2"), turn("user", "T3"), turn("assistant", "T4"), turn("developer", "T5"), turn("user", "T6"), turn("system", "T7")],
    ]  # fmt: skip
    choice = {"properties": {"depth": {"type": "integer", "enum": [1, 3], "default": 3}}}
    odd = [{"name": "read"}, {"name": "list", "parameters": {"type": "object", **choice}}]
    tools = histories.tools_for("chat/completions", *odd)
    for name, template in templates.items():
        for messages in untidy:
            body = {"messages": messages, "tools": tools}
            prompt, _ = our_prompt(template, "chat/completions", body)
            expected = sorted(re.findall(r"T\d", json.dumps(messages)))
            found = re.findall(r"T\d", prompt)
            if name.startswith("gemma4"):  # its template puts a turn's text after the results
                found.sort()
            assert found == expected, (name, messages)


def calls_as_the_template_writes_them(template, count):
    """From the first call's marker to the end of the turn."""
    messages = histories.for_transformers(None)[:3]
    messages[2] |= {"content": "", "reasoning_content": ""}
    messages[2]["tool_calls"] = messages[2]["tool_calls"][:count]
    for call in messages[2]["tool_calls"] if rules_of(template).arguments_as_text else []:
        call["function"]["arguments"] = json.dumps(
            call["function"]["arguments"], ensure_ascii=False
        )
    text = histories.transformers_prompt(template, messages, add_generation_prompt=False)
    calls = family_of(template).calls[0]
    openings = [calls.first + begin.replace("NAME", "read") for begin in calls.begin]
    text = text.partition(QUESTION)[2]
    text = text[max(text.find(opening) for opening in openings) :]
    ends = [END, "<|im_end|>", "<|eot_id|>", "<｜end▁of", "<|call|>", "<|tool_response>", "<turn|>"]
    return re.split("|".join(map(re.escape, ends)), text)[0].rstrip("\n")


def test_calls_are_read_as_each_template_writes_them(templates):
    tools = conversation_of("messages", histories.agent_body("messages")).tools
    tried = 0
    for name, template in templates.items():
        rules, family = rules_of(template), family_of(template)
        if family.calls and rules.shows_calls:
            count = 2 if rules.parallel_calls else 1
            text = calls_as_the_template_writes_them(template, count)
            expected = [("read", arguments) for arguments in CALLS.values()][:count]
            assert parse(family, text, tools) == (expected, []), (name, text)
            tried += 1
    assert tried > 55


every_family = pytest.mark.parametrize("family", families.ALL, ids=lambda family: family.name)


def required_call(family, parameters, attempt=0):
    """Says whether the grammar takes a call with the given arguments."""
    tool = histories.READ | {"parameters": parameters}
    conversation = conversation_of(
        "responses", histories.question("responses", tool, tool_choice="required")
    )
    grammar = constraint.grammars_for(conversation, family, thinks=True)[attempt]
    lark = f'%llguidance {{"allow_invalid_utf8": true}}\nstart: {grammar.start}\n{grammar.rules}'
    tokenizer = llguidance.LLTokenizer("byte")

    def accepts(arguments, before="", name="read"):
        call = fitting.ToolCall("", name, json.dumps(arguments, ensure_ascii=False))
        matcher = llguidance.LLMatcher(tokenizer, lark, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        text = before + family.calls[0].write([call])
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    return accepts


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@every_family
def test_the_grammar_of_a_required_call_takes_only_valid_calls(family):
    parameters = object_of(file={"type": "string"}, lines={"type": "integer"})
    accepts, markers = required_call(family, parameters | {"required": ["file"]}), family.reasoning
    assert accepts({"file": "a\n  α", "lines": 3})
    assert accepts({"file": "a"}, f"{markers.open}Hm.{markers.close}{markers.after_close}")
    assert not accepts({"file": "a"}, before="Sure! ")
    assert not accepts({"file": "a"}, name="write")
    assert not accepts({"lines": 3})
    assert not accepts({"file": "a", "lines": "many"})
    assert not accepts({"file": "a", "more": 1})
    if family.name == "qwen3_coder":  # the parser could not tell where such a value ends
        assert not accepts({"file": "a</parameter>\n<parameter>b"})


# A parameter's schema, a value that it takes, and one that it does not.
REAL_SCHEMAS = [
    ({"type": "string", "pattern": "^[a-z]+/[0-9]$", "maxLength": 5}, "ab/1", "abcd/1"),
    ({"type": "string", "pattern": "^(?!\\.)\\b(^a|b$)", "minLength": 1}, "a", ""),
    ({"type": "string", "enum": ["l", "r"], "nullable": True}, "l", "m"),
    ({"type": "INTEGER", "minimum": -(2**63), "maximum": 2**63 - 1}, 7, 0.5),
    ({"anyOf": [{"$ref": "#/$defs/Point"}, {"type": "null"}]}, {"x": 1}, {"x": "a"}),
    ({"type": "dict", "properties": {}}, {"any": 1}, [1]),
    ({"type": "array", "items": {"type": "float"}, "uniqueItems": True}, [0.5], ["a"]),
]


@every_family
def test_schemas_as_real_tools_have_them_are_enforced(family):
    definitions = {"$defs": {"Point": object_of(x={"type": "integer"})}}
    for schema, valid, invalid in REAL_SCHEMAS:
        accepts = required_call(family, object_of(v=schema) | definitions)
        assert (accepts({"v": valid}), accepts({"v": invalid})) == (True, False), schema
        assert required_call(family, object_of(v=schema) | definitions, attempt=1)({"v": valid})
    either = object_of(a={"type": "integer"}, b={"type": "integer"})
    accepts = required_call(
        family, either | {"required": [], "anyOf": [{"required": [key]} for key in "ab"]}
    )
    assert (accepts({"a": 1}), accepts({"b": 1}), accepts({})) == (True, True, False)
    assert required_call(family, None)({})
