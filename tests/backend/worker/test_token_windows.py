"""A text that is tokenized in windows has the tokens of the whole."""

import random

import pytest

from mlx_console.backend.worker.engine import token_windows
from mlx_console.backend.worker.engine.prompt import PromptTokenizer
from support import vocabularies
from support.vocabularies import AWKWARD, BUILT, CODE, PUBLIC


@pytest.fixture(scope="module", params=PUBLIC + BUILT)
def tokenizer(request):
    return vocabularies.load(request.param)


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(token_windows, "WINDOW", 1500)
    monkeypatch.setattr(token_windows, "OVERLAP", 500)


def text_of(seed):
    chance, parts = random.Random(seed), []
    for _ in range(60):
        at = chance.randrange(40_000)
        parts.append(CODE[at : at + chance.randrange(300)])
        parts += chance.choices(AWKWARD, k=chance.randrange(20))
        parts.append(chance.choice(["7", "你好", "🎉", "ab", "="]) * chance.choice([0, 0, 9, 2000]))
    return "".join(parts)


@pytest.mark.parametrize("seed", range(3))
def test_the_ids_are_those_of_the_whole_text(tokenizer, small_windows, seed):
    text = text_of(seed)
    pieces = list(token_windows.pieces(tokenizer, text))
    assert len(pieces) > 5
    ids = [token for piece in pieces for token in piece.ids.tolist()]
    assert ids == tokenizer(text, add_special_tokens=False)["input_ids"]


@pytest.mark.parametrize("reuses", [False, True])
def test_a_prompt_past_the_window_is_only_counted(tokenizer, reuses):
    prompts = PromptTokenizer(tokenizer, {}, reuses)
    ids = tokenizer(CODE)["input_ids"]
    assert prompts.encode(CODE, is_whole=False).tolist() == ids
    with pytest.raises(token_windows.TooManyTokens) as refused:
        prompts.encode(CODE, is_whole=False, most=1000)
    assert refused.value.count == len(ids) == prompts.count(CODE, is_whole=False)


def test_what_has_no_tokens_is_passed_and_an_endless_word_is_refused():
    tokenizer = vocabularies.load("sentence-transformers/all-MiniLM-L6-v2")
    pieces = token_windows.pieces(tokenizer, "one" + " " * 300_000 + "two")
    assert [tokenizer.decode(token) for piece in pieces for token in piece.ids] == ["one", "two"]
    with pytest.raises(ValueError, match="cannot be tokenized in parts"):
        list(token_windows.pieces(tokenizer, "a" * 300_000))
