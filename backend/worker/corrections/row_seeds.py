"""Let requests with different seeds share a batch.

The engine has one seed per batch. Every unseeded request gets a seed of its own from the
console, so without this no two sampled requests would be decoded together.
"""

from typing import Any

import mlx.core as mx
from mlx_vlm.generate.ar import GenerationBatch, PromptProcessingBatch
from mlx_vlm.server.generation import _BATCH_SETTINGS, ResponseGenerator

from ..hooks import Function, Setup, wrap
from ..request_state import by_uid, state_of

SEED_POSITION = _BATCH_SETTINGS.index("seed")


class RowSampler:
    """Samples each row with its own request's sampler, as if that request ran alone."""

    def __init__(self, fallback: Any) -> None:
        self._fallback = fallback
        self.uids: list[int] = []

    def sample_target(self, logprobs: Any, *, row_ids: list[int], positions: list[int]) -> Any:
        rows = []
        for row, uid in enumerate(self.uids):
            state = by_uid.get(uid)
            sampler = state.sampler if state else self._fallback
            rows.append(
                sampler.sample_target(
                    logprobs[row : row + 1], row_ids=[0], positions=[positions[row]]
                )
            )
        return mx.concatenate(rows)


def _shares(args: Any) -> bool:
    return args.temperature > 0 and not state_of(args).speculative


def install(setup: Setup) -> None:
    @wrap(ResponseGenerator, "_batch_key")
    def batch_key(original: Function, self: Any, request: Any) -> Any:
        key = list(original(self, request))
        if _shares(request.args):
            state_of(request.args).sampler = self._make_sampler(request.args)
        if _shares(request.args) or request.args.temperature == 0:
            key[SEED_POSITION] = None
        return tuple(key)

    @wrap(ResponseGenerator, "_new_batch")
    def new_batch(original: Function, self: Any, args: Any) -> Any:
        batch = original(self, args)
        if _shares(args):
            batch.sampler = RowSampler(batch.sampler)
        return batch

    @wrap(PromptProcessingBatch, "generate")
    def first_token(original: Function, self: Any, sampler: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(sampler, RowSampler):
            sampler.uids = list(self.uids)
        return original(self, sampler, *args, **kwargs)

    @wrap(GenerationBatch, "_step")
    def next_token(original: Function, self: Any) -> Any:
        if isinstance(self.sampler, RowSampler):
            self.sampler.uids = list(self.uids)
        return original(self)
