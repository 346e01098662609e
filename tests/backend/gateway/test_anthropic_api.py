"""The official Anthropic SDK against real workers."""

import base64
import json

import anthropic
import pytest

from support import script
from support.running import png, prose, user

TOOL = {"name": "get_weather", "description": script.TOOL["description"]}
TOOLS = [TOOL | {"input_schema": script.TOOL["parameters"]}]

pytestmark = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def ask(console, stream, max_tokens=30, **request):
    if not stream:
        return console.anthropic.messages.create(max_tokens=max_tokens, **request)
    with console.anthropic.messages.stream(max_tokens=max_tokens, **request) as events:
        return events.get_final_message()


def picture(colour):
    data = base64.b64encode(png(colour)).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def test_tool_round_trip(console, stream):
    messages = user(script.WEATHER)
    first = ask(console, stream, model="agent", messages=messages, tools=TOOLS)
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == (
        "tool_use",
        "get_weather",
        {"city": "Paris"},
    )
    result = {"type": "tool_result", "tool_use_id": call.id, "content": script.RESULT}
    messages += [{"role": "assistant", "content": first.content}, *user([result])]
    second = ask(console, stream, model="agent", messages=messages, tools=TOOLS)
    assert (second.model, second.stop_reason) == ("agent", "end_turn")
    assert second.content[0].text == "It is mild outside."
    logged = console.last()
    assert (logged["route"], logged["status"], logged["completion_tokens"]) == (
        "messages",
        "done",
        4,
    )


def test_thinking_is_a_block_of_its_own(console, stream):
    thinking = {"type": "enabled", "budget_tokens": 20}
    thought, answer = ask(
        console, stream, model="agent", messages=user(script.THINK), thinking=thinking
    ).content
    assert (thought.thinking, answer.text) == ("Let me see.", "Four.")


def test_stop_sequences(console, stream):
    request = {"model": "agent", "messages": user(script.LOOP), "stop_sequences": ["again and"]}
    answer = ask(console, stream, **request)
    assert (answer.stop_reason, answer.stop_sequence) == ("stop_sequence", "again and")
    assert answer.content[0].text == "I should check the file "


def test_json_schema(console, stream):
    shape = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    shape["additionalProperties"] = False
    config = {"format": {"type": "json_schema", "schema": shape}}
    answer = ask(console, stream, model="smollm", messages=user("Is it ok?"), output_config=config)
    assert json.loads(answer.content[0].text).keys() == {"ok"}


def test_counted_tokens_are_those_of_the_prompt_with_its_images(console, stream):
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    seen = {"type": "tool_result", "tool_use_id": "1", "content": [picture("green")]}
    messages = [*user([picture("red"), picture("blue")]), {"role": "assistant", "content": [call]}]
    request = {"model": "vision", "system": "Look.", "messages": [*messages, *user([seen])]}
    counted = console.anthropic.messages.count_tokens(**request).input_tokens
    assert console.last()["route"] == "messages/count_tokens"
    usage = ask(console, stream, max_tokens=2, **request).usage
    fresh = usage.input_tokens + (usage.cache_creation_input_tokens or 0)
    assert (
        counted == fresh + (usage.cache_read_input_tokens or 0) == console.last()["prompt_tokens"]
    )
    seen["content"].append(picture("white"))
    assert console.anthropic.messages.count_tokens(**request).input_tokens >= counted + 6


def test_sampling_varies_though_the_protocol_has_no_seed(console, stream):
    request = {"model": "vision", "messages": user("hello"), "extra_body": {"temperature": 1}}
    assert ask(console, stream, **request).content != ask(console, stream, **request).content


def test_errors_have_the_protocols_shape(console, stream):
    with pytest.raises(
        anthropic.BadRequestError, match=r"prompt is too long: 170\d\d tokens > 16384 maximum"
    ):
        ask(console, stream, model="vision", messages=user(prose(17_000)))
    with pytest.raises(anthropic.NotFoundError) as raised:
        ask(console, stream, model="claude-x", messages=user("hello"))
    assert raised.value.body["type"] == "error"
    assert raised.value.body["error"]["type"] == "not_found_error"
    with pytest.raises(anthropic.BadRequestError, match=r"tools\[0\]"):
        ask(
            console,
            stream,
            model="agent",
            messages=user("hi"),
            tools=[{"type": "web_search_20250305", "name": "w"}],
        )


def test_a_begun_reply_is_continued(console, stream):
    messages = [*user("Count."), {"role": "assistant", "content": "1, 2, 3, 4,"}]
    answer = ask(console, stream, model="smollm", messages=messages, max_tokens=6)
    assert answer.content[0].text == " 5, 6,"
    counted = console.anthropic.messages.count_tokens(model="smollm", messages=messages)
    assert counted.input_tokens == console.requests(limit=2)[1]["prompt_tokens"]


def test_the_earlier_name_of_the_output_format(console, stream):
    shape = {"type": "json_schema", "schema": {"enum": ["Oslo"]}}
    request = {"messages": user("Hello."), "extra_body": {"output_format": shape}}
    assert json.loads(ask(console, stream, model="smollm", **request).content[0].text) == "Oslo"
