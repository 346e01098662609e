"""Ollama's API, on the real engine. tests/clients runs its own client."""

import base64
import json
import math

import jsonschema
import pytest

from support import script
from support.running import image, png, screenshot, text_of, user

GREEDY = {"temperature": 0, "num_predict": 12}
TOOLS = [{"type": "function", "function": script.TOOL}]


def post(console, route, **body):
    return console.http.post(f"/ollama/api/{route}", json=body)


def ask(console, route, **body):
    """The whole answer, which the stream that is the default must agree with."""
    body = {"options": GREEDY} | body
    whole = post(console, route, **body, stream=False).raise_for_status().json()
    response = post(console, route, **body)
    assert response.headers["content-type"] == "application/x-ndjson"
    *pieces, last = lines = [json.loads(line) for line in response.text.splitlines()]
    assert [line["done"] for line in lines] == [False] * len(pieces) + [True]
    for name in ("done_reason", "prompt_eval_count", "eval_count"):
        assert last[name] == whole[name]
    assert last["total_duration"] >= last["eval_duration"] > 0
    said = whole.get("message", whole)
    streamed = [line.get("message", line) for line in lines]
    for name in ("content", "response", "thinking"):
        assert "".join(piece.get(name, "") for piece in streamed) == said.get(name, "")
    calls = [call["function"] for piece in streamed for call in piece.get("tool_calls", [])]
    assert calls == [call["function"] for call in said.get("tool_calls", [])]
    return whole


def test_two_turns_with_a_tool(console):
    messages = user(script.WEATHER)
    first = ask(console, "chat", model="agent:latest", messages=messages, tools=TOOLS)
    (call,) = first["message"]["tool_calls"]
    assert call["function"] == {"index": 0, "name": "get_weather", "arguments": {"city": "Paris"}}
    assert first["done_reason"] == "stop"
    result = {"role": "tool", "content": script.RESULT, "tool_name": "get_weather"}
    messages += [first["message"], result]
    second = ask(console, "chat", model="agent", messages=messages, tools=TOOLS)
    assert second["message"]["content"] == "It is mild outside."
    logged = console.last()
    assert (logged["route"], logged["model"], logged["status"]) == ("ollama/chat", "agent", "done")


def test_results_without_ids_answer_the_calls_that_they_name(console):
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("first", "second")]
    results = [{"role": "tool", "tool_name": n, "content": n.upper()} for n in ("second", "first")]
    messages = [*user("Go."), {"role": "assistant", "tool_calls": calls}, *results]
    ask(console, "chat", model="agent", messages=messages)
    prompt = console.http.post(f"/requests/{console.last()['id']}/prompt").text
    assert prompt.index("FIRST") < prompt.index("SECOND")


def test_reasoning_is_apart_and_think_reaches_the_template(console):
    answer = ask(console, "generate", model="agent", prompt=script.THINK, think=True)
    assert (answer["thinking"], answer["response"]) == ("Let me see.", "Four.")
    assert console.last()["parameters"]["enable_thinking"] is True


def test_generate_is_a_chat_and_with_raw_a_completion(console):
    messages = [{"role": "system", "content": "Be brief."}, *user("hello")]
    expected = console.chat("text", messages, temperature=0, max_tokens=12)
    answer = ask(console, "generate", model="text", system="Be brief.", prompt="hello")
    assert (answer["response"], answer["done_reason"]) == (text_of(expected), "length")
    expected = console.openai.completions.create(
        model="text", prompt="hello", temperature=0, max_tokens=12
    )
    answer = ask(console, "generate", model="text", prompt="hello", raw=True)
    assert (answer["response"], answer["prompt_eval_count"]) == (expected.choices[0].text, 5)


def test_options_take_effect_or_are_noted(console):
    idle = {"num_ctx": 2048, "repeat_last_n": 64, "mirostat": 0, "tfs_z": 1.0}
    used = {"seed": 7, "temperature": 0.5, "top_k": 5, "num_predict": 4, "repeat_penalty": 1.1}
    ask(console, "chat", model="text", messages=user("hello"), options=used | idle, keep_alive="5m")
    logged = console.last()
    assert logged["parameters"].items() >= used.items()
    assert logged["completion_tokens"] == 4
    assert all(name in str(logged["notes"]) for name in ("num_ctx", "repeat_last_n", "keep_alive"))
    options = {"temperature": 0, "stop": ["mild"], "num_predict": -1}
    messages = [*user(script.WEATHER), {"role": "assistant", "content": "It is "}]
    ask(console, "chat", model="agent", messages=messages, options=options)
    assert console.last()["parameters"]["continue_reply"] is True


def test_a_format_is_enforced(console):
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "type": "object"}
    schema["additionalProperties"] = False
    options = {"temperature": 0, "num_predict": 200}
    answer = ask(console, "generate", model="text", prompt="hello", format=schema, options=options)
    jsonschema.validate(json.loads(answer["response"]), schema)
    answer = ask(console, "generate", model="text", prompt="hello", format="json")
    assert answer["response"].lstrip().startswith("{")


def test_an_image_is_seen_as_on_openais_route(console):
    content = [image("red"), {"type": "text", "text": "What?"}]
    expected = console.chat("vision", user(content), temperature=0, max_tokens=12)
    images = [base64.b64encode(png("red")).decode()]
    message = {"role": "user", "content": "What?", "images": images}
    chat = ask(console, "chat", model="vision", messages=[message])
    generated = ask(console, "generate", model="vision", prompt="What?", images=images)
    assert chat["message"]["content"] == generated["response"] == text_of(expected)
    assert "images" not in console.last()["parameters"]


def test_an_image_is_not_counted_as_text(console):
    large = screenshot(1, 7_000_000).partition(",")[2]
    error = post(console, "generate", model="text", prompt="What?", images=[large]).json()["error"]
    assert error == "images[0]: text is a text model, and cannot read an image."


def test_embeddings(console):
    texts = ["one", "two"]
    expected = console.openai.embeddings.create(model="minilm", input=texts).data
    answer = post(console, "embed", model="minilm", input=texts, options={"stop": ["a"]}).json()
    assert answer["embeddings"] == [pytest.approx(one.embedding, abs=1e-5) for one in expected]
    (short,) = post(console, "embed", model="minilm", input="one", dimensions=8).json()[
        "embeddings"
    ]
    assert (len(short), math.hypot(*short)) == (8, pytest.approx(1))
    earlier = post(console, "embeddings", model="minilm", prompt="one").json()
    assert earlier["embedding"] == pytest.approx(expected[0].embedding, abs=1e-5)
    assert post(console, "embed", model="minilm", input="a " * 999, truncate=False).is_client_error


def test_a_logged_request_is_replayed_and_exported(console):
    options = {"temperature": 1, "num_predict": 8}
    for fields in ({}, {"raw": True}):
        post(console, "generate", model="text", prompt="hello", options=options, **fields)
        number = console.last()["id"]
        assert "/ollama/api/generate " in console.http.get(f"/requests/{number}/curl").text
        assert "/ollama/api/generate ·" in console.http.get(f"/requests/{number}").text
        console.http.post(f"/requests/{number}/replay")
        again = console.last_when("done", "failed")["id"]
        first, second = (console.api("GET", f"requests/{n}") for n in (number, again))
        assert again > number and first["reply"] == second["reply"]
    newest = json.loads(console.http.get("/requests/export.jsonl").text.splitlines()[0])
    assert "messages" in newest


def test_models_are_listed_shown_loaded_and_unloaded(console):
    def names(route):
        return [one["name"] for one in console.http.get(f"/ollama/api/{route}").json()["models"]]

    assert post(console, "generate", model="agent", stream=False).json()["done_reason"] == "load"
    assert names("tags")[0] == names("ps")[0] == "agent"
    assert {"minilm", "smollm"} < set(names("tags"))
    unloaded = post(console, "chat", model="agent", messages=[], keep_alive=0).json()
    assert unloaded["done_reason"] == "unload" and "agent" not in names("ps")
    shown = {
        name: post(console, "show", model=name).json() for name in ("agent", "smolvlm", "minilm")
    }
    assert [one["capabilities"] for one in shown.values()] == [
        ["completion", "tools"],
        ["completion", "vision"],
        ["embedding"],
    ]
    facts = post(console, "show", name="smollm").json()["model_info"]
    assert facts[f"{facts['general.architecture']}.context_length"] == 8192
    assert console.http.get("/ollama").text == "Ollama is running"
    assert console.http.get("/ollama/api/version").json()["version"]
    body = console.body("text", "hello")
    assert console.http.post("/ollama/v1/chat/completions", json=body).json()["choices"]


@pytest.mark.parametrize(
    ("route", "fields", "status", "words"),
    [
        ("pull", {}, 400, "'pull' is not served"),
        ("create", {}, 400, "'create' is not served"),
        ("show", {"model": "nobody"}, 404, "nobody"),
        ("show", {"model": None}, 400, "model is missing"),
        ("chat", {"model": "nobody", "messages": user("a")}, 404, "nobody"),
        ("chat", {"model": "nobody"}, 404, "nobody"),
        ("chat", {"messages": [{"role": "robot"}]}, 400, "messages[0].role"),
        ("chat", {"messages": user("a"), "options": 3}, 400, "options"),
        ("chat", {"messages": user("a"), "options": {"mirostat": 2}}, 400, "mirostat=2"),
        ("chat", {"messages": user("a"), "options": {"top_p": "high"}}, 400, "top_p"),
        ("chat", {"messages": user("a"), "format": "xml"}, 400, "format"),
        ("chat", {"model": "minilm", "messages": user("a")}, 400, "/ollama/api/chat cannot use"),
        ("generate", {"prompt": "a", "context": [1]}, 400, "context=[1]"),
        ("generate", {"prompt": "a", "template": "{{ .Prompt }}"}, 400, "template="),
        ("generate", {"prompt": "a", "raw": True, "system": "b"}, 400, "system cannot"),
        ("generate", {"model": "vision", "images": ["a.png"]}, 400, "images[0] is not valid"),
        ("embed", {"input": "a"}, 400, "kind 'text'"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(console, route, fields, status, words):
    response = post(console, route, **{"model": "text"} | fields)
    assert response.status_code == status
    assert words in response.json()["error"]
    assert isinstance(response.json()["error"], str)


def test_a_suffix_reaches_the_model_or_is_refused_by_it(console):
    error = post(console, "generate", model="text", prompt="a", suffix="b").json()["error"]
    assert error.startswith("suffix") and console.last()["route"] == "ollama/generate_raw"
