"""The prompt with which a model fills in the middle of a text, in the form that its tokens show."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ... import wire
from ...wire.texts import without_quote_marks


@dataclass(frozen=True)
class Form:
    # The tokens before the prefix, before the suffix, and before the reply.
    prefix: str
    suffix: str
    middle: str | None
    # Its padding and its ends, which not every tokenizer declares special.
    ends: tuple[str, ...] = ()
    is_suffix_first: bool = False
    # It was trained with a BOS, which a converted tokenizer may have stopped adding.
    needs_bos: bool = False

    @property
    def markers(self) -> list[str]:
        return [one for one in (self.prefix, self.suffix, self.middle) if one]


FORMS = (
    # Qwen, CodeGemma, Granite 4
    Form("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    # StarCoder, Granite Code, Stable Code
    Form("<fim_prefix>", "<fim_suffix>", "<fim_middle>", ("<fim_pad>", "<file_sep>")),
    # SantaCoder
    Form("<fim-prefix>", "<fim-suffix>", "<fim-middle>", ("<fim-pad>",)),
    # DeepSeek
    Form("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", needs_bos=True),
    # Code Llama, in two spellings
    Form("▁<PRE>", "▁<SUF>", "▁<MID>", ("▁<EOT>",), needs_bos=True),
    Form("<PRE>", "<SUF>", "<MID>", ("<EOT>",), needs_bos=True),
    # Codestral
    Form("[PREFIX]", "[SUFFIX]", None, ("[MIDDLE]",), is_suffix_first=True, needs_bos=True),
    # GLM
    Form("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    # Seed-Coder
    Form("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", is_suffix_first=True),
    # Falcon-H1
    Form("<|prefix|>", "<|suffix|>", "<|middle|>"),
)
TOKENS = {token for form in FORMS for token in (*form.markers, *form.ends)}
# One of these stays apart from whatever text follows it.
LEADS = ("\n", "\x01")


class Infiller:
    def __init__(self, tokenizer: Any, opening: list[int], has_prefix_space: bool) -> None:
        """`opening` is what the tokenizer puts before any text."""
        self._tokenizer = tokenizer
        self._has_prefix_space = has_prefix_space
        self._ids = {token: _id_of(token, tokenizer) for token in TOKENS}
        known = {token for token, token_id in self._ids.items() if token_id is not None}
        self.form = next((form for form in FORMS if known.issuperset(form.markers)), None)
        self._opening = opening
        if self.form and self.form.needs_bos and not opening and tokenizer.bos_token_id is not None:
            self._opening = [tokenizer.bos_token_id]

    def own_tokens(self) -> set[int]:
        assert self.form
        return set(self._known([*self.form.markers, *self.form.ends]))

    def text(self, infill: wire.Infill) -> str:
        assert self.form
        parts = [self.form.prefix + infill.prefix, self.form.suffix + infill.suffix]
        if self.form.is_suffix_first:
            parts.reverse()
        return without_quote_marks("".join(parts)) + (self.form.middle or "")

    def ids(self, infill: wire.Infill, encode: Callable[[str], list[int]]) -> list[int]:
        """`encode` adds no special tokens."""
        form = self.form
        assert form
        if self._has_prefix_space:  # which these models saw before the prefix, and only there
            prefix = _encode_exactly(" " + infill.prefix, encode) if infill.prefix else []
            suffix = _encode_exactly(infill.suffix, encode)
        else:
            prefix = encode(infill.prefix)
            suffix = encode(infill.suffix)
        parts = [self._known([form.prefix]) + prefix, self._known([form.suffix]) + suffix]
        if form.is_suffix_first:
            parts.reverse()
        return [*self._opening, *parts[0], *parts[1], *self._known(form.markers[2:])]

    def _known(self, tokens: list[str]) -> list[int]:
        return [token_id for token in tokens if (token_id := self._ids[token]) is not None]


def _id_of(token: str, tokenizer: Any) -> int | None:
    """A tokenizer answers with its unknown token for one that it lacks."""
    token_id: int | None = tokenizer.convert_tokens_to_ids(token)
    if token_id is None or tokenizer.convert_ids_to_tokens(token_id) != token:
        return None
    return token_id


def _encode_exactly(text: str, encode: Callable[[str], list[int]]) -> list[int]:
    """Without the space that the tokenizer puts before a text."""
    for lead in LEADS:
        before = encode(lead)
        ids = encode(lead + text)
        if ids[: len(before)] == before:
            return ids[len(before) :]
    return encode(text)
