"""Embeddings of token ids, shortened vectors, and models of a doubtful kind."""

import math
import shutil

import openai
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer


def embed(console, given, model="minilm", **options):
    answer = console.openai.embeddings.create(model=model, input=given, **options)
    return [entry.embedding for entry in answer.data]


def test_token_ids_embed_as_their_text(console, public):
    texts = ["A cat sleeps.", "Taxes are due at the end of the month."]
    tokenizer = Tokenizer.from_file(str(public / "minilm/tokenizer.json"))
    tokenizer.no_padding()
    arrays = [tokenizer.encode(text).ids for text in texts]
    expected = [pytest.approx(vector, abs=1e-5) for vector in embed(console, texts)]
    assert embed(console, arrays) == expected
    assert embed(console, arrays[0]) == expected[:1]
    assert console.last()["prompt_tokens"] == len(arrays[0])
    with pytest.raises(openai.BadRequestError, match="'99999' is not a token id"):
        embed(console, [1, 99_999])
    with pytest.raises(openai.BadRequestError, match="600 tokens"):
        embed(console, [5] * 600)


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_dimensions_shorten_a_vector_to_unit_length(console, encoding):
    start = embed(console, "A cat.")[0][:64]
    expected = [value / math.hypot(*start) for value in start]
    assert embed(console, "A cat.", dimensions=64, **encoding) == [
        pytest.approx(expected, abs=1e-6)
    ]
    with pytest.raises(openai.BadRequestError, match="at most this model's 384"):
        embed(console, "A cat.", dimensions=385, **encoding)


def test_the_kind_is_detected_by_name_and_can_be_set(console, own_models, tiny):
    name = "Qwen3-Embedding-tiny"
    shutil.copytree(tiny / "text", own_models / name)
    file = own_models / name / "model.safetensors"
    weights = {key.removeprefix("language_model."): array for key, array in load_file(file).items()}
    save_file(weights, file, {"format": "mlx"})  # under the names that published conversions have
    assert len(embed(console, "Hello", name)[0]) == 128
    console.set(name, kind="text")
    assert (console.model(name)["kind"], console.settings(name)["pending"]) == ("text", ["kind"])
    assert embed(console, "Hello", name)  # until the reload
    console.do("reload", name)
    assert console.chat(name)["usage"]["completion_tokens"] == 8
    assert console.patch(name, kind="vision").json()["error"]["field"] == "kind"
