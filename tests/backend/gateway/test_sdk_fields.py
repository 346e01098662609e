"""What the SDKs' request types allow, and what clients send on their defaults."""

import json

import jsonschema
import pytest

from support import script
from support.histories import ROUTES, question, required, said
from support.running import user

PICK = {
    "name": "pick",
    "description": "Pick a side.",
    "parameters": {
        "type": "object",
        "properties": {"side": {"enum": ["l", "r"]}},
        "required": ["side"],
        "additionalProperties": False,
    },
}
WEATHER = {"type": "function", **script.TOOL}
ASKING = {"model": "agent", "temperature": 0, "max_output_tokens": 30}


def prompt_of(console, route, body):
    return console.api("POST", "render", {"model": "agent"} | body, route=route)["prompt"]


@pytest.mark.parametrize("route", ROUTES)
def test_optional_tools_are_left_out_for_a_model_that_cannot_call(console, route):
    with_tools, without = (
        said(console, route, question(route, *tools, limit=5, model="text", temperature=0))
        for tools in ([PICK], [])
    )
    assert with_tools == without
    plain, _, noted, _ = console.requests(limit=4)
    assert noted["prompt_tokens"] == plain["prompt_tokens"]
    assert "The tools were left out" in noted["notes"][0]


@pytest.mark.parametrize("route", ROUTES)
def test_such_a_model_makes_a_required_call_by_grammar(console, route):
    body = question(route, PICK, model="text", temperature=0, parallel_tool_calls=False)
    body |= required(route)
    if route == "messages":
        body["tool_choice"] = {"type": "any", "disable_parallel_tool_use": True}
    ((name, arguments),) = said(console, route, body)
    assert name == "pick"
    jsonschema.validate(json.loads(arguments), PICK["parameters"])
    assert console.last()["findings"] == []
    assert "Pick a side." in prompt_of(console, route, body)


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_are_offered(console, mode):
    allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "pick"}}]}
    choices = {
        "chat/completions": {"type": "allowed_tools", "allowed_tools": allowed},
        "responses": {
            "type": "allowed_tools",
            "mode": mode,
            "tools": [{"type": "function", "name": "pick"}],
        },
    }
    for route, choice in choices.items():
        body = question(route, script.TOOL, PICK, model="agent", tool_choice=choice)
        prompt = prompt_of(console, route, body)
        assert "pick" in prompt and "get_weather" not in prompt
        if mode == "required":
            assert {name for name, _ in said(console, route, body | {"seed": 1})} == {"pick"}
        body = question(route, script.TOOL, model="agent", tool_choice=choice)
        assert "'pick'" in console.http.post(f"/v1/{route}", json=body).json()["error"]["message"]


def test_a_refusal_is_what_the_assistant_said(console):
    def history(**reply):
        return [*user("Do it."), {"role": "assistant", **reply}, *user("Why?")]

    plain = prompt_of(console, "chat/completions", {"messages": history(content="I will not.")})
    part = [{"type": "refusal", "refusal": "I will not."}]
    for route, body in (
        ("chat/completions", {"messages": history(content=part)}),
        ("chat/completions", {"messages": history(content=None, refusal="I will not.")}),
        ("chat/completions", {"messages": history(content="I will not.", refusal=None)}),
        ("responses", {"input": history(content=part), "truncation": "auto"}),
    ):
        assert prompt_of(console, route, body) == plain


def test_items_that_add_tools_or_tell_the_time_reach_the_prompt(console):
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [WEATHER]},
        {"type": "current_time_reminder", "id": "time_1", "current_time": "noon"},
        *user("Hello."),
    ]
    prompt = prompt_of(console, "responses", {"input": items})
    assert "get_weather" in prompt and "noon" in prompt


def test_anthropics_examples_and_its_other_word_for_no_thinking(console):
    body = question("messages", PICK, thinking={"type": "between_tools"}, model="agent", limit=1)
    body["tools"][0]["input_examples"] = [{"side": "l"}]
    assert '{"side": "l"}' in prompt_of(console, "messages", body)
    console.http.post("/v1/messages", json=body).raise_for_status()
    assert console.last()["parameters"]["enable_thinking"] is False


def test_anthropics_usage_counts_the_reasoning(console):
    def thinking_tokens(text):
        reply = console.anthropic.messages.create(
            model="agent", max_tokens=20, messages=user(text), extra_body={"temperature": 0}
        )
        return reply.usage.output_tokens_details.thinking_tokens

    assert thinking_tokens(script.THINK) > 0 == thinking_tokens(script.BRIEF)


@pytest.mark.parametrize("stream", [False, True])
def test_a_responses_logprobs_are_those_of_its_answer(console, stream):
    wishes = {"include": ["message.output_text.logprobs"], "top_logprobs": 2, "stream": stream}
    response = console.openai.responses.create(input=script.THINK, **ASKING, **wishes)
    if stream:
        *_, last = response
        response = last.response
    (token,) = response.output[-1].content[0].logprobs
    assert (token.token, len(token.top_logprobs)) == ("Four.", 2)


def two_turns(console):
    """A history with references, and the same with the items themselves."""
    responses = console.openai.responses
    thought = responses.create(input=script.THINK, **ASKING)
    called = responses.create(input=script.WEATHER, tools=[WEATHER], **ASKING)
    assert [item.type for item in thought.output + called.output] == [
        "reasoning",
        "message",
        "function_call",
    ]
    result = {"type": "function_call_output", "call_id": called.output[0].call_id, "output": "18"}

    def history(form):
        first, second = ([form(item) for item in one.output] for one in (thought, called))
        return {"input": [*user(script.THINK), *first, *user(script.WEATHER), *second, result]}

    whole = history(lambda item: item.to_dict())
    return history(lambda item: {"type": "item_reference", "id": item.id}), whole


def test_a_reference_stands_for_its_item_also_after_a_restart(console):
    referring, whole = two_turns(console)
    expected = prompt_of(console, "responses", whole)
    assert prompt_of(console, "responses", referring) == expected
    counted = console.openai.responses.input_tokens.count(model="agent", **referring)
    answered = console.openai.responses.create(**ASKING, **referring)
    assert counted.input_tokens == answered.usage.input_tokens
    logged = console.api("GET", f"requests/{console.last()['id']}")
    assert "item_reference" not in json.dumps(logged["body"])
    console.restart()
    assert prompt_of(console, "responses", referring) == expected
    console.openai.responses.delete("resp_" + referring["input"][1]["id"][3:-1])
    assert console.http.post("/v1/responses", json=ASKING | referring).status_code == 404


def test_the_item_of_a_stopped_reply_is_kept_without_the_log(console):
    console.set(store_bodies=False)
    with console.openai.responses.create(model="text", input="Go.", stream=True) as events:
        item_id = next(one.item_id for one in events if one.type == "response.output_text.delta")
    console.last_when("cancelled")
    console.set(store_bodies=True)
    history = [*user("Go."), {"id": item_id}, *user("Again.")]
    assert prompt_of(console, "responses", {"input": history}).count("assistant") == 2


def test_a_response_is_fetched_until_it_is_deleted(console):
    responses = console.openai.responses
    made = responses.create(input=script.THINK, metadata={"topic": "sums"}, **ASKING)
    assert responses.retrieve(made.id) == made
    assert made.metadata == {"topic": "sums"}
    responses.delete(made.id)
    unstored = responses.create(input=script.THINK, store=False, **ASKING)
    for gone in (made, unstored):
        path = f"/v1/responses/{gone.id}"
        assert [console.http.get(path).status_code, console.http.delete(path).status_code] == [
            404
        ] * 2
        body = ASKING | {"input": [*user("Hello."), {"id": gone.output[-1].id}]}
        error = console.http.post("/v1/responses", json=body).json()["error"]
        assert (error["code"], error["param"]) == ("item_not_found", "input[1].id")


@pytest.mark.parametrize("name", ["msg_", "x", f"msg_{'f' * 32}0", f"fc_{'0' * 32}9", "rs_é" * 20])
def test_an_item_that_never_was_is_refused_by_its_place(console, name):
    body = ASKING | {"input": [{"type": "item_reference", "id": name}]}
    response = console.http.post("/v1/responses", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (404, "input[0].id")


def test_a_count_that_its_model_cannot_make_is_refused(console):
    response = console.http.post(
        "/v1/responses/input_tokens", json={"model": "minilm", "input": "a"}
    )
    assert (response.status_code, response.json()["error"]["param"]) == (400, "model")


def test_an_empty_text_among_embeddings_has_its_vector(console):
    def vectors(texts):
        answer = console.openai.embeddings.create(model="minilm", input=texts)
        return [entry.embedding for entry in answer.data]

    before, empty, after = vectors(["one", "", "two"])
    assert [before, after] == [pytest.approx(one, abs=1e-5) for one in vectors(["one", "two"])]
    assert empty == pytest.approx(vectors(" ")[0], abs=1e-5)
