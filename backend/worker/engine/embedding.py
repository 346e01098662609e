"""Texts as the vectors that sentence-transformers would give."""

import base64
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from ... import wire
from ...wire.embedding import Attention, Recipe
from ...wire.messages import Message
from . import pooling, token_windows
from .locks import hand_over
from .model import Model
from .refusals import Refused, unusable
from .sequence import Sequence
from .text_batches import TextBatches
from .token_windows import WINDOW, Pause

# A text is first tokenized only this far, for each token that the model reads.
CHARACTERS_PER_TOKEN = 32
# Where neither the tokenizer nor the model's positions give a length.
USUAL_TOKENS = 512
NO_LIMIT = 10**9
ASSUMED = Message(
    "The model has no modules.json, so its pooling is the mean, as in sentence-transformers. If it "
    "was trained on another, choose the setting 'pooling'."
)
NO_TOKENS = Message("A text with no tokens was embedded as the tokenizer's end or padding token.")


class Embedder:
    def __init__(self, model: Model, config: wire.Config) -> None:
        """A recipe with no pooling leaves that to the model."""
        self._model = model.whole
        self._tokenizer = tokenizer = model.tokenizer
        self._lock = model.tokenizer_lock
        self._recipe = recipe = config.recipe or Recipe()
        folder = Path(config.weights)
        self._layers = [pooling.layer_for(step, model.whole, folder) for step in recipe.steps]
        self._config = getattr(model.config, "text_config", None) or model.config
        own_limit = recipe.max_tokens or tokenizer.model_max_length
        limits = [own_limit, config.context_length, self._positions()]
        shortest = min(limit for limit in limits if limit)
        self.max_tokens: int = USUAL_TOKENS if shortest >= NO_LIMIT else shortest
        self._can_split = token_windows.can_split(tokenizer)
        specials = (tokenizer.eos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id)
        self._stand_in: int | None = next((one for one in specials if one is not None), None)
        self._unpooled_tokens = 0 if recipe.pools_prompt else self._prompt_tokens()

    def _positions(self) -> int | None:
        positions: int | None = getattr(self._config, "max_position_embeddings", None)
        if positions and self._config.model_type == "xlm_roberta":  # they begin after the padding's
            return positions - int(self._config.pad_token_id) - 1
        return positions

    def _prompt_tokens(self) -> int:
        if not self._recipe.prompt:
            return 0
        ids, _ = self.tokenize("")
        return len(ids) - (ids[-1] in self._tokenizer.all_special_ids)

    def tokenize(self, text: str, pause: Pause = lambda: None) -> tuple[list[int], int]:
        """The ids that the model reads, and at least how many the whole text has."""
        text = self._recipe.prompt + text
        if self._recipe.lower_case:
            text = text.lower()
        if len(text) > WINDOW and self._can_split:
            return self._tokenize_in_windows(text, pause)
        start = text[: CHARACTERS_PER_TOKEN * self.max_tokens]
        ids = self._tokenizer(start, verbose=False)["input_ids"]
        is_enough = len(ids) > 2 * self.max_tokens and self._tokenizer.truncation_side == "right"
        if start != text and not is_enough:
            start = text
            ids = self._tokenizer(text, verbose=False)["input_ids"]
        if len(ids) <= self.max_tokens:
            return ids, len(ids)
        kept = self._tokenizer(start, truncation=True, max_length=self.max_tokens)["input_ids"]
        return kept, len(ids)

    def _tokenize_in_windows(self, text: str, pause: Pause) -> tuple[list[int], int]:
        before, after = token_windows.special_tokens(self._tokenizer)
        count = len(before) + len(after)
        room = max(1, self.max_tokens - count)
        keeps_start = self._tokenizer.truncation_side == "right"
        ids: list[int] = []
        for piece in token_windows.pieces(self._tokenizer, text, pause):
            ids += piece.ids.tolist()
            count += len(piece.ids)
            ids = ids[:room] if keeps_start else ids[-room:]
            if keeps_start and count > self.max_tokens:
                break
        return [*before, *ids, *after], count

    def prepare(self, request: wire.Embed, sequence: Sequence) -> TextBatches:
        summary = sequence.summary

        def pause() -> None:
            sequence.check_client()
            hand_over(self._lock)

        rows = []
        for index, given in enumerate(request.inputs):
            sequence.check_client()
            if isinstance(given, str):
                with self._lock:
                    ids, count = self.tokenize(given, pause)
            else:
                ids = list(given)
                count = len(ids)
            if count > self.max_tokens:
                if not (isinstance(given, str) and request.truncate):  # ids are never cut
                    raise Refused(wire.TooLong(count, self.max_tokens))
                summary.truncated.append(index)
            if not ids and self._stand_in is not None:
                ids = [self._stand_in]
                summary.note(NO_TOKENS)
            if not ids:
                raise unusable(Message("The text at {index} has no tokens.", index=index))
            rows.append(ids)
        if summary.truncated:
            summary.note(
                Message(
                    "Texts that were cut to the model's {limit:,} tokens: {count:,}.",
                    limit=self.max_tokens,
                    count=len(summary.truncated),
                )
            )
        if self._recipe.is_assumed:
            summary.note(ASSUMED)

        def embed(indexes: list[int]) -> wire.Embedded:
            vectors = np.array(self.embed([rows[index] for index in indexes])).astype("<f4")
            encoded = [base64.b64encode(vector.tobytes()).decode() for vector in vectors]
            return wire.Embedded(sequence.id, indexes, encoded)

        return TextBatches([len(row) for row in rows], self._config, embed)

    def embed(self, rows: list[list[int]]) -> Any:
        """One step, as a float32 array with a vector for each row."""
        if not self._recipe.poolings:
            batch = self._tokenizer.pad({"input_ids": rows}, return_tensors="np")
            ids, mask = mx.array(batch["input_ids"]), mx.array(batch["attention_mask"])
            return self._model(ids, attention_mask=mask).text_embeds.astype(mx.float32)
        longest, padding = max(map(len, rows)), self._tokenizer.pad_token_id or 0
        ids = mx.array([row + [padding] * (longest - len(row)) for row in rows])
        mask = mx.arange(longest) < mx.array([len(row) for row in rows])[:, None]
        hidden = token_vectors(self._model, self._recipe, ids, mask)
        vectors = mx.stack([self._pooled(hidden[n, : len(row)]) for n, row in enumerate(rows)])
        for layer in self._layers:
            vectors = layer(vectors)
        return vectors[:, : self._recipe.dimensions].astype(mx.float32)

    def _pooled(self, tokens: Any) -> Any:
        skipped = min(self._unpooled_tokens, len(tokens) - 1)
        return mx.concatenate([pooling.pool(tokens, one, skipped) for one in self._recipe.poolings])


def token_vectors(model: Any, recipe: Recipe, ids: Any, mask: Any) -> Any:
    """The rows are padded at their ends, and `mask` is true for their tokens."""
    if recipe.attention:
        return _decode_with(recipe.attention, model, ids, mask)
    if model.model_type in ("gemma3_embedding", "qwen3_embedding"):
        # No token sees the padding after it, so no mask of the length squared is needed.
        return model.model(ids)
    return model(ids, attention_mask=mask.astype(mx.int32)).last_hidden_state


def _decode_with(attention: Attention, model: Any, ids: Any, mask: Any) -> Any:
    """The engine gives every layer of a decoder one mask, whatever its config says."""
    keys = mx.arange(ids.shape[1])
    queries = keys[:, None]
    whole = mask[:, None, None, :] | (queries == keys)  # a row that saw nothing would give NaN
    if not attention.is_bidirectional:
        whole = whole & (keys <= queries)
    near = whole & (keys >= queries - attention.reach) & (keys <= queries + attention.reach)
    decoder = model.model
    hidden = decoder.embed_tokens(ids)
    if model.model_type == "gemma3_embedding":
        hidden = hidden * mx.array(hidden.shape[-1] ** 0.5, hidden.dtype)
    for index, layer in enumerate(decoder.layers):
        hidden = layer(hidden, near if index in attention.sliding_layers else whole, None)
    return decoder.norm(hidden)
