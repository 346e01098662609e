"""Tokens that are made from an earlier prompt's equal those of the whole text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_console.backend.worker.engine.prompt import PromptTokenizer
from mlx_console.backend.worker.engine.token_reuse import TokenReuse
from support import vocabularies
from support.vocabularies import AWKWARD, BUILT, CODE, PUBLIC


@pytest.fixture(scope="module", params=PUBLIC + BUILT)
def tokenizer(request):
    return vocabularies.load(request.param)


code = st.builds(lambda at, n: CODE[at : at + n], st.integers(0, 40_000), st.integers(0, 200))
texts = st.lists(st.sampled_from(AWKWARD) | code | st.text(max_size=3), max_size=25).map("".join)
# How much of the earlier prompt's end is dropped, and what follows instead.
edits = st.lists(st.tuples(st.just(0) | st.integers(0, 150), texts), min_size=2, max_size=6)


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(edits=edits)
def test_the_ids_are_those_of_the_whole_text(tokenizer, edits):
    tokens, text = TokenReuse(tokenizer), "A"
    for dropped, added in edits:
        text = text[: max(1, len(text) - dropped)] + added
        assert tokens.of(text).tolist() == tokenizer(text, add_special_tokens=False)["input_ids"]


class Counting:
    def __init__(self, tokenizer):
        self.characters, self._tokenizer = 0, tokenizer

    def __getattr__(self, name):
        return getattr(self._tokenizer, name)

    def __call__(self, text, **options):
        self.characters += len(text)
        return self._tokenizer(text, **options)


def test_a_turn_encodes_little_more_than_itself(tokenizer):
    counting = Counting(tokenizer)
    tokens, turn = (
        PromptTokenizer(counting, {}, reuses=True),
        "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
    )
    histories = [
        turn.format(CODE[at : at + 30_000]) + "Yes, I have read all of that." for at in (0, 9)
    ]
    for history in histories:
        tokens.encode(history, is_whole=False)
    counting.characters = 0
    for history in histories:
        text = history + turn.format("And now?")
        assert tokens.encode(text, is_whole=False).tolist() == tokenizer(text)["input_ids"]
    assert counting.characters < 1000
