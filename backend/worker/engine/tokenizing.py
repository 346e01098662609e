"""Answer a request for a text's tokens, or for the text of tokens. The model computes nothing."""

import functools

from ... import wire
from ...wire.embedding import Recipe
from ...wire.messages import Message
from . import token_windows
from .detokenize import Vocabulary
from .locks import hand_over
from .model import Model
from .prompt_builder import PromptBuilder
from .refusals import unusable
from .sequence import Sequence
from .token_windows import TooManyTokens


class Tokenizing:
    def __init__(
        self, model: Model, recipe: Recipe | None, prompts: PromptBuilder | None, window: int | None
    ) -> None:
        """A model that generates has `prompts`. `window` is the most tokens that the model reads."""
        self._model = model
        self._recipe = recipe or Recipe()
        self._prompts = prompts
        self._window = window

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._model.tokenizer)

    def tokenize(self, request: wire.Tokenize, sequence: Sequence) -> None:
        try:
            if self._prompts:
                ids = self._prompts.tokens_of(request, sequence)
            else:
                ids = self._for_encoder(request, sequence)
            if len(ids) > wire.MOST_TOKENIZED:
                raise TooManyTokens(len(ids))
        except TooManyTokens as error:
            message = Message("Its {count:,} tokens are too many to list.", count=error.count)
            raise unusable(message) from None
        names = None
        if request.names_tokens:
            with self._model.tokenizer_lock:
                names = self._model.tokenizer.convert_ids_to_tokens(ids)
        sequence.send(wire.Accepted(sequence.id, len(ids)))
        sequence.send(wire.Tokenized(sequence.id, ids, names, self._window))
        sequence.end()

    def _for_encoder(self, request: wire.Tokenize, sequence: Sequence) -> list[int]:
        """As an embedding model reads a text, but not cut to its window."""
        text = request.prompt
        if not isinstance(text, str):
            raise unusable(wire.CANNOT_INFILL, "suffix")
        if request.adds_special_tokens:
            text = self._recipe.prompt + text
        if self._recipe.lower_case:
            text = text.lower()
        tokenizer = self._model.tokenizer
        lock = self._model.tokenizer_lock

        def pause() -> None:
            sequence.check_client()
            hand_over(lock)

        with lock:
            if len(text) > token_windows.WINDOW and token_windows.can_split(tokenizer):
                try:
                    tokens = token_windows.whole(tokenizer, text, wire.MOST_TOKENIZED, pause)
                except ValueError as error:
                    refusal = Message("The model cannot read this input: {error}", error=error)
                    raise unusable(refusal) from error
                ids: list[int] = tokens.ids.tolist()
            else:
                ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
            before, after = token_windows.special_tokens(tokenizer)
        return [*before, *ids, *after] if request.adds_special_tokens else ids

    def detokenize(self, request: wire.Detokenize, sequence: Sequence) -> None:
        with self._model.tokenizer_lock:
            text = self._vocabulary.decode(request.tokens)
        sequence.send(wire.Accepted(sequence.id, len(request.tokens)))
        sequence.send(wire.Detokenized(sequence.id, text))
        sequence.end()
