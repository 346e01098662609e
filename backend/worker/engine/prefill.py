"""Compute one prompt in steps, on the engine's `PromptProcessingBatch`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx_vlm.generate import ar

from ...wire.plans import Prompt
from .model import Model
from .prompt_scores import PromptScorer
from .sampling import Sampler

# Those of a model's inputs that have a vector for each token.
PER_TOKEN = ("inputs_embeds", "per_layer_inputs")


class PromptPrefill:
    def __init__(
        self,
        model: Model,
        prompt: Prompt,
        inputs: dict[str, Any],
        cached: int,
        sampler: Sampler,
        scorer: PromptScorer | None = None,
        **options: Any,
    ) -> None:
        """`inputs` embed the whole prompt, of which the first `cached` tokens are not computed."""
        ids = prompt.all_ids
        self._model = model
        self._sampler = sampler
        self._scorer = scorer
        self._length = len(ids)
        self._positions = model.positions()
        self.tokens_left = len(ids) - cached
        inputs = _from(cached, inputs, len(ids))
        self._image_mask = inputs.get("visual_pos_masks")
        self._deepstack = inputs.get("deepstack_visual_embeds")
        if cached and not prompt.images and model.embeds_each_token_alone:
            rest = model.embed(ids[cached:])
            inputs |= {name: rest[name] for name in PER_TOKEN if name in rest}
        processors = []
        if sampler.needs_logits:
            processors.append(lambda context, logits: sampler.process(logits))
        self._batch = ar.PromptProcessingBatch(
            model=model.language,
            input_ids=[ids[cached:]],
            inputs_embeds=inputs.pop("inputs_embeds"),
            prompt_kwargs=inputs,
            logits_processors=[processors],
            **options,
        )
        # Some models, and some drafters, need a prompt in one piece.
        self.can_split = self._batch.prefill_step_size is not None
        if scorer and not self.can_split:
            scorer.check_unsplit()

    @property
    def layers(self) -> list[Any]:
        """The engine's cache for this prompt. It is empty until it is restored or computed."""
        layers: list[Any] = self._batch.prompt_cache
        return layers

    @layers.setter
    def layers(self, restored: list[Any]) -> None:
        self._batch.prompt_cache = restored

    def step(self, size: int) -> None:
        """Compute so many tokens. The last of the prompt is left to `finish`."""
        self._prepare()
        self._batch.prefill_step_size = size
        with self._scoring(size):
            self._batch.prompt_step()
        self.tokens_left -= size
        self._positions = self._model.positions()
        # The engine queues steps ahead of the device, but progress and Cancel need them done.
        mx.eval([layer.state for layer in self.layers])

    def finish(self, stop_tokens: set[int]) -> tuple[Any, Any]:
        """Compute the rest. Returns the engine's batch for the reply, and the reply's first token."""
        self._prepare()
        chosen = []

        def choose(logprobs: Any) -> Any:
            chosen.append(self._sampler.choose_from(logprobs))
            return chosen[0]

        with self._scoring(self.tokens_left):
            prefilled = self._batch.generate(choose, stop_tokens.__contains__, False)
        return prefilled, chosen[0]

    @contextlib.contextmanager
    def _scoring(self, size: int) -> Iterator[None]:
        """The engine asks its model for the last token's logits alone, and drops even those."""
        if self._scorer is None:
            yield
            return
        language = self._batch.model
        logits = []

        def call_for_all_logits(*arguments: Any, **options: Any) -> Any:
            self._batch.model = language
            output = language(*arguments, **options | {"logits_to_keep": size})
            logits.append(getattr(output, "logits", output))
            return output

        self._batch.model = call_for_all_logits
        yield
        self._scorer.take(logits.pop(), self._length - self.tokens_left, size)

    def _prepare(self) -> None:
        self._model.restore_positions(self._positions)
        if isinstance(self._deepstack, list) and self._image_mask is not None:
            # The engine cuts Qwen3-VL's image mask to the tokens left, but not the features for it.
            left = int(self._image_mask[:, -self.tokens_left :].sum())
            self._deepstack[:] = [rows[len(rows) - left :] for rows in self._deepstack]


def _from(start: int, inputs: dict[str, Any], length: int) -> dict[str, Any]:
    rest = inputs | {"inputs_embeds": inputs["inputs_embeds"][:, start:]}
    for name, value in inputs.items():
        if isinstance(value, mx.array) and ar._is_sequence_aligned_prompt_kwarg(
            name, value, length
        ):
            rest[name] = ar._slice_sequence_aligned_prompt_kwarg(name, value, start=start)
    return rest
