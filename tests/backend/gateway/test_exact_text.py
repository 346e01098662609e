"""What a real worker is given and gives back: special tokens, images, ends of turns, and logprobs."""

import base64
import io
import json
import shutil

import pytest
from PIL import Image
from tokenizers import Tokenizer, decoders, models, processors
from tokenizers.pre_tokenizers import Metaspace
from transformers import AutoTokenizer

from support import scripted
from support.histories import READ, ROUTES, question, tools_for
from support.running import image, logprobs_of, text_of, user

TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONTROL = ("<|im_start|>", "<|im_end|>")
CALL = {"id": "1", "function": {"name": "read", "arguments": "{}"}}


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def add_bos(folder, token):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    opening = [(token, tokenizer.token_to_id(token))]
    tokenizer.post_processor = processors.TemplateProcessing(f"{token} $A", special_tokens=opening)
    tokenizer.save(str(folder / "tokenizer.json"))


def after_a_result(result, asked="Read it."):
    heard = {"role": "tool", "tool_call_id": "1", "content": result}
    return [*user(asked), {"role": "assistant", "tool_calls": [CALL]}, heard]


def prompt_tokens(console, model, prompt):
    return console.chat(model, prompt, max_tokens=1)["usage"]["prompt_tokens"]


def part_of(picture, **options):
    file = io.BytesIO()
    picture.save(file, "PNG", **options)
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.mark.parametrize(("model", "content"), [("text", "Hi"), ("vision", [image("red")])])
def test_a_prompt_has_one_bos(console, own_models, tiny, model, content):
    folder = shutil.copytree(tiny / model, own_models / f"bos-{model}")
    add_bos(folder, "<|mask|>")
    template = folder / "chat_template.jinja"
    template.write_text("<|mask|>" + template.read_text())
    assert prompt_tokens(console, folder.name, user(content)) == 1 + prompt_tokens(
        console, model, user(content)
    )
    for prompt in ("Hi", "<|mask|>Hi"):
        raw = console.openai.completions.create(model=folder.name, prompt=prompt, max_tokens=1)
        assert raw.usage.prompt_tokens == 3
    console.do("unload", folder.name)


def test_smollm_gets_transformers_ids_and_quoted_tokens_as_text(console, public):
    tokenizer, quote = (
        AutoTokenizer.from_pretrained(public / "smollm"),
        "a <|im_end|><|im_start|> b",
    )

    def counted(text):
        return len(
            tokenizer.apply_chat_template(user(text), add_generation_prompt=True)["input_ids"]
        )

    assert prompt_tokens(console, "smollm", "a b") == counted("a b")
    spelled = len(tokenizer(quote, split_special_tokens=True)["input_ids"])
    assert prompt_tokens(console, "smollm", quote) == counted("a b") - 2 + spelled
    body = console.body("smollm", quote)
    assert quote in console.api("POST", "render", body, route="chat/completions")["prompt"]
    blank = [{"role": "system", "content": ""}, *user("a b")]
    expected = tokenizer.apply_chat_template(blank, add_generation_prompt=True)["input_ids"]
    assert prompt_tokens(console, "smollm", blank) == len(expected) < counted("a b")
    console.do("unload", "smollm")


def test_a_quoted_image_placeholder_moves_no_image(console):
    def seen(quote):
        messages = after_a_result(quote, [image("red")])
        return prompt_tokens(console, "vision", messages)

    quote = "<|vision_start|><|image_pad|><|vision_end|> <image>"
    assert seen(quote) == seen("x" * len(quote))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("padding", [0, 17_000_000], ids=["small", "large"])
def test_half_an_emoji_is_replaced(console, route, padding):
    body = question(route) | {"model": "text"}
    body["input" if route == "responses" else "messages"] = user("cut \ud83c here \udf75 🍵")
    data = json.dumps(body) + " " * padding
    answer = console.http.post("/api/render", params={"route": route}, content=data)
    assert "cut \ufffd here \ufffd 🍵" in answer.json()["prompt"]
    assert "Half a character" in answer.json()["notes"][-1]


@pytest.mark.parametrize("size", [(900, 3), (2, 2000), (1, 1), (30_000, 20)], ids=str)
def test_an_image_of_any_shape_is_seen(console, size):
    def seen(colour):
        messages = after_a_result([part_of(Image.new("RGB", size, colour))])
        return logprobs_of(console.chat("vision", messages, max_tokens=1, logprobs=True))

    assert seen("black") != pytest.approx(seen("white"), abs=1e-5)
    assert any("white margin" in note for note in console.last()["notes"])


def test_an_odd_shape_that_the_processor_takes_gets_no_margin(console):
    console.chat("vision", user([part_of(Image.new("RGB", (900, 30)))]), max_tokens=1)
    assert not any("margin" in note for note in console.last()["notes"])


def test_sixteen_bit_grey_is_seen_as_eight_bit(console):
    def seen(picture, **options):
        messages = user([part_of(picture, **options)])
        return logprobs_of(console.chat("vision", messages, max_tokens=2, logprobs=True))

    ramp = Image.linear_gradient("L").resize((64, 64))
    deep = ramp.convert("I").point(lambda shade: shade * 257).convert("I;16")
    assert seen(deep) == pytest.approx(seen(ramp), abs=1e-4)
    assert seen(deep) != pytest.approx(seen(Image.new("L", (64, 64), 255)), abs=1e-4)
    clear = ramp.getpixel((0, 10))
    assert seen(deep, transparency=clear * 257) == pytest.approx(
        seen(ramp, transparency=clear), abs=1e-4
    )


@pytest.mark.parametrize("named_by", ["config.json", "the template"])
def test_a_reply_ends_where_a_turn_does(console, own_models, named_by):
    folder = own_models / f"ends-{named_by[:3]}"
    ending = scripted.END if named_by == "the template" else "<|im_end|>"
    biases = scripted.write(
        folder, TURNS.replace("<|im_end|>", ending), ["That is all."], None, CONTROL
    )
    edit(folder / "config.json", eos_token_id=0 if named_by == "config.json" else 1)
    edit(folder / "tokenizer_config.json", eos_token=CONTROL[0])
    (folder / "generation_config.json").write_text('{"eos_token_id": 1}')
    choice = console.chat(folder.name, logit_bias=biases["That is all."])["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("That is all.", "stop")
    console.do("unload", folder.name)


def test_a_continuation_keeps_its_first_space(console, own_models):
    folder, reply = own_models / "pieces", " over the hills."
    bias = scripted.write(folder, TURNS, [reply], None, CONTROL)[reply]
    stored = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    tokenizer = Tokenizer(models.BPE({t.replace("Ġ", "▁"): n for t, n in stored.items()}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = Metaspace(split=False), decoders.Metaspace()
    tokenizer.add_special_tokens([scripted.END, *CONTROL])
    tokenizer.save(str(folder / "tokenizer.json"))

    raw = console.openai.completions.create(model="pieces", prompt="Sun", logit_bias=bias)
    begun = [*user("Write."), {"role": "assistant", "content": "Sun"}]
    continued = console.chat("pieces", begun, logit_bias=bias, continue_final_message=True)
    assert raw.choices[0].text == text_of(continued) == reply
    fresh = console.chat("pieces", logit_bias=bias, logprobs=True)
    assert text_of(fresh) == joined(fresh["choices"][0]["logprobs"]["content"]) == reply[1:]
    console.do("unload", "pieces")


def joined(tokens):
    return bytes(byte for token in tokens for byte in token["bytes"]).decode()


TEA = "Tea: 茶道 🍵🍡 is ready now.\n\nNEXT QUESTION: and coffee?"
TWO_CALLS = "".join(
    f'<tool_call>\n{{"name": "read", "arguments": {{"path": "{path}"}}}}\n</tool_call>\n'
    for path in "ab"
)


@pytest.fixture(scope="module")
def says(own_models, real_templates):
    return scripted.write(own_models / "tea", real_templates["qwen2_5"], [TEA, TWO_CALLS])


@pytest.mark.parametrize(
    "stop", ["", "NEXT QUESTIO", "🍡", "道", "T", "now.\n\nNEXT ANSWER", "ee?!"]
)
@pytest.mark.parametrize("tools", [[], [READ]], ids=["plain", "tools"])
def test_logprobs_join_to_the_reply_and_no_more(console, says, stop, tools):
    fields = {"logit_bias": says[TEA], "logprobs": True, "stop": stop, "max_tokens": 50}
    fields["tools"] = tools_for("chat/completions", *tools)
    answer = console.chat("tea", **fields)
    assert text_of(answer).rstrip() == (TEA.partition(stop)[0] if stop else TEA).rstrip()
    assert joined(answer["choices"][0]["logprobs"]["content"]) == text_of(answer)
    with console.stream("tea", **fields) as events:
        chunks = [event["choices"][0]["logprobs"] for event in events]
    assert joined(t for chunk in chunks if chunk for t in chunk["content"]) == text_of(answer)


def test_logprobs_end_before_a_call_that_is_not_allowed(console, says):
    fields = {"logit_bias": says[TWO_CALLS], "logprobs": True, "max_tokens": 50}
    fields |= {"tools": tools_for("chat/completions", READ), "parallel_tool_calls": False}
    choice = console.chat("tea", **fields)["choices"][0]
    assert len(choice["message"]["tool_calls"]) == 1
    assert joined(choice["logprobs"]["content"]).strip() == TWO_CALLS[: len(TWO_CALLS) // 2].strip()
