"""Tell the scheduler what a new prompt has in common with the cache, and with other prompts."""

from collections.abc import Callable, Iterable

from ..cache import checkpoints
from ..cache.prefix_cache import PrefixCache
from ..cache.prompts import Prompt
from .scheduler import Phase
from .sequence import Sequence


def compare(
    new: Sequence,
    others: Iterable[Sequence],
    cache: PrefixCache,
    as_cached: Callable[[Sequence], Prompt],
) -> None:
    """`as_cached` gives the prompt of a sequence without images, as the cache knows it."""
    rivals = [one for one in others if one.phase in (Phase.WAITING, Phase.PREFILL)]
    if cache.layout is None or new.texts:
        return
    if new.prompt.images:  # only its admission shows what the cache has, so that comes soon
        new.computed_tokens = new.prompt_tokens
        return
    if not rivals or new.prompt_scorer:  # which computes all of its tokens
        return
    ours = as_cached(new)
    new.computed_tokens = cache.peek(ours)
    for rival in rivals:
        if rival.prompt.images or rival.has_ended:
            continue
        theirs = as_cached(rival)
        if theirs.salt != ours.salt:
            continue
        if rival.phase is Phase.WAITING and not (rival.computed_tokens or rival.prompt_scorer):
            rival.computed_tokens = cache.peek(theirs)
        # A prompt's last token is always computed.
        shared = min(ours.agrees_until(0, theirs.ids), len(ours) - 1, len(theirs) - 1)
        for one, other in ((new, rival), (rival, new)):
            if shared - one.computed_tokens >= checkpoints.LEAST_GAIN and not one.prompt_scorer:
                one.shared_starts[other.id] = shared
