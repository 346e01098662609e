"""How a client finds a model, and its way to the routes."""

import anthropic.types
import openai.types
import pytest

from support import rerankers


@pytest.fixture(scope="module", autouse=True)
def models(own_models, tiny):
    rerankers.write(own_models)
    for name in ("a-org/only", "a-org/twin", "b-org/twin", "a-org/text"):
        (own_models / name).parent.mkdir(exist_ok=True)
        (own_models / name).symlink_to(tiny / "text")


def listed(console):
    return {entry["id"]: entry for entry in console.http.get("/v1/models").json()["data"]}


def test_the_model_that_chatted_last_is_first_and_those_that_cannot_chat_are_last(console):
    console.chat("text", max_tokens=1)
    console.chat("agent", max_tokens=1)
    console.openai.embeddings.create(model="minilm", input="hello")
    entries = listed(console)
    assert list(entries)[:2] == ["agent", "text"]
    chats = [entry["kind"] in ("text", "vision") for entry in entries.values()]
    assert chats == sorted(chats, reverse=True)
    assert {name for name, entry in entries.items() if entry["loaded"]} >= {"agent", "minilm"}
    assert (entries["cross"]["kind"], entries["smollm"]["max_input_tokens"]) == ("reranker", 8192)

    def having(ability):
        return {name for name, one in entries.items() if one["capabilities"][ability]["supported"]}

    assert having("tool_calls") & {"agent", "text", "smollm", "minilm"} == {"agent"}
    assert having("image_input") & {"smolvlm", "smollm", "minilm"} == {"smolvlm"}


def test_both_sdks_read_the_list(console):
    entries = listed(console)
    for entry in entries.values():
        anthropic.types.ModelInfo.model_validate(entry)
        openai.types.Model.model_validate(entry)
    assert [model.id for model in console.anthropic.models.list()] == list(entries)
    assert console.anthropic.models.retrieve("a-org/only").display_name == "a-org/only"


def test_a_name_without_its_organisation_serves_if_only_one_has_it(console):
    console.set("a-org/only", profiles={"terse": {"max_tokens": 2}})
    for name in ("only", "only:terse", "only:latest", "a-org/only:terse:latest"):
        assert console.chat(name)["model"] == name
        assert console.last()["model"] == "a-org/only"
    console.set("agent", aliases=["t*"])
    for name in ("text", "text:latest"):
        console.chat(name)
        assert console.last()["model"] == "text"
    console.set("agent", aliases=[])
    response = console.post("twin")
    assert response.status_code == 404
    assert "a-org/twin, b-org/twin" in response.json()["error"]["message"]
    assert console.post("only" + ":latest" * 500).status_code == 404


@pytest.mark.parametrize(
    ("path", "hint"),
    [
        ("/v1/v1/messages", "take it off the base URL"),
        ("/v1/v1/models", "take it off the base URL"),
        ("/chat/completions", "base URL with /v1"),
        ("/api/tags", "host with /ollama"),
        ("/v1/api/chat", "host with /ollama"),
        ("/ollama/chat", "with /ollama/api"),
        ("/v1", "Not Found: POST /v1."),
        ("/no/such/thing", "Not Found: POST /no/such/thing."),
    ],
)
def test_an_unknown_path_answers_json_with_a_hint(console, path, hint):
    response = console.http.post(path, json={})
    assert response.status_code == 404
    assert hint in str(response.json()["error"])


def test_a_browser_still_gets_a_page(console):
    response = console.http.get("/no/such/thing", headers={"accept": "text/html"})
    assert (response.status_code, response.headers["content-type"][:9]) == (404, "text/html")
