"""`ID:name`: other reply defaults from the same worker."""

import pytest

from support import script
from support.running import user


def test_a_profile_changes_the_defaults_and_shares_the_worker(console):
    profiles = {"think": {"thinking": "forced"}, "warm": {"temperature": 0.5, "max_tokens": 2}}
    variables = {"enable_thinking": False}
    console.set("agent", profiles=profiles, aliases=["a*"], top_k=7, template_variables=variables)

    def ran_with(model, **fields):
        answer = console.chat(model, script.THINK, **{"max_tokens": None} | fields)
        assert (answer["model"], console.last()["model"]) == (model, "agent")
        return console.last()["parameters"]

    assert ran_with("agent").items() >= {"temperature": 0, "enable_thinking": False}.items()
    warm = {"temperature": 0.5, "max_tokens": 2, "top_k": 7, "profile": "warm"}
    assert ran_with("agent:warm").items() >= warm.items()
    assert ran_with("anything:warm", temperature=0.1)["temperature"] == 0.1
    assert ran_with("agent:think")["enable_thinking"] is True
    assert "profile" not in ran_with("another:7b")
    assert len(console.runs("agent")) == 1

    body = {"model": "agent:think", "messages": user(script.THINK)}
    assert "<think>" in console.api("POST", "render", body, route="chat/completions")["prompt"]
    assert {"agent:think", "agent:warm"} <= {model.id for model in console.openai.models.list()}
    assert console.openai.models.retrieve("agent:warm").id == "agent:warm"


def test_an_unknown_profile_is_refused_with_the_known_ones(console):
    console.set("text", profiles={"short": {"max_tokens": 1}})
    response = console.post("text:long")
    assert response.status_code == 404
    assert response.json()["error"]["message"] == "text has no profile 'long'. Its profiles: short."


@pytest.mark.parametrize(
    ("profiles", "words"),
    [
        ({"a:b": {}}, "A profile's name"),
        ({"small": {"kv_bits": 4}}, "'kv_bits' is not a reply default"),
        ({"nested": {"profiles": {}}}, "'profiles' is not a reply default"),
        ({"hot": {"temperature": 9}}, "In the profile 'hot': temperature"),
        ({"odd": {"thinking": "maybe"}}, "thinking must be one of"),
        ({"flat": 3}, "a JSON object"),
    ],
)
def test_a_bad_profile_is_not_saved(console, profiles, words):
    error = console.patch("other", profiles=profiles).json()["error"]
    assert error["field"] == "profiles" and words in error["message"]
    assert console.settings("other")["saved"]["profiles"] == {}
