"""Penalties over all that they are meant to count. The engine's see the last 20 tokens."""

import copy
from typing import Any

import mlx.core as mx
from mlx_vlm.generate.ar import PromptProcessingBatch
from mlx_vlm.server.generation import ResponseGenerator

from ..engine.penalties import Penalties
from ..hooks import Function, Setup, wrap
from ..request_state import state_of

# For each token, the engine makes an array of all that it shows its other processors. They need
# no more than the last token.
CONTEXT_TOKENS = 16


class Processor:
    """The engine calls it for a reply's first token, and `process_last_token` for the others."""

    def __init__(self, penalties: Penalties) -> None:
        self._penalties = penalties

    def __call__(self, context: Any, logits: Any) -> Any:
        return self._penalties.apply(logits)

    def process_last_token(self, token: int, logits: Any) -> Any:
        self._penalties.record(mx.array([token]))
        return self._penalties.apply(logits)


def install(setup: Setup) -> None:
    @wrap(ResponseGenerator, "_make_logits_processors")
    def penalize(original: Function, self: Any, args: Any, input_ids: Any) -> Any:
        others = copy.copy(args)
        others.repetition_penalty = others.presence_penalty = others.frequency_penalty = None
        processors = original(self, others, input_ids)
        repetition = args.repetition_penalty or 1
        presence, frequency = args.presence_penalty or 0, args.frequency_penalty or 0
        if repetition != 1 or presence or frequency:
            penalties = Penalties(input_ids, repetition, presence, frequency)
            state_of(args).penalties = penalties
            # After a bias, as in Transformers, and before a grammar's mask.
            processors.insert(1 if args.logit_bias else 0, Processor(penalties))
        return processors

    @wrap(PromptProcessingBatch, "__init__")
    def shorten_context(original: Function, self: Any, **kwargs: Any) -> None:
        original(self, **kwargs)
        self._token_context = [ids[-CONTEXT_TOKENS:] for ids in self._token_context]
