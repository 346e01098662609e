"""What a model writes, and the reasoning, answer and calls that a client must get from it."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_console.backend.conversation.call_reader import CallReader
from mlx_console.backend.conversation.turns import ToolCall
from support.parsing import FAMILIES, parse

seeded = settings(derandomize=True, deadline=None, database=None)
BAD = ["bad_tool_call"]
OSLO = ("f", {"v": "Oslo"})


def tagged(name="f", **values):
    parameters = "".join(f"<parameter={key}>\n{v}\n</parameter>\n" for key, v in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def hermes(arguments='{"v": "Oslo"}', name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
WELL_FORMED = [
    ("qwen", "<think>\nHm.\n</think>\n\nHello.\n", [("reasoning", "Hm."), ("answer", "Hello.\n")]),
    ("qwen", "<think>\n\n</think>\n\nHi", [("answer", "Hi")]),
    ("qwen", "<think><think>\nHm.</think>Hi", [("reasoning", "Hm."), ("answer", "Hi")]),
    ("qwen", "  Use `<think>` tags.", [("answer", "  Use `<think>` tags.")]),
    ("qwen", "It begins with a <tool_call> tag.", [("answer", "It begins with a <tool_call> tag.")]),
    ("qwen", f"One.\n{hermes()}\nTwo.\n{hermes('{}', 'g')}\n", [("answer", "One."), OSLO, ("answer", "\nTwo."), ("g", {})]),
    ("qwen", f"<think>Try {hermes()}?</think>No.", [("reasoning", f"Try {hermes()}?"), ("answer", "No.")]),
    ("qwen", '<tool_call>{"arguments": {"v": "Oslo"}, "name": "f"}</tool_call>', [OSLO]),
    ("qwen", hermes('"{\\"v\\": \\"Oslo\\"}"'), [OSLO]),
    ("qwen", hermes("{}", "unknown"), [("unknown", {})]),
    ("qwen", 'Send {"name": "f", "arguments": {}} to it.', [("answer", 'Send {"name": "f", "arguments": {}} to it.')]),
    ("qwen3_coder", tagged(v="Oslo", n=3) + "\n" + tagged("g"), [("f", {"v": "Oslo", "n": 3}), ("g", {})]),
    ("gemma4", '<|channel>thought\nHm.\n<channel|><|tool_call>call:f{n:1,v:<|"|>a,"b"}<|"|>}<tool_call|><|tool_response>', [("reasoning", "Hm."), ("f", {"n": 1, "v": 'a,"b"}'})]),
    ("gemma4", '<|tool_call>call:g{x:[<|"|>a<|"|>,{y:true}],z:None}<tool_call|>', [("g", {"x": ["a", {"y": True}], "z": None})]),
    ("gpt_oss", f"{ANALYSIS}<|channel|>final<|message|>Hi.", [("reasoning", "Hm."), ("answer", "Hi.")]),
    ("gpt_oss", f'{ANALYSIS}<|channel|>commentary to=functions.f <|constrain|>json<|message|>{{"v":"Oslo"}}', [("reasoning", "Hm."), OSLO]),
    ("gpt_oss", '<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=functions.f<|channel|>commentary json<|message|>{"v":"Oslo"}<|call|>', [("answer", "Wait."), OSLO]),
    ("gpt_oss", '<|channel|>commentary json to=functions.f<|message|>{"v":"Oslo"}', [OSLO]),
    ("gpt_oss", "<|channel|>analysis<|message|>Hm.<|start|>assistant<|channel|>final<|message|>Hi.", [("reasoning", "Hm."), ("answer", "Hi.")]),
    ("gemma4", '<|tool_call>call:g{files:{src/a b.py:<|"|>x<|"|>}}<tool_call|>', [("g", {"files": {"src/a b.py": "x"}})]),
    ("llama3", 'Let me check.\n\n{"name": "f", "parameters": {"v": "Oslo"}}', [("answer", "Let me check."), OSLO]),
    ("qwen", f"Like this:\n```xml\n{hermes()}\n```\nShall I?", [("answer", f"Like this:\n```xml\n{hermes()}\n```\nShall I?")]),
    ("qwen", f"Like this:\n```\n{hermes()}\n```", [("answer", f"Like this:\n```\n{hermes()}\n```")]),
    ("qwen3_coder", f"Run `ls`:\n```\nls\n```\n{tagged(v='`a`')}", [("answer", "Run `ls`:\n```\nls\n```"), ("f", {"v": "`a`"})]),
    ("qwen3_coder", tagged(v="Oslo").replace("=v>", ' name="v">'), [OSLO]),
    ("glm", "<tool_call>f<arg_key>v</arg_key><arg_value>Oslo</arg_value></tool_call><tool_call>g</tool_call>", [OSLO, ("g", {})]),
    ("llama3", '<|python_tag|>{"type": "function", "name": "f", "parameters": {"v": "Oslo"}}; {"name": "g", "parameters": {}}', [OSLO, ("g", {})]),
    ("llama3", '{"name": "Ada", "parameters": 3}', [("answer", '{"name": "Ada", "parameters": 3}')]),
    ("mistral", '[THINK]Hm.[/THINK]So.[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{\n "v": "Oslo"\n}[TOOL_CALLS]g[ARGS]{}', [("reasoning", "Hm."), ("answer", "So."), OSLO, ("g", {})]),
    ("mistral_v3", '[TOOL_CALLS] [{"name": "f", "arguments": {"v": "Oslo"}, "id": "a1b2c3d4e"}]', [OSLO]),
    ("nemotron", '<TOOLCALL>[{"name": "f", "arguments": {"v": "Oslo"}}, {"name": "g", "arguments": {}}]</TOOLCALL>', [OSLO, ("g", {})]),
    ("lfm2", "<|tool_call_start|>[f(v='it\\'s\\n', n=-2), g(x=[True, None], from=\"a\")]<|tool_call_end|>Done.", [("f", {"v": "it's\n", "n": -2}), ("g", {"x": [True, None], "from": "a"}), ("answer", "Done.")]),
]  # fmt: skip
REPAIRED = [
    ("qwen3_coder", tagged(v="Oslo").removeprefix("<tool_call>\n"), [OSLO]),
    ("qwen3_coder", tagged(v="Oslo").removesuffix("\n</tool_call>"), [OSLO]),
    ("qwen3_coder", tagged(v="Oslo").replace("</function>\n", ""), [OSLO]),
    ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=v>\nOslo\n</tool_call>", [OSLO]),
    ("qwen3_coder", tagged(v="Oslo").replace("</parameter>\n", "") + "\n" + tagged(v="Oslo"), [OSLO, OSLO]),
    ("qwen3_coder", tagged(v="a", w="b").replace("</parameter>\n", "", 1), [("f", {"v": "a", "w": "b"})]),
    ("qwen3_coder", hermes(), [OSLO]),
    ("qwen", tagged(v="Oslo"), [OSLO]),
    ("qwen", hermes(name="functions.F"), [OSLO]),
    ("qwen", hermes('{"v": "Oslo",}'), [OSLO]),
    ("qwen", hermes("{'v': 'Oslo'}"), [OSLO]),
    ("qwen", hermes('{"v": "Oslo"'), [OSLO]),
    ("qwen", hermes('{"v": "Oslo"}}'), [OSLO]),
    ("qwen", hermes().removesuffix("</tool_call>"), [OSLO]),
    ("qwen", hermes('{"v": "a\n  b \\d+"}'), [("f", {"v": "a\n  b \\d+"})]),
    ("qwen", hermes('{"v": "say "hi" now"}'), [("f", {"v": 'say "hi" now'})]),
    ("qwen", '```json\n{"name": "f", "arguments": {"v": "Oslo"}}\n```', [OSLO]),
    ("qwen", hermes('{"v": "a" "w": "b"\n "n": 3}'), [("f", {"v": "a", "w": "b", "n": 3})]),
    ("qwen", hermes('{"v": "a"}, "n": 3'), [("f", {"v": "a", "n": 3})]),
    ("gpt_oss", '<|channel|>commentary to=functions.f <|constrain|>json{"v":"Oslo"}', [OSLO]),
    ("gemma4", '<|tool_call>call:f{v:<|"|>Oslo<|"|><tool_call|>', [OSLO]),
    ("glm", "<tool_call>f<arg_key>v</arg_key><arg_value>Oslo</tool_call>", [OSLO]),
    ("llama3", '<function=f>{"v": "Oslo"}</function>', [OSLO]),
    ("mistral", '[TOOL_CALLS]f[ARGS]{"v": "Oslo"', [OSLO]),
]  # fmt: skip
UNREADABLE = [
    ("qwen", "Well.\n<tool_call>\nplease read the file\n</tool_call>"),
    ("qwen", '<tool_call>\n{"tool": 5}\n</tool_call>'),
    ("qwen", '<tool_call>\n{"name": "f", "arguments": {"v": "never clos'),
    ("qwen", hermes('{"v": "print("a", "b")"}')),
    ("qwen", hermes("[1]")),
    ("qwen", hermes('{"v": ' + "[" * 60 + "]" * 60 + "}")),
    ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=v>\nhalf a fi"),
    ("lfm2", "<|tool_call_start|>[f('Oslo')]<|tool_call_end|>"),
    ("lfm2", '<|tool_call_start|>[f(v="echo "hi")]<|tool_call_end|>'),
    ("mistral", "[TOOL_CALLS]f[ARGS]Oslo"),
    ("mistral", '[TOOL_CALLS]f[ARGS]{"v": "const o = {a: "b"}'),
    ("qwen3_coder", tagged(v="a", n=3).replace("=n>", "=n")),
    (
        "glm",
        "<tool_call>f<arg_key>v</arg_key><arg_value>a</arg_value><arg_key>w</arg_key>b</arg_value></tool_call>",
    ),
]


@pytest.mark.parametrize(("family", "text", "parts"), WELL_FORMED)
def test_a_well_formed_reply(family, text, parts):
    assert parse(family, text) == (parts, [])


@pytest.mark.parametrize(("family", "text", "parts"), REPAIRED)
def test_a_call_that_is_clearly_meant_is_repaired(family, text, parts):
    assert parse(family, text) == (parts, BAD)


@pytest.mark.parametrize(("family", "text"), UNREADABLE)
def test_a_call_that_cannot_be_read_comes_as_text(family, text):
    parts, findings = parse(family, text)
    assert (parts, "bad_tool_call" in findings) == ([("answer", text)], True)


@pytest.mark.parametrize("bad", ['<tool_call>\n{"tool": 5}\n</tool_call>', hermes('{"v": "abc}')])
def test_an_unreadable_call_does_not_take_the_next_one_with_it(bad):
    assert parse("qwen", f"{bad}\n{hermes()}") == ([("answer", bad), OSLO], BAD)


def test_a_call_that_ends_unclosed_reasoning_is_made():
    parts, findings = parse("qwen3_coder", f"<think>Hm.\n{tagged(v='Oslo')}\n{tagged('g')}")
    assert (parts, "bad_tool_call" in findings) == ([("reasoning", "Hm."), OSLO, ("g", {})], True)


@pytest.mark.parametrize(("family", "text", "parts"), [r for r in REPAIRED if "<tool_c" in r[1]])
def test_many_malformed_calls_are_each_read_a_few_times(family, text, parts, monkeypatch):
    read, tries = CallReader.read, []
    monkeypatch.setattr(CallReader, "read", lambda *a: tries.append(1) or read(*a))
    assert parse(family, f"{text}\n" * 60)[0] == parts * 60
    assert len(tries) < 3 * len(parts) * 60


def test_with_no_tools_a_call_is_text():
    assert parse("qwen", hermes(), tools=[]) == ([("answer", hermes())], [])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen", "Hi</think>"),
        ("mistral", "Hi[/THINK]"),
        ("gemma4", "Hi<channel|>"),
        ("gemma4", "<|channel>thought\nHm."),
        ("gpt_oss", "<|channel|>analysis<|message|>Hm."),
        ("gpt_oss", f"<|channel|>final<|message|>Hi<|end|><|start|>assistant{ANALYSIS}"),
    ],
)
def test_stray_markers_are_noticed_in_every_family(family, text):
    assert parse(family, text)[1] == ["stray_think_tag"]


def written(family, *values):
    calls = [ToolCall("", "f", json.dumps({"v": value, "n": 7})) for value in values]
    return FAMILIES[family].calls[0].write(calls[:1] if family in ONE_CALL else calls)


ONE_CALL = ("gpt_oss", "llama3")
QUOTED = [
    "    indented\n\ttext  \n\n",
    "",
    "007",
    'tags = ("<think>", "</think>")',
    "about </tool_call> tags",
    "a </parameter> b </function> c </arg_value> d",
    "first\n</parameter>\n</function>\n</tool_call>\nlast",
    "<parameter=other>\nonly opened",
    f"Example:\n{tagged('g', x=1)}\n{tagged('g', x=2)}\nEnd.",
    hermes(),
    "[TOOL_CALLS]g[ARGS]{} <|tool_call>call:g{}<tool_call|>",
    "back\\slash \\n \"quotes\" 'too' 你好 🙂",
]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_string_arrives_exactly_as_written(family):
    for value in QUOTED:
        calls = [("f", {"v": value, "n": 7}), ("f", {"v": "next", "n": 7})]
        expected = calls[:1] if family in ONE_CALL else calls
        assert parse(family, written(family, value, "next")) == (expected, []), value


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_that_was_cut_off_never_looks_whole(family):
    values = (f"Example:\n{tagged('g', x=1)}\nEnd.", "next")
    text = written(family, *values)
    whole, _ = parse(family, text)
    unfinished = 0
    for end in range(len(text)):
        parts, findings = parse(family, text[:end], cut_off=True)
        calls = [part for part in parts if isinstance(part[1], dict)]
        assert (calls, findings) == (whole[: len(calls)], []), text[:end]
        for name, arguments in parts:
            if name == "f" and isinstance(arguments, str):
                unfinished += 1
                with pytest.raises(json.JSONDecodeError):
                    json.loads(arguments)
                assert parts[-1][0] == "answer" and text[:end].endswith(parts[-1][1])
    assert unfinished > 50


SAMPLES = [(family, text) for family, text, *_ in WELL_FORMED + REPAIRED + UNREADABLE]
SAMPLES += [(family, written(family, value, "x")) for family in FAMILIES for value in QUOTED[3:10]]
NOISE = ["<think>", "</think>", "\n", " ", "{", "}", '"', "\\ud800", "1e999", "```", "<|end|>", ","]


@st.composite
def replies(draw):
    """Real replies of one family, joined, with pieces taken out and put in."""
    family = draw(st.sampled_from(sorted(FAMILIES)))
    own = st.sampled_from([text for name, text in SAMPLES if name == family])
    text = "".join(draw(st.lists(own | st.sampled_from(NOISE), min_size=1, max_size=3)))
    for _ in range(draw(st.integers(0, 2))):
        at = draw(st.integers(0, len(text)))
        text = (
            text[:at] + draw(st.sampled_from(["", *NOISE])) + text[at + draw(st.integers(0, 9)) :]
        )
    return family, text[: draw(st.integers(0, len(text)) | st.just(len(text)))]


@settings(seeded, max_examples=800)
@given(replies(), st.lists(st.integers(0, 10_000)), st.booleans())
def test_a_reply_reads_the_same_wherever_it_is_cut_and_ended(reply, points, cut_off):
    family, text = reply
    edges = [0, *sorted(point % (len(text) + 1) for point in points), len(text)]
    pieces = [text[start:end] for start, end in itertools.pairwise(edges)]
    whole = parse(family, text, cut_off=cut_off)
    assert parse(family, pieces, cut_off=cut_off) == whole
    assert parse(family, list(text), cut_off=cut_off) == whole
    json.dumps(whole, allow_nan=False, ensure_ascii=False).encode()
