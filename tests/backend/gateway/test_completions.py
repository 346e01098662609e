"""What editors and evaluations ask for: a suffix, logprobs, choices, a warm cache, and tokens."""

import json
from collections import defaultdict

import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from mlx_console.backend.settings.saved import DEFAULTS
from support import script, scripted
from support.keys import new_holder
from support.other_server import OtherServer
from support.running import command, image, prose, text_of, until, user

long = pytest.mark.long
FIM = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_pad|>")
THOUGHT = "<think>Да, 四十二.</think>"
ANSWER = "Four."


def post(console, route, status=200, **body):
    response = console.http.post(f"/v1/{route}", json={"model": "text"} | body)
    assert response.status_code == status, response.text
    return response.json() if status == 200 else response.json()["error"]


def chunks_of(console, route, **body):
    response = console.http.post(f"/v1/{route}", json={"model": "text", "stream": True} | body)
    *events, last = [line[6:] for line in response.text.splitlines() if line.startswith("data: ")]
    assert last == "[DONE]", response.text
    return list(map(json.loads, events))


def complete(console, stream=False, **body):
    """A stream is joined into the answer that it stands for."""
    if not stream:
        return post(console, "completions", **body)
    *chunks, last = chunks_of(
        console, "completions", stream_options={"include_usage": True}, **body
    )
    assert len({chunk["id"] for chunk in [*chunks, last]}) == 1
    choices = {}
    for (piece,) in (chunk["choices"] for chunk in chunks):
        choice = choices.setdefault(piece["index"], {"text": "", "logprobs": defaultdict(list)})
        assert not choice.get("finish_reason")
        choice["text"] += piece["text"]
        choice["finish_reason"] = piece["finish_reason"]
        for name, column in (piece["logprobs"] or {}).items():
            choice["logprobs"][name] += column
    return {"choices": [choices[index] for index in range(len(choices))], "usage": last["usage"]}


def texts_of(answer):
    return [choice["text"] for choice in answer["choices"]]


@pytest.fixture(scope="module")
def coder(own_models):
    """It fills in any middle alike, and its padding is second only to its end. It adds a BOS."""
    folder = own_models / "coder"
    cues = {"<|fim_middle|>": "return a + b", "<|im_start|>": THOUGHT}
    leads = {THOUGHT: [ANSWER]}
    scripted.write(
        folder, "{{ messages[0].content }}<|im_start|>", cues=cues, control=FIM, leads=leads
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    weights = load_file(folder / "model.safetensors")
    head = weights["lm_head.weight"]
    head[tokenizer.token_to_id("<|fim_pad|>")] = 0.99 * head[0]
    save_file(weights, folder / "model.safetensors", {"format": "mlx"})
    opening = [(scripted.END, 0)]
    tokenizer.post_processor = processors.TemplateProcessing(f"{scripted.END} $A", None, opening)
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def test_a_suffix_is_filled_in_and_quoted_tokens_stay_text(console, coder):
    asked = {"model": "coder", "prompt": "a<|fim_suffix|>", "suffix": "<|fim_middle|>b"}
    answer = complete(console, **asked)
    assert (texts_of(answer), answer["choices"][0]["finish_reason"]) == (["return a + b"], "stop")
    assert "&lt;|fim_middle|&gt;b" in console.http.get(f"/requests/{console.last()['id']}").text
    names = post(console, "tokenize", **asked, return_token_strs=True)["token_strs"]
    prefix, suffix = asked["prompt"], asked["suffix"]
    assert names == [scripted.END, FIM[0], *prefix, FIM[1], *suffix, "<|fim_middle|>"]
    assert answer["usage"]["prompt_tokens"] == len(names)
    assert texts_of(complete(console, model="coder", prompt="", suffix="b")) == ["return a + b"]

    padding = {str(coder.token_to_id("<|fim_pad|>")): 100}
    asked = {"model": "coder", "prompt": "<|fim_middle|>", "logit_bias": padding, "max_tokens": 5}
    assert "b<|fim_pad|>" in texts_of(complete(console, **asked))[0]
    padded = complete(console, **asked, suffix="b")["choices"][0]
    assert (padded["text"], padded["finish_reason"]) == ("return a + b", "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_an_echo_has_a_column_entry_for_each_token_even_those_with_no_text(console, coder, stream):
    """lm-eval drops the last entry, whatever it is."""
    prompt = "né<|fim_middle|>"
    answer = complete(console, stream, model="coder", prompt=prompt, echo=True, logprobs=1)
    (choice,) = answer["choices"]
    logprobs = choice["logprobs"]
    assert choice["text"] == prompt + "return a + b"
    parts = ["bytes:\\xc3", "bytes:\\xa9"]
    assert logprobs["tokens"] == ["", "n", *parts, "<|fim_middle|>", "retur", "n a +", " b", ""]
    assert logprobs["text_offset"] == [0, 0, 1, 1, 2, 16, 21, 26, 28]
    assert len(logprobs["token_logprobs"]) == answer["usage"]["total_tokens"]
    assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
    columns = zip(
        *(logprobs[n][1:] for n in ("tokens", "token_logprobs", "top_logprobs")), strict=True
    )
    assert all(likeliest[token] == value for token, value, likeliest in columns)


@pytest.mark.parametrize("stream", [False, True])
def test_prompts_in_every_form_give_the_choices_that_each_gives_alone(console, stream):
    prompts = [prose(40, seed) for seed in range(3)]
    ids = [post(console, "tokenize", prompt=prompt)["tokens"] for prompt in prompts]
    asked = {"max_tokens": 4, "echo": True, "logprobs": 2}
    alone = [complete(console, prompt=prompt, **asked)["choices"][0] for prompt in prompts]
    for given in (prompts, ids):
        answer = complete(console, stream, prompt=given, n=2, **asked)
        assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (120, 24)
        for index, choice in enumerate(answer["choices"]):
            expected = alone[index // 2]
            assert choice["text"] == expected["text"] == "".join(choice["logprobs"]["tokens"])
            values = pytest.approx(expected["logprobs"]["token_logprobs"][1:], abs=1e-3)
            assert choice["logprobs"]["token_logprobs"][1:] == values
    bare = complete(console, stream, prompt=ids[0], max_tokens=4, logprobs=0)["choices"][0]
    assert bare["text"] == alone[0]["text"][40:]
    assert bare["logprobs"]["text_offset"] == [40, 41, 42, 43]
    assert [len(likeliest) for likeliest in bare["logprobs"]["top_logprobs"]] == [1] * 4
    echoed = complete(console, stream, prompt=ids[0], max_tokens=0, echo=True)
    assert texts_of(echoed) == prompts[:1]


REFUSED = [
    ("completions", {"prompt": "a", "suffix": "b"}, "suffix"),
    ("completions", {"prompt": "a", "suffix": "b", "echo": True}, "suffix"),
    ("completions", {"prompt": [1], "suffix": "b"}, "suffix"),
    ("completions", {"prompt": ["a", ""]}, "prompt"),
    ("completions", {"prompt": []}, "prompt"),
    ("completions", {"prompt": ["a"] * 2049}, "prompt"),
    ("completions", {"prompt": ["a"] * 17, "n": 128}, "n"),
    ("completions", {"prompt": [5, 10**6]}, "prompt"),
    ("completions", {"prompt": [[5], [10**6], [5]], "max_tokens": 1}, "prompt[1]"),
    ("completions", {"prompt": ["a", "a" * 20_000], "max_tokens": 1}, "prompt[1]"),
    ("completions", {"prompt": "a", "logprobs": 21}, "logprobs"),
    ("completions", {"prompt": "a" * 1000, "logprobs": 20, "echo": True, "n": 128}, "logprobs"),
    ("tokenize", {}, "prompt"),
    ("tokenize", {"prompt": "a", "messages": user("a")}, "prompt"),
    ("tokenize", {"messages": user("break the template")}, "messages"),
    ("tokenize", {"messages": user("a"), "add_special_tokens": True}, "add_special_tokens"),
    ("detokenize", {"tokens": [10**6]}, "tokens"),
    ("detokenize", {"tokens": [-1]}, "tokens[0]"),
]


@pytest.mark.parametrize(("route", "body", "field"), REFUSED, ids=range(len(REFUSED)))
def test_a_refusal_names_its_field(console, route, body, field):
    response = console.http.post(f"/v1/{route}", json={"model": "text"} | body)
    assert response.status_code in (400, 413)
    assert response.json()["error"]["param"] == field


@pytest.mark.parametrize("model", ["text", pytest.param("hybrid", marks=long)])
def test_choices_differ_repeat_by_their_seed_and_compute_their_prompt_once(console, model):
    prompt = prose(300, seed=11)
    asked = {"temperature": 2, "seed": -2, "max_tokens": 12}
    answer = console.chat(model, prompt, n=3, **asked)
    texts = [choice["message"]["content"] for choice in answer["choices"]]
    assert len(set(texts)) == 3
    rows = console.requests(limit=3)[::-1]
    tokens = rows[0]["prompt_tokens"]
    assert [row["cached_tokens"] for row in rows] == [0, tokens - 1, tokens - 1]
    total = tokens + sum(row["completion_tokens"] for row in rows)
    assert answer["usage"]["total_tokens"] == total
    assert answer["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}
    for index, row in enumerate(rows):
        stored = console.api("GET", f"requests/{row['id']}")
        assert stored["reply"]["answer"] == texts[index]
        assert f"It is choice {index} of request {rows[0]['id']}" in stored["notes"][0]
        assert text_of(post(console, "chat/completions", **stored["body"])) == texts[index]

    with console.openai.chat.completions.stream(
        model=model, messages=user(prompt), n=3, stream_options={"include_usage": True}, **asked
    ) as stream:
        for _ in stream:
            pass
        streamed = stream.current_completion_snapshot
    assert [choice.message.content for choice in streamed.choices] == texts
    assert streamed.usage.total_tokens == total


@pytest.mark.parametrize("by", ["client", "admin"])
def test_cancelling_ends_every_choice_and_begins_no_more(console, by):
    before = console.chat("text") and console.last()["id"]
    with console.stream("text", n=100) as events:
        next(event for event in events if event["choices"][0]["index"] == 2)
        if by == "admin":
            console.api("POST", f"requests/{before + 2}/cancel")
            errors = [event["error"]["message"] for event in events if "error" in event]
            assert errors == ["The admin cancelled this request."]

    def statuses():
        return [row["status"] for row in console.requests(limit=100) if row["id"] > before]

    until(lambda: set(statuses()) == {"cancelled"})
    console.chat("text")
    assert len(statuses()) <= 17


def test_a_request_is_cancelled_by_its_number_after_its_first_choice_has_ended(console):
    body = {"model": "text", "prompt": ["a"] * 2000, "max_tokens": 8, "stream": True}
    with console.http.stream("POST", "/v1/completions", json=body) as response:
        number = response.headers["x-request-id"]
        until(lambda: console.api("GET", f"requests/{number}")["status"] == "done")
        console.api("POST", f"requests/{number}/cancel")
        assert b"The admin cancelled this request." in response.read()


@long
def test_a_choice_that_waits_does_not_undo_a_forced_unload(console):
    console.reload("text", max_concurrent=2)
    with console.stream("text", n=40) as events:
        next(events)
        until(lambda: console.queued("text"))
        runs = len(console.runs("text"))
        console.api("POST", "models/unload", {"model": "text", "force": True}, wait=True)
        assert [event for event in events if "error" in event]
    assert (console.model("text")["state"], len(console.runs("text"))) == ("unloaded", runs)
    console.set("text", max_concurrent=DEFAULTS.max_concurrent)


@long
def test_many_choices_fit_no_queue_and_let_another_key_in(start):
    console = start(key="the-administrators-key")
    console.set(max_queue=0)
    console.set("text", max_concurrent=2)
    answer = complete(console, prompt=["a", "b", "c"], n=8, max_tokens=2)
    assert [choice["index"] for choice in answer["choices"]] == list(range(24))
    other = new_holder(console, "other")
    with console.stream("text", n=6, max_tokens=300) as events:
        next(events)
        response = other.post("/v1/chat/completions", json=console.body("text", "hi"))
        assert response.status_code == 200
        ends = [event["choices"][0]["finish_reason"] for event in events]
    assert ends.count("length") == 6


WARMING = {
    "chat/completions": ("messages", "max_tokens", "length"),
    "completions": ("prompt", "max_tokens", "length"),
    "messages": ("messages", "max_tokens", "max_tokens"),
    "responses": ("input", "max_output_tokens", "max_output_tokens"),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", WARMING)
@pytest.mark.parametrize("model", ["text", pytest.param("hybrid", marks=long)])
def test_no_tokens_warm_the_cache(console, model, route, stream):
    field, limit, reason = WARMING[route]
    prompt = f"{route} {stream} {prose(100)}"
    body = {"model": model, field: prompt if field == "prompt" else user(prompt)}
    response = console.http.post(f"/v1/{route}", json=body | {limit: 0, "stream": stream})
    assert f'reason":"{reason}"' in response.text
    row = console.api("GET", f"requests/{console.last()['id']}")
    assert (row["status"], row["completion_tokens"], row["reply"]["answer"]) == ("done", 0, "")
    assert console.http.get(f"/requests/{row['id']}").status_code == 200
    post(console, route, **body, **{limit: 1})
    assert console.last()["cached_tokens"] == row["prompt_tokens"] - 1


def test_responses_prewarm_is_a_limit_of_no_tokens(console):
    answer = post(console, "responses", input="a", prompt_cache_options={"prewarm": True})
    assert (answer["output"], answer["usage"]["output_tokens"]) == ([], 0)


def test_reasoning_is_counted_in_tokens_on_both_routes(console, coder):
    usage = console.chat("coder", max_tokens=50)["usage"]
    # All but its answer and its end. The pieces cut both the markers and the characters.
    assert usage["completion_tokens_details"]["reasoning_tokens"] == usage["completion_tokens"] - 2
    responded = post(console, "responses", model="coder", input="a")["usage"]
    assert responded["output_tokens_details"] == usage["completion_tokens_details"]
    plain = console.chat("text")["usage"]
    assert plain["completion_tokens_details"] == {"reasoning_tokens": 0}


def test_tokens_are_those_of_the_same_request(console, tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny / "text")
    answer = post(console, "tokenize", messages=user("hi"), stream=True)
    rendered = tokenizer.apply_chat_template(user("hi"), add_generation_prompt=True)
    assert (answer["tokens"], answer["max_model_len"]) == (rendered["input_ids"], 16384)
    assert answer["count"] == console.chat("text", "hi")["usage"]["prompt_tokens"]
    closed = post(console, "tokenize", messages=user("né"), add_generation_prompt=False)
    text = post(console, "detokenize", tokens=closed["tokens"])["prompt"]
    assert text == "<|im_start|>user\nné<|im_end|>\n"
    assert (console.last()["route"], console.last()["status"]) == ("detokenize", "done")
    assert post(console, "tokenize", prompt="")["tokens"] == []
    assert post(console, "detokenize", tokens=[]) == {"prompt": ""}
    assert post(console, "tokenize", prompt=prose(70_000))["count"] == 70_000


def test_a_bos_is_added_once_unless_it_is_not_wanted(console, coder):
    def count(prompt, **fields):
        return post(console, "tokenize", model="coder", prompt=prompt, **fields)["count"]

    assert [count("a"), count(f"{scripted.END}a"), count("a", add_special_tokens=False)] == [
        2,
        2,
        1,
    ]


@long
def test_tools_images_and_encoders_are_tokenized(console, public):
    tools = [{"type": "function", "function": script.TOOL}]
    for model, fields in (("agent", {"tools": tools}), ("vision", {})):
        messages = user([image("red")] if model == "vision" else script.WEATHER)
        counted = post(console, "tokenize", model=model, messages=messages, **fields)["count"]
        assert counted == console.chat(model, messages, **fields)["usage"]["prompt_tokens"]
    tokenizer = AutoTokenizer.from_pretrained(public / "minilm")
    for text in ("Hello there", "word " * 20_000):
        answer = post(console, "tokenize", model="minilm", prompt=text)
        assert (answer["tokens"], answer["max_model_len"]) == (tokenizer.encode(text), 256)
    ids = tokenizer.encode("Tokenizers", add_special_tokens=False)
    assert post(console, "detokenize", model="minilm", tokens=ids) == {"prompt": "tokenizers"}
    assert post(console, "tokenize", 400, model="minilm", messages=user("a"))["param"] == "model"


@long
def test_another_server_gets_what_is_safe_and_the_rest_is_refused(console):
    server = OtherServer()
    try:
        command(console.home, "engine", "add", "far", "--url", server.url)
        model = "far/small"
        answer = console.chat(model, n=2, seed=5)
        assert [choice["message"]["content"] for choice in answer["choices"]] == [
            "All is well."
        ] * 2
        assert [(one["body"]["seed"], "n" in one["body"]) for one in server.posts] == [
            (5, False),
            (6, False),
        ]
        warmed = console.chat(model, max_tokens=0)
        assert (text_of(warmed), warmed["choices"][0]["finish_reason"]) == ("", "length")
        assert (warmed["usage"]["completion_tokens"], server.posts[-1]["body"]["max_tokens"]) == (
            0,
            1,
        )

        scored = complete(console, model=model, prompt=[3, 4], logprobs=1)["choices"][0]["logprobs"]
        assert (scored["tokens"], scored["top_logprobs"]) == (["up"], [{"on": -1, "up": -2}])
        assert server.posts[-1]["body"].items() >= {"prompt": [3, 4], "logprobs": 1}.items()
        assert texts_of(complete(console, model=model, prompt="so ", echo=True)) == ["so up"]
        for wanted in (True, False):
            body = {"model": model, "prompt": "a", "raw": True, "logprobs": wanted, "stream": False}
            answer = console.http.post("/ollama/api/generate", json=body).json()
            assert (answer["response"], "logprobs" in server.posts[-1]["body"]) == ("up", wanted)
        for route, body, field in (
            ("completions", {"prompt": "a", "suffix": "b"}, "suffix"),
            ("completions", {"prompt": "a", "echo": True, "logprobs": 1}, "echo"),
            ("completions", {"prompt": "unscored", "logprobs": 1}, "logprobs"),
            ("tokenize", {"messages": user("a")}, "model"),
            ("detokenize", {"tokens": [1]}, "model"),
        ):
            assert post(console, route, 400, model=model, **body)["param"] == field
    finally:
        server.stop()
