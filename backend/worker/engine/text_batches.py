"""A request's texts to embed or rerank, in steps that fit the memory."""

from collections.abc import Callable
from typing import Any

from ... import wire

# A larger step is no faster, and only delays a client that has left.
MOST_STEP_BYTES = 256_000_000
MOST_STEP_TOKENS = 8192
# What a layer holds at once, in float32: copies of a token's vector, of its feed-forward values, and
# of each head's scores.
HIDDEN_COPIES = 8
INNER_COPIES = 4
SCORE_COPIES = 3
VALUE_BYTES = 4


class Steps:
    """Work that has no cache and no batch to join. Each of the loop's `Pool` steps does some."""

    def __init__(self, lengths: list[int]) -> None:
        """`lengths` are those of its pieces, in tokens."""
        self.lengths = lengths
        # Pieces of like length waste the least on padding.
        self.waiting = sorted(range(len(lengths)), key=lambda index: -lengths[index])

    @property
    def longest(self) -> int:
        return self.lengths[self.waiting[0]]

    def least_bytes(self) -> int:
        raise NotImplementedError

    def step(self, free_bytes: float) -> wire.RequestEvent:
        raise NotImplementedError


class TextBatches(Steps):
    def __init__(
        self,
        lengths: list[int],
        config: Any,
        compute: Callable[[list[int]], wire.RequestEvent],
        most_rows: int = MOST_STEP_TOKENS,
    ) -> None:
        """`compute` takes the indexes of one step's texts."""
        super().__init__(lengths)
        self._config = getattr(config, "text_config", None) or config
        self._compute = compute
        self._most_rows = most_rows

    def least_bytes(self) -> int:
        """What the next step takes with one text, even if attention is fused."""
        hidden = getattr(self._config, "hidden_size", 1024)
        inner = getattr(self._config, "intermediate_size", None) or 4 * hidden
        return int(VALUE_BYTES * self.longest * (HIDDEN_COPIES * hidden + INNER_COPIES * inner))

    def step(self, free_bytes: float) -> wire.RequestEvent:
        heads = getattr(self._config, "num_attention_heads", 16)
        row_bytes = self.least_bytes() + VALUE_BYTES * SCORE_COPIES * heads * self.longest**2
        fitting = int(min(MOST_STEP_BYTES, free_bytes / 2) / row_bytes)
        count = max(1, min(fitting, MOST_STEP_TOKENS // self.longest, self._most_rows))
        indexes = self.waiting[:count]
        self.waiting = self.waiting[count:]
        return self._compute(indexes)
