"""Each family's prompt for a middle, on tokenizers that are built as theirs are."""

import pytest
from tokenizers import AddedToken

from mlx_console.backend import wire
from mlx_console.backend.conversation.quoting import Quoting
from mlx_console.backend.worker.engine import control_tokens
from mlx_console.backend.worker.engine.detokenize import Vocabulary
from mlx_console.backend.worker.engine.infill import Infiller
from mlx_console.backend.worker.engine.prompt import PromptTokenizer
from support import vocabularies

# The kind of tokenizer, the family's tokens, and its prompt with P and S for the two texts.
FAMILIES = {
    "qwen": ("like-qwen", "<|fim_prefix|> <|fim_suffix|> <|fim_middle|>", "{0}P{1}S{2}"),
    "starcoder": ("like-qwen", "<fim_prefix> <fim_suffix> <fim_middle>", "{0}P{1}S{2}"),
    "glm": ("like-qwen", "<|code_prefix|> <|code_suffix|> <|code_middle|>", "{0}P{1}S{2}"),
    "seed": ("like-qwen", "<[fim-prefix]> <[fim-suffix]> <[fim-middle]>", "{1}S{0}P{2}"),
    "deepseek": ("like-qwen", "<｜fim▁begin｜> <｜fim▁hole｜> <｜fim▁end｜>", "<s>{0}P{1}S{2}"),
    "codegemma": ("like-gemma", "<|fim_prefix|> <|fim_suffix|> <|fim_middle|>", "<s>{0}P{1}S{2}"),
    "codellama": ("like-llama-2", "▁<PRE> ▁<SUF> ▁<MID>", "<s>{0} P{1}S{2}"),
    "codestral": ("like-mistral", "[PREFIX] [SUFFIX] [MIDDLE]", "<s>{1}S{0} P"),
}


def prepared(kind, tokens):
    tokenizer = vocabularies.built(kind)
    # As in Qwen's, they need not be declared special.
    tokenizer.add_tokens([AddedToken(token, special="▁<" in token) for token in tokens])
    control = control_tokens.find(tokenizer, "")
    prompts = PromptTokenizer(tokenizer, control, reuses=False)
    vocabulary = Vocabulary(tokenizer)
    infiller = Infiller(tokenizer, prompts.around("", False)[0], vocabulary.has_prefix_space)
    return infiller, prompts, vocabulary, Quoting(list(control))


@pytest.mark.parametrize(("kind", "tokens", "layout"), FAMILIES.values(), ids=FAMILIES)
def test_a_family_gets_its_own_order_and_code_stays_text(kind, tokens, layout):
    tokens = tokens.split()
    infiller, prompts, vocabulary, quoting = prepared(kind, tokens)
    # The trained vocabularies lack these letters.
    quoted = "" if "｜" in tokens[0] else f"'{tokens[0].lstrip('▁')}{tokens[1].replace('▁', ' ')}'"
    for prefix, suffix in (("def f(", "x):\n"), ("  a = " + quoted, "  " + quoted), ("a", "\n\nb")):
        infill = wire.Infill(quoting.text(prefix), quoting.text(suffix))
        ids = infiller.ids(infill, lambda text: prompts.encode(text, is_whole=True).tolist())
        expected = layout.replace("P", "{prefix}").replace("S", "{suffix}")
        spelled = b"".join(map(vocabulary.bytes_of, ids)).decode()
        assert spelled == expected.format(*tokens, prefix=prefix, suffix=suffix)
        assert len([one for one in ids if one in infiller.own_tokens()]) == layout.count("{")


def test_some_of_a_family_s_tokens_are_not_enough():
    infiller, *_ = prepared("like-llama-2", ["<|fim_prefix|>", "<fim_suffix>"])
    assert infiller.form is None
