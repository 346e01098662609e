"""A prompt's text as the token ids that the model was trained to read."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..texts import QUOTE_MARK
from . import control_tokens
from .token_reuse import TokenReuse

SAMPLE = "One, two."
# Shorter prompts are tokenized in about a millisecond.
SHORTEST_REUSED = 1000
# A tokenizer that is written in Python cannot be made to drop the mark. The model reads past this one.
WORD_JOINER = "\u2060"


class PromptTokenizer:
    def __init__(self, tokenizer: Any, control: dict[str, int], reuses: bool) -> None:
        """With `reuses`, the start that a prompt shares with an earlier one is not tokenized again."""
        self._tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        if self._backend is not None:
            control_tokens.allow_quoting(tokenizer, control)
        self._reuse = TokenReuse(tokenizer) if reuses and TokenReuse.fits(tokenizer) else None
        # What the tokenizer puts around any text, such as a BOS.
        self._before, self._after = _special_tokens(tokenizer)
        self._opening = "".join(tokenizer.convert_ids_to_tokens(self._before))

    def encode(self, prompt: str, is_whole: bool) -> Any:
        """`is_whole`: a template has written all of the prompt's special tokens."""
        prompt = self.readable(prompt)
        if self._reuse and len(prompt) >= SHORTEST_REUSED:
            ids = self._reuse.of(prompt)
        else:
            ids = self._tokenizer(prompt, add_special_tokens=False)["input_ids"]
        parts = [ids]
        if self._needs_special_tokens(prompt, is_whole):
            parts = [self._before, ids, self._after]
        return np.concatenate([np.asarray(part, np.int32) for part in parts])

    def readable(self, prompt: str) -> str:
        return prompt if self._backend is not None else prompt.replace(QUOTE_MARK, WORD_JOINER)

    @contextlib.contextmanager
    def for_processor(self, prompt: str, is_whole: bool) -> Iterator[None]:
        """A processor calls the tokenizer itself, and most cannot be told to add no BOS."""
        if self._backend is None or self._needs_special_tokens(prompt, is_whole):
            yield
            return
        adding = self._backend.post_processor
        self._backend.post_processor = None
        try:
            yield
        finally:
            self._backend.post_processor = adding

    def _needs_special_tokens(self, prompt: str, is_whole: bool) -> bool:
        has_opening = bool(self._opening) and prompt.startswith(self._opening)
        return not (is_whole or has_opening)


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    ids = tokenizer(SAMPLE)["input_ids"]
    bare = tokenizer(SAMPLE, add_special_tokens=False)["input_ids"]
    start = next(at for at in range(len(ids) + 1) if ids[at : at + len(bare)] == bare)
    return ids[:start], ids[start + len(bare) :]
