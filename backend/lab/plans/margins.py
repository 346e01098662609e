"""Where two replies part, and whether rounding explains it, from the logprobs of any engine."""

import itertools
from dataclasses import dataclass
from typing import Any

from ...common import units
from ...wire.texts import shared_length
from ..running.answers import Answer
from ..running.measures import Pass

# In nats: two steps of bfloat16 at the size of a top logit, 16 to 32.
TIE_MARGIN = 0.25


@dataclass(frozen=True)
class Margin:
    token: int | None
    nats: float | None

    @property
    def is_tie(self) -> bool | None:
        return None if self.nats is None else self.nats <= TIE_MARGIN


def _tokens(scored: Answer, text: str) -> list[dict[str, Any]]:
    """The reply's logprobs, if the engine gave real ones for this very text."""
    # In bfloat16, a token above about 94% has a logprob of exactly 0. Its alternatives do not.
    real = any(
        token.get("logprob") or any(_alternatives(token).values()) for token in scored.logprobs
    )
    return scored.logprobs if real and scored.text == text else []


def margin(
    first: str, first_scored: Answer, second: str, second_scored: Answer | None = None
) -> Margin:
    """Where two replies part, and by how many nats the model preferred one way to the other.

    One side's logprobs are enough.
    """
    first_tokens = _tokens(first_scored, first)
    second_tokens = _tokens(second_scored, second) if second_scored else []
    position, nats = _by_both(first_tokens, second_tokens)
    for mine, tokens, theirs in ((first, first_tokens, second), (second, second_tokens, first)):
        if nats is None and tokens:
            found, nats = _by_one(mine, tokens, theirs)
            position = found if position is None else position
    if first_scored.is_sampled or (second_scored and second_scored.is_sampled):
        nats = None  # chance chose the token, and not a preference
    return Margin(position, nats)


def _first_difference(first: list[dict[str, Any]], second: list[dict[str, Any]]) -> int | None:
    """A reply that ends first differs there too: its end token has no logprob entry."""
    if not (first and second):
        return None
    pairs = itertools.zip_longest(*([token["token"] for token in side] for side in (first, second)))
    return next((position for position, (a, b) in enumerate(pairs) if a != b), None)


def _alternatives(token: dict[str, Any]) -> dict[str, float]:
    return {one["token"]: one["logprob"] for one in reversed(token.get("top_logprobs") or [])}


def _by_both(
    first: list[dict[str, Any]], second: list[dict[str, Any]]
) -> tuple[int | None, float | None]:
    """How far each side preferred its own token to the other's; the larger of the two."""
    position = _first_difference(first, second)
    if position is None or position == min(len(first), len(second)):
        return position, None
    margins = []
    for mine, theirs in ((first[position], second[position]), (second[position], first[position])):
        top = _alternatives(mine)
        if len(top) < 2:
            return position, None
        # Outside the top few, it is at least as far off as the last of them.
        margins.append(mine["logprob"] - top.get(theirs["token"], min(top.values())))
    return position, max(margins)


def _by_one(
    mine: str, tokens: list[dict[str, Any]], theirs: str
) -> tuple[int | None, float | None]:
    """How far one side preferred its token to the likeliest that the other's text goes on with."""
    parted_at = shared_length(mine, theirs)
    # The text has markers around reasoning and calls that the tokens lack, or the other way round.
    start = mine.find("".join(token["token"] for token in tokens).strip())
    if not 0 <= start <= parted_at:
        return None, None
    start -= len(tokens[0]["token"]) - len(tokens[0]["token"].lstrip())
    for position, token in enumerate(tokens):
        if start + len(token["token"]) <= parted_at:
            start += len(token["token"])
            continue
        top, rest = _alternatives(token), theirs[max(0, start) :]
        if len(top) < 2 or not rest:  # an end token cannot be told from text
            return position, None
        fitting = [value for text, value in top.items() if text and rest.startswith(text)]
        return position, token["logprob"] - max(fitting, default=min(top.values()))
    return None, None


def top_token_agreement(baseline: Pass, variant: Pass) -> float | None:
    """Over the positions where both had the same text before them."""
    agreed = compared = 0
    for index in range(len(baseline.cold)):
        first, second = (
            _tokens(one.scored[index], one.cold[index].text) for one in (baseline, variant)
        )
        position = _first_difference(first, second)
        if position is None:
            agreed += min(len(first), len(second))
            compared += min(len(first), len(second))
        else:
            agreed += position
            compared += position + 1
    return units.share(agreed, compared)
