"""Real tokenizers, and ones that are built as those of larger models are, and trained here."""

import inspect

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import AutoTokenizer, PreTrainedTokenizerFast

PUBLIC = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google-t5/t5-small",
    "sentence-transformers/all-MiniLM-L6-v2",
)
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
    core.decoder = decoders.ByteLevel() if name == "like-qwen" else decoders.Metaspace()
    if name != "like-qwen":
        core.add_special_tokens(["<s>", "</s>"])
        opening = [("<s>", core.token_to_id("<s>"))]
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=opening)
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


def load(name):
    if name in BUILT:
        return built(name)
    return AutoTokenizer.from_pretrained(name, model_max_length=10**9)
