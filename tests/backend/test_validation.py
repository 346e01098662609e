"""A refusal names the field and all that it allows, in our words and in both languages."""

import pytest

from mlx_console.backend.errors import BadRequest, InvalidSetting
from mlx_console.backend.protocols import PROTOCOLS
from mlx_console.backend.settings.schema import ConsoleSettings, ModelSettings
from mlx_console.backend.settings.wording import setting_in_words
from mlx_console.web.languages import CHINESE, translate

EVERY_SETTING = [
    (schema, name) for schema in (ModelSettings, ConsoleSettings) for name in schema.options
]
ODD_VALUES = [-1e30, 10**400, float("nan"), float("inf"), [[1]], {"a": float("nan")}, "x" * 5000]
CHAT = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}


def refusal(schema, name, value):
    with pytest.raises(InvalidSetting) as raised:
        schema().changed({name: value})
    assert raised.value.field == name
    return raised.value.message


def test_every_setting_refuses_with_all_that_it_allows():
    for schema, name in EVERY_SETTING:
        for value in ODD_VALUES:
            message = refusal(schema, name, value)
            assert message.startswith(f"{name} must be {schema.allowed_values(name)}")
            assert len(message) < 250
            assert "必须是" in translate(message, CHINESE)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("max_concurrent", "0", "a whole number from 1 to 256, not 0."),
        ("max_concurrent", "1.5", "a whole number from 1 to 256, not '1.5'."),
        ("max_concurrent", "", "a whole number from 1 to 256, not ''."),
        ("prefill_step_size", "70,000", "a whole number from 16 to 65,536 tokens, not 70000."),
        (
            "top_p",
            "nan",
            "a number above 0 and up to 1, not 'nan'. It can also be left empty (the model's own).",
        ),
        ("thinking", "maybe", "one of auto, off, on, forced, not 'maybe'."),
        ("pinned", "2", "true or false, not '2'."),
        ("engine", "", "text of 1 to 100 characters, not ''."),
        ("aliases", "a," * 101, "a list of at most 100 texts."),
        (
            "template_variables",
            '{"a": NaN}',
            'a JSON object of at most 100 keys, such as {"reasoning_effort": "high"}, '
            """not '{"a": NaN}'.""",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_a_typed_value_is_refused_in_plain_words(name, text, expected):
    with pytest.raises(InvalidSetting) as raised:
        ModelSettings().changed({name: ModelSettings.parse(name, text)})
    assert (raised.value.message, raised.value.field) == (f"{name} must be {expected}", name)


def test_a_profile_is_refused_in_the_same_words():
    message = refusal(ModelSettings, "profiles", {"hot": {"temperature": 3}})
    assert "'hot': temperature must be a number from 0 to 2, not 3." in message


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"top_p": 2}, "top_p must be a number from 0 to 1."),
        ({"n": "two"}, "n must be a whole number from 1 to 128."),
        ({"top_k": -5}, "top_k must be a whole number of at least -1."),
        ({"stream": "yes"}, "stream must be true or false."),
        ({"messages": []}, "messages must be a list that is not empty."),
        ({"messages": [5]}, "messages[0] must be a JSON object."),
        ({"messages": [{"content": "hi"}]}, "messages[0].role is required."),
        (
            {"messages": [{"role": "user", "content": 5}]},
            "messages[0].content must be text, or a list.",
        ),
        (
            {"stop": ["a"] * 65},
            "stop must be text of 1 to 1,000 characters, or a list of at most 64 texts.",
        ),
        ({"logit_bias": {"5": 101}}, "logit_bias.5 must be a number from -100 to 100."),
    ],
)
def test_a_request_is_refused_with_the_fields_whole_range(changes, expected):
    with pytest.raises(BadRequest) as raised:
        PROTOCOLS["chat/completions"].validate(CHAT | changes)
    assert (raised.value.message, raised.value.field) == (expected, expected.split()[0])


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("temperature", None, "Temperature: the model's own"),
        ("hot_cache_gb", None, "RAM for the cache (GB): automatic"),
        ("hot_cache_gb", 0, "RAM for the cache (GB): 0"),
        ("ssd_cache", False, "SSD cache: off"),
        ("machines", [], "Machines: this one alone"),
        ("aliases", ["a", "b*"], "Aliases: a, b*"),
        (
            "profiles",
            {"plain": {}, "deep": {"top_k": None, "stop_loops": True}},
            "Profiles: plain, deep (Top k: the model's own, Stop looping replies: on)",
        ),
    ],
)
def test_a_value_is_worded_by_what_it_means(name, value, expected):
    assert setting_in_words(name, value) == expected


def test_our_words_are_translated_and_a_persons_are_not():
    assert translate(setting_in_words("ssd_cache", False), CHINESE) == "SSD 缓存：关闭"
    assert translate(setting_in_words("adapter", "off"), CHINESE) == "LoRA 适配器：off"
