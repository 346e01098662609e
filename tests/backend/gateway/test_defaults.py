"""What a request gets where it says nothing, and what its less common fields mean."""

import json
import string

import pytest
from tokenizers import Tokenizer

from mlx_console.backend.catalog.publishers import recommendation_for
from mlx_console.backend.client.agents import Window
from mlx_console.backend.watch.reply_watch import ReplyWatch
from support import script, scripted, vocabularies
from support.running import text_of, user

LETTERS = string.ascii_uppercase + string.digits
QWEN_PLAIN = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5}
QWEN_THINKING = {"temperature": 1.0, "top_p": 0.95, "top_k": 20, "presence_penalty": 1.5}


@pytest.fixture(scope="module")
def under(own_models, real_templates):
    """Writes a model with a real template, whose logits are all 0 but for a bias."""

    def under(template, name=None, generation=None):
        folder = own_models / (name or template)
        if not folder.exists():
            scripted.write(folder, real_templates[template])
        if generation:
            (folder / "generation_config.json").write_text(json.dumps(generation))
        return folder.name

    return under


def sampling_of(console, model, **fields):
    console.chat(model, max_tokens=1, **fields)
    used = console.last()["parameters"]
    return {name: used[name] for name in used.keys() & {*QWEN_PLAIN, "min_p", "repetition_penalty"}}


def rendered(console, model, route="chat/completions", **fields):
    body = {"model": model, "input" if route == "responses" else "messages": user("Hi"), **fields}
    return console.api("POST", "render", body, route=route)["prompt"]


@pytest.fixture(scope="module")
def favouring(own_models, under):
    """A bias under which the model likes the letters almost equally, in their order."""
    tokenizer = Tokenizer.from_file(str(own_models / under("qwen2_5") / "tokenizer.json"))
    return lambda letters, best=20: {
        str(tokenizer.token_to_id(letter)): best - place / 100
        for place, letter in enumerate(letters)
    }


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty"])
def test_presence_and_frequency_count_the_whole_reply_and_no_prompt(console, favouring, name):
    fields = {"logit_bias": favouring(LETTERS), "max_tokens": len(LETTERS), name: 1.5}
    assert text_of(console.chat("qwen2_5", LETTERS[:5], **fields)) == LETTERS


def test_each_penalty_has_its_authors_formula(console, favouring):
    def margins(prompt, best=20, **penalty):
        """At each step, by how much the letter Z leads the letter 7, which lies far behind."""
        bias = favouring("Z", best) | favouring("7", 10)
        fields = {"logit_bias": bias, "max_tokens": 3, "logprobs": True, "top_logprobs": 2}
        tokens = console.chat("qwen2_5", prompt, **fields, **penalty)["choices"][0]["logprobs"]
        tops = [token["top_logprobs"] for token in tokens["content"]]
        return pytest.approx([top[0]["logprob"] - top[1]["logprob"] for top in tops], abs=1e-3)

    assert margins("Z", presence_penalty=2) == [10, 8, 8]
    assert margins("Z", frequency_penalty=2) == [10, 8, 6]
    assert margins("-", repetition_penalty=1.25) == [10, 6, 6]
    far_back = "Z" + "-" * 1000
    for _ in ("cold", "cached"):
        assert margins(far_back, repeat_penalty=1.25) == [6, 6, 6]
    assert console.last()["cached_tokens"] > 1000


def test_the_publishers_values_stand_in_and_follow_thinking(console, under):
    model = under("qwen3_5_think")
    assert sampling_of(console, model) == QWEN_THINKING
    assert sampling_of(console, model, enable_thinking=False) == QWEN_PLAIN
    console.set(model, top_k=5)
    assert sampling_of(console, model, top_p=0.5) == QWEN_THINKING | {"top_k": 5, "top_p": 0.5}
    page = console.http.get("/settings", params={"model": model}).text
    assert (
        "In effect: 0.7, or 1 with thinking, from the publisher&#39;s values for Qwen3.5." in page
    )
    assert "In effect: 5, from this setting." in page
    console.set(model, top_k=None)


def test_a_checkpoints_values_come_before_the_publishers(console, under):
    values = {"temperature": 0.5, "min_p": 0.1, "repetition_penalty": 1.05}
    model = under("glm4_7", "own-values", values)
    assert sampling_of(console, model) == values
    page = console.http.get("/settings", params={"model": model}).text
    assert "In effect: 1.05, from generation_config.json." in page
    console.do("unload", model)
    model = under("glm4_7", "own-greed", values | {"do_sample": False})
    assert sampling_of(console, model) == {"temperature": 0, "repetition_penalty": 1.05}
    console.do("unload", model)


@pytest.mark.parametrize(
    ("name", "template", "family"),
    [
        ("mine", "qwen3_5_nothink", "Qwen3.5 0.8B, 2B"),
        ("org/Qwen3.5-2B-4bit", "qwen3_5_think", "Qwen3.5 0.8B, 2B"),
        ("org/Qwen3.5-27B-4bit", "qwen2_5", "Qwen3.5"),
        ("mine", "qwen3", "Qwen3"),
        ("Qwen3-4B-Instruct-2507", "qwen3_instruct_2507", "Qwen3 Instruct"),
        ("DeepSeek-R1-0528-Qwen3-8B", "qwen3", "DeepSeek-R1"),
        ("Qwen3.5-0.8B-Base", "qwen3_5_nothink", None),
        ("mine", "glm4moe", "GLM-4.5"),
        ("GLM-4.6-4bit", "glm4moe", "GLM-4.6+"),
        ("mine", "glm5_3", "GLM-4.6+"),
        ("mine", "nemotron_3_nano", None),
        ("mine", "smollm2", None),
    ],
)
def test_a_family_is_known_by_its_name_or_its_template(real_templates, name, template, family):
    found = recommendation_for(name, real_templates[template])
    assert (found and found.family) == family


def test_thinking_is_the_templates_own_unless_someone_says(console, under):
    thinks, silent = "<think>\n", "<think>\n\n</think>\n\n"
    model, small = under("qwen3_5_think"), under("qwen3_5_nothink")
    assert rendered(console, model).endswith(thinks) and rendered(console, small).endswith(silent)
    console.do("unload", small)
    for off in (
        {"thinking": {"type": "disabled"}},
        {"thinking": False},
        {"reasoning": {"enabled": False}},
        {"reasoning": {"effort": "none"}},
        {"think": False},
    ):
        assert rendered(console, model, **off).endswith(silent), off
    console.set(model, thinking="off")
    assert rendered(console, model).endswith(silent)
    for on in ({"thinking": {"type": "enabled"}}, {"reasoning": {"effort": "low"}}):
        assert rendered(console, model, **on).endswith(thinks), on
    answer = console.chat(model, reasoning={"max_tokens": 7, "exclude": True, "summary": "auto"})
    shown = console.chat(model, think="low", seed=1)  # some draws are only line breaks
    assert "reasoning" in shown["choices"][0]["message"]
    assert "reasoning" not in answer["choices"][0]["message"]
    console.chat(model, reasoning={"max_tokens": 7, "summary": "auto"}, max_new_tokens=-1)
    assert console.last()["parameters"]["thinking_budget"] == 7
    assert console.last()["notes"] == ["These fields have no effect here: reasoning.summary."]
    console.set(model, thinking="auto")


@pytest.mark.parametrize(
    ("template", "levels"),
    [("glm5_2", "High High High High Max Max"), ("glm5_3", "Low Low High High Max Max")],
)
def test_an_effort_that_a_template_passes_over_becomes_its_nearest(
    console, under, template, levels
):
    asked = ("minimal", "low", "medium", "high", "xhigh", "max")
    for effort, level in zip(asked, levels.split(), strict=True):
        assert f"Effort: {level}<" in rendered(console, under(template), reasoning_effort=effort)
    console.do("unload", template)


def test_a_seed_of_minus_one_is_random(console):
    replies = {text_of(console.chat("text", temperature=2, seed=-1, max_tokens=20)) for _ in "abc"}
    assert len(replies) == 3 and console.last()["parameters"]["seed"] >= 0


@pytest.mark.parametrize(
    ("route", "fields", "name"),
    [
        ("chat/completions", {"min_tokens": 5}, "min_tokens"),
        ("chat/completions", {"guided_regex": "a+"}, "guided_regex"),
        ("chat/completions", {"system": "Be brief."}, "system"),
        ("chat/completions", {"thinking": {"type": "sometimes"}}, "thinking.type"),
        ("chat/completions", {"messages": [user("Hi")[0] | {"images": ["AA"]}]}, "messages[0].images"),
        ("responses", {"reasoning": {"exclude": True}}, "reasoning.exclude"),
        ("responses", {"prompt": {"id": "stored"}}, "prompt"),
        ("messages", {"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread"),
        ("messages", {"compaction": {"type": "summarize"}}, "compaction"),
    ],
)  # fmt: skip
def test_a_field_that_changes_the_meaning_is_refused_by_name(console, route, fields, name):
    body = {"model": "text", "input" if route == "responses" else "messages": user("Hi"), **fields}
    response = console.http.post(f"/v1/{route}", json=body)
    assert response.status_code == 400 and response.json()["error"]["message"].startswith(name)


def test_other_servers_names_are_served(console):
    body = {"model": "text", "input": "Hi", "max_tokens": 3, "thread": None}
    assert console.http.post("/v1/responses", json=body).json()["usage"]["output_tokens"] == 3
    begun = [*user("Hi"), {"role": "assistant", "content": "Well", "prefix": True}]
    assert rendered(console, "text", messages=begun).endswith("assistant\nWell")
    assert rendered(console, "text", "messages", thread={"type": "create"})
    shape = {"type": "json_object", "schema": {"const": {"a": 1}}}
    assert json.loads(text_of(console.chat("text", response_format=shape, max_tokens=20))) == {
        "a": 1
    }


MAIL = {"type": "string", "format": "email", "pattern": r"^(?!-)[a-z-]+@[a-z.]+$"}
RECORD = {"type": "object", "propertyNames": {"maxLength": 5}}
# Each with a value that fits, and one that only the check afterwards can fault.
MEMBERS = {
    "record": (RECORD | {"additionalProperties": {"type": "integer"}}, {"pears": 1}, {"quinces": 1}),
    "mail": (MAIL, "desk@example.org", "-desk@example.org"),
    "set": ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [1, 2], [3, 3]),
    "price": ({"type": "number", "multipleOf": 0.01, "not": {"const": 5}}, 19.99, 5),
    "huge": ({"type": "string", "maxLength": 2**53 - 1, "not": {"const": "no"}}, "yes", "no"),
    "other": ({"type": "string", "not": {"const": "no"}}, "yes", "no"),
    "letters": ({"type": "string", "pattern": r"^\p{Ll}+(?<!x)$"}, "été", "box"),
}  # fmt: skip


@pytest.mark.parametrize("name", MEMBERS)
def test_what_cannot_be_enforced_is_checked_afterwards(console, own_models, real_templates, name):
    member, *values = MEMBERS[name]
    if not (own_models / "forms").exists():
        replies = [json.dumps({n: v}, ensure_ascii=False) for n in MEMBERS for v in MEMBERS[n][1:]]
        biases = scripted.write(own_models / "forms", real_templates["qwen2_5"], replies)
        (own_models / "forms/biases.txt").write_text(json.dumps(biases))
    biases = json.loads((own_models / "forms/biases.txt").read_text())
    schema = {"type": "object", "properties": {name: member}, "required": [name]}
    shape = {"type": "json_schema", "json_schema": {"name": "form", "schema": schema}}
    for value, kinds in zip(values, ([], ["schema_mismatch"]), strict=True):
        reply = json.dumps({name: value}, ensure_ascii=False)
        answer = console.chat(
            "forms", logit_bias=biases[reply], response_format=shape, max_tokens=30
        )
        assert text_of(answer) == reply
        logged = console.last()
        assert ([one["kind"] for one in logged["findings"]], logged["flagged"]) == (
            kinds,
            bool(kinds),
        )
    assert "schema mismatch" in console.http.get(f"/requests/{logged['id']}").text


@pytest.mark.long
def test_a_reply_with_no_limit_takes_the_room_that_is_left_unless_it_loops(console, favouring):
    console.reload("qwen2_5", context_length=8600)
    sound = {"logit_bias": favouring(string.ascii_lowercase + "Ġ"), "temperature": 1, "seed": 0}
    usage = console.chat("qwen2_5", max_tokens=None, **sound)["usage"]
    assert usage["total_tokens"] == 8600 and usage["completion_tokens"] > 8192

    answer = console.chat("qwen2_5", max_tokens=None, logit_bias=favouring("Z"))
    assert answer["choices"][0]["finish_reason"] == "length" and len(text_of(answer)) <= 8192
    assert "only while it is not looping" in " ".join(console.last()["notes"])
    console.reload("qwen2_5", context_length=None)


def test_a_loop_counts_only_while_it_lasts():
    watch = ReplyWatch()
    seen = []
    for text in ("".join(script.CYCLE) * 9, vocabularies.CODE[:2000], "Try it once again. " * 30):
        watch.feed("answer", text)
        seen.append(watch.is_looping_now())
    assert seen == [True, False, True]


def test_agents_are_given_room_for_a_long_turn():
    assert Window.of(262_144, 10**6, None, False).output_tokens == 32_000
    assert Window.of(64_000, 10**6, None, False).output_tokens == 16_000
    assert Window.of(262_144, 10**6, 500, False).output_tokens == 500
