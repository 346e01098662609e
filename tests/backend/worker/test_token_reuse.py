"""Tokens that are made from an earlier prompt's equal those of the whole text."""

import inspect

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from mlx_console.backend.worker.engine.prompt import PromptTokenizer
from mlx_console.backend.worker.engine.token_reuse import TokenReuse

PUBLIC = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google-t5/t5-small",
    "sentence-transformers/all-MiniLM-L6-v2",
)
# Tokenizers that are built as those of larger models are, and trained here.
BUILT = ("like-qwen", "like-llama-2", "like-mistral", "like-gemma")
CODE = inspect.getsource(inspect)
WORDS = r"(?i:'s|'t|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
ADDED = [
    AddedToken("<|im_start|>", special=True),
    AddedToken("<|im_end|>", special=True),
    AddedToken("<|im_end|>!!", special=True),
    AddedToken("<think>", normalized=False),
    AddedToken("<eats>", lstrip=True, rstrip=True, special=True),
    AddedToken("word", single_word=True),
]
AWKWARD = [token.content for token in ADDED] + [
    "<|im_", "end|>", "!", " ", " " * 70, "\n", "\n\n", "\r\n", "\t", "1", "234", "'", "ll", "e", "\u0301",
    "ﬁ", "你好", "。", "👩‍👩‍👧", "\u00a0", "▁", "</s>", "[SEP]", "<|endoftext|>", "a" * 130, "\x00",
]  # fmt: skip


def built(name):
    core, spaces = Tokenizer(models.BPE(unk_token="<unk>")), normalizers.Replace(" ", "▁")
    if name == "like-qwen":
        core.normalizer = normalizers.NFC()
        core.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(WORDS), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    elif name == "like-llama-2":
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces])
    elif name == "like-mistral":
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        core.normalizer = spaces
    trainer = trainers.BpeTrainer(vocab_size=1500, special_tokens=["<unk>"], show_progress=False)
    core.train_from_iterator(CODE[:40_000].splitlines(keepends=True) + AWKWARD * 5, trainer)
    core.add_tokens(ADDED)
    return PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.fixture(scope="module", params=PUBLIC + BUILT)
def tokenizer(request):
    if request.param in BUILT:
        return built(request.param)
    return AutoTokenizer.from_pretrained(request.param, model_max_length=10**9)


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
