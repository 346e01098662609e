"""The logprobs of a prompt's own tokens, from the logits of one prefill step at a time."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ... import wire
from ...wire.messages import Message
from ...wire.plans import Prompt
from .detokenize import Vocabulary
from .refusals import unusable
from .reply_writer import LOWEST_LOGPROB
from .sampling import normalized

# A step is no longer than its logits allow, however much memory there is.
MOST_STEP_BYTES = 400_000_000
# For a model, or a drafter, that needs a prompt in one piece.
MOST_UNSPLIT_BYTES = 4_000_000_000
# Each logit is there twice in float32 if the model caps it. Ranking takes four more copies, of one
# of a step's parts at a time.
BYTES_PER_LOGIT = 12
PARTS_OF_A_STEP = 4


class PromptScorer:
    def __init__(
        self,
        prompt: Prompt,
        vocabulary: Vocabulary,
        logits_per_token: int,
        spelled: list[bytes] | None,
        tell: Callable[[int, list[list[wire.Logprob]]], None],
    ) -> None:
        """`spelled` has each token's part of the prompt's text. Only the first rank has it."""
        assert prompt.scored_tokens is not None
        # So many tokens, after the first, have their logprobs.
        self.done = prompt.scored_tokens
        self.bytes_per_token = BYTES_PER_LOGIT * logits_per_token
        self.longest_step = max(1, MOST_STEP_BYTES // self.bytes_per_token)
        self._ids = prompt.ids
        self._alternatives = prompt.sampling.top_logprobs
        self._vocabulary = vocabulary
        self._spelled = spelled
        self._tell = tell
        if spelled:  # nothing predicts the first token
            tell(0, [[wire.Logprob(list(spelled[0]), 0)]])

    def check_unsplit(self) -> None:
        """Raises `Refused` if the logits of the whole prompt are too many for one step."""
        limit = MOST_UNSPLIT_BYTES // self.bytes_per_token
        if len(self._ids) > limit:
            message = Message(
                "This model, or its drafter, computes a prompt in one piece, so only one of up to "
                "{limit:,} tokens gets logprobs.",
                limit=limit,
            )
            raise unusable(message, "echo")

    def take(self, logits: Any, start: int, size: int) -> None:
        """The logits after each of `size` tokens from `start` on. Every rank computes them."""
        if logits.shape[1] != size:
            raise unusable(Message("This model gives no logprobs for the tokens of a prompt."))
        mx.eval(logits)
        end = min(start + size, len(self._ids) - 1)
        part = max(1, size // PARTS_OF_A_STEP)
        for first in range(self.done, end, part) if self._spelled else ():
            last = min(first + part, end)
            self._tell(first + 1, self._score(logits[0, first - start : last - start], first + 1))
        self.done = max(self.done, end)

    def _score(self, logits: Any, position: int) -> list[list[wire.Logprob]]:
        logprobs = normalized(logits.astype(mx.float32))
        ids = mx.array(self._ids[position : position + len(logprobs)], mx.uint32)[:, None]
        if count := self._alternatives:
            likeliest = mx.argpartition(-logprobs, count - 1, axis=-1)[:, :count]
            ids = mx.concatenate([ids, likeliest], axis=-1)
        values = mx.maximum(mx.take_along_axis(logprobs, ids, axis=-1), LOWEST_LOGPROB)
        mx.eval(ids, values)
        rows = zip(ids.tolist(), values.tolist(), strict=True)
        return [self._spell(position + offset, *row) for offset, row in enumerate(rows)]

    def _spell(self, position: int, ids: list[int], values: list[float]) -> list[wire.Logprob]:
        assert self._spelled
        own, *others = zip(ids, values, strict=True)
        others.sort(key=lambda pair: (-pair[1], pair[0]))
        scores = []
        for token, value in (own, *others):
            is_own = token == own[0]
            spelled = self._spelled[position] if is_own else self._vocabulary.spell(token)
            scores.append(wire.Logprob(list(spelled), value))
        return scores
