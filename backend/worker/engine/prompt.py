"""A prompt's text as the token ids that the model was trained to read."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...wire.texts import QUOTE_MARK
from . import control_tokens, token_windows
from .token_reuse import TokenReuse
from .token_windows import WINDOW, Pause, TooManyTokens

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
        self._can_split = token_windows.can_split(tokenizer)
        self._reuse = TokenReuse(tokenizer) if reuses and self._can_split else None
        self._before, self._after = token_windows.special_tokens(tokenizer)
        self._opening = "".join(tokenizer.convert_ids_to_tokens(self._before))

    def encode(
        self,
        prompt: str,
        is_whole: bool,
        most: float = math.inf,
        pause: Pause = lambda: None,
        key_id: str = "",
    ) -> Any:
        """`is_whole`: a template has written all of the prompt's special tokens.

        A long prompt with more than `most` tokens raises `TooManyTokens`, and is not kept.
        """
        prompt = self.readable(prompt)
        before, after = self.around(prompt, is_whole)
        is_long = len(prompt) > WINDOW
        try:
            if self._reuse and len(prompt) >= SHORTEST_REUSED:
                ids = self._reuse.of(prompt, most if is_long else math.inf, pause, key_id)
            elif self._can_split and is_long:
                ids = token_windows.whole(self._tokenizer, prompt, most, pause).ids
            else:
                ids = self._tokenizer(prompt, add_special_tokens=False)["input_ids"]
        except TooManyTokens as error:
            raise TooManyTokens(len(before) + error.count + len(after)) from None
        return np.concatenate([np.asarray(part, np.int32) for part in (before, ids, after)])

    def count(self, prompt: str, is_whole: bool, pause: Pause = lambda: None) -> int:
        """In the memory of one window."""
        if not self._can_split:
            return len(self.encode(prompt, is_whole))
        before, after = self.around(prompt, is_whole)
        pieces = token_windows.pieces(self._tokenizer, prompt, pause)
        return len(before) + sum(len(piece.ids) for piece in pieces) + len(after)

    def around(self, prompt: str, is_whole: bool) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after it."""
        if self._needs_special_tokens(prompt, is_whole):
            return self._before, self._after
        return [], []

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
