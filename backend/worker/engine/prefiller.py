"""Take a sequence from its admission to its first token, with the cache's help."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx_vlm.models.cache import make_prompt_cache

from ... import wire
from ...wire.messages import Message
from ..cache.cached_prompt import CachedPrompt, Demands
from ..cache.prefix_cache import PrefixCache
from ..cache.prompts import Prompt
from ..cache.ram import SHORTEST
from ..cache.replies import CHECKPOINT_COPIES, Foreseen
from ..group.ranks import Ranks
from ..memory.control import Memory
from .intake import PROBE_ID
from .kv_size import measure_kv
from .model import Model
from .prefill import PromptPrefill
from .refusals import Refused
from .scheduler import Phase
from .sequence import Sequence
from .vision import Embedded, Vision

# Quantized and unquantized entries must never be taken for each other.
UNQUANTIZED_SALT = 0x5EED
NO_CHECKPOINT = Message(
    "To fit in memory, it left out a checkpoint, so the next turn may compute more of its prompt."
)


class Prefiller:
    def __init__(
        self,
        model: Model,
        settings: wire.WorkerSettings,
        vision: Vision,
        cache: PrefixCache,
        memory: Memory,
        ranks: Ranks,
        report: wire.Report,
    ) -> None:
        self._model = model
        self._settings = settings
        self._vision = vision
        self._cache = cache
        self._memory = memory
        self._ranks = ranks
        self._report = report

    def admit(self, sequence: Sequence, is_slim: bool, prefilling: list[Sequence]) -> None:
        sequence.end_stage("queue")
        sequence.phase = Phase.PREFILL
        sequence.computed_tokens = 0
        sequence.cache_clears = self._cache.clears
        prompt = sequence.prompt
        is_quantized = sequence.batch_kind = self._is_quantized(sequence)
        if self._settings.kv_bits and not is_quantized:
            sequence.summary.note(
                Message(
                    "The KV cache was not quantized: the prompt is under {start:,} tokens.",
                    start=self._settings.kv_start,
                )
            )
        if self._model.speculation != "off":
            sequence.count_drafts()
        options = self._options(sequence, is_quantized)
        if prompt.images and not prompt.written:
            sequence.send(wire.Prefilled(sequence.id, 0, 0))
        embedded = self._vision.embed(sequence)
        if prompt.images:
            sequence.send(wire.Started(sequence.id, sequence.may_not_fit))
        with sequence.stage("restore") if self._cache.layout else contextlib.nullcontext():
            cached = self._look_up(sequence, embedded, is_slim, prefilling)
            prefill = PromptPrefill(
                self._model,
                prompt,
                embedded.inputs,
                cached,
                sequence.sampler,
                sequence.prompt_scorer,
                **options,
            )
            if cached and sequence.cached_prompt:
                # The engine has made the layers of a cold prompt, so a hit computes what a miss would.
                prefill.layers = sequence.cached_prompt.restore(prefill.layers)
                mx.eval([layer.state for layer in prefill.layers])
        sequence.prefill = prefill
        sequence.cached_tokens = sequence.computed_tokens = cached
        if sequence.is_ahead:
            return
        if sequence.known_as and self._cache.replies:
            self._cache.replies.settle(sequence.known_as)
        if kv := self._report.facts.kv:
            self._memory.reclaimer.leave_room_on_machine(kv.bytes_per_token * prefill.tokens_left)
        _tell_progress(sequence)

    def _is_quantized(self, sequence: Sequence) -> bool:
        """The engine's own starting length is ignored by one scheme, and forgotten by the other."""
        is_long = len(sequence.prompt.ids) >= self._settings.kv_start or sequence.id == PROBE_ID
        return bool(self._settings.kv_bits) and is_long

    def as_cached(self, sequence: Sequence, embedded: Embedded | None = None) -> Prompt:
        """With images, the cache knows a prompt only once it is `embedded`."""
        if embedded is None and sequence.known_as:
            return sequence.known_as
        salt = embedded.cache_salt if embedded else self._vision.text_salt
        if self._settings.kv_bits and not self._is_quantized(sequence):
            salt ^= UNQUANTIZED_SALT
        ids = embedded.cache_ids if embedded else sequence.prompt.all_ids
        sequence.known_as = Prompt(ids, salt, sequence.prompt.key_id)
        return sequence.known_as

    def _options(self, sequence: Sequence, is_quantized: bool) -> dict[str, Any]:
        """For the engine's `PromptProcessingBatch`."""
        settings = self._settings
        options: dict[str, Any] = {
            "uids": [sequence.id],
            "max_tokens": [sequence.tokens_left],
            "prefill_step_size": settings.prefill_step_size,
        }
        if is_quantized:
            options["kv_bits"] = settings.kv_bits
            options["kv_quant_scheme"] = settings.kv_scheme
            options["kv_group_size"] = settings.kv_group_size
            options["kv_key_bits"] = settings.kv_key_bits
            options["kv_value_bits"] = settings.kv_value_bits
        if self._model.drafter is None or sequence.is_ahead:
            return options
        # The engine then keeps the states that a draft model reads.
        options["draft_model"] = self._model.drafter
        options["draft_kind"] = method = self._model.speculation
        language = self._model.language
        if method == "dflash" and not is_quantized and hasattr(language, "make_cache"):
            # It would make the layers of a batch, whose steps are slower.
            options["warm_cache"] = make_prompt_cache(language)
        return options

    def _look_up(
        self, sequence: Sequence, embedded: Embedded, is_slim: bool, prefilling: list[Sequence]
    ) -> int:
        """Returns how many of the prompt's tokens the cache has."""
        if self._cache.layout is None:
            return 0
        prompt = sequence.prompt
        known_as = self.as_cached(sequence, embedded)
        for other in prefilling:
            self._share_rows(other, known_as)
        make_room = functools.partial(self._memory.make_room, sequence)
        demands = Demands(sequence.tokens_left, is_slim, make_room, sequence.is_ahead)
        # The last token is always computed, for the logits after it. The cache has no logits.
        longest = sequence.prompt_scorer.done if sequence.prompt_scorer else len(known_as) - 1
        found = self._cache.look_up(known_as, demands, embedded.shortest_hit, longest)
        if sequence.is_ahead:
            self._begin_ahead(sequence, found)
        elif not prompt.written:  # the reply's tokens are of no use to a later prompt's checkpoints
            found.plan_checkpoints(
                embedded.shortest_hit, prompt.passing_tokens, prompt.ends_with_user
            )
            sequence.summary.had_no_room_to_read = found.had_no_room_to_read
            sequence.summary.ram_evictions = self._cache.ram.evictions
        sequence.cached_prompt = found
        return found.hit.length

    def _share_rows(self, other: Sequence, new: Prompt) -> None:
        theirs = other.cached_prompt
        if not (theirs and other.prefill and theirs.prompt.salt == new.salt):
            return
        shared = new.agrees_until(0, theirs.prompt.ids[: other.computed_tokens])
        if shared - other.cached_tokens >= SHORTEST:
            with self._storing(other):
                theirs.share(other.prefill.layers, other.computed_tokens)

    def _begin_ahead(self, sequence: Sequence, found: CachedPrompt) -> None:
        """Raises `Refused` if it is not worth a step, or if anything would have to give way to it."""
        assert self._cache.replies
        known_as = found.prompt
        kv = self._report.facts.kv
        size = CHECKPOINT_COPIES * kv.fixed_bytes if kv else 0
        if found.hit.in_ram:
            size += found.bytes_to_restore()
        elif kv:
            size += kv.bytes_per_token * found.rows
        # Reading from the SSD could not be interrupted, and is quicker than computing.
        is_on_ssd = self._cache.peek(known_as) - found.hit.length > SHORTEST
        is_worth_it = len(known_as) - found.hit.length > SHORTEST and not is_on_ssd
        if not all(self._ranks.all(is_worth_it and self._memory.make_room(sequence, size))):
            raise Refused(wire.GaveWay())
        # Its last token is not computed.
        computed = known_as.changed(len(known_as) - 1, [])
        self._cache.replies.foresee(Foreseen(computed, since=max(SHORTEST, found.seen_before)))

    def next_size(self, sequence: Sequence, most: int) -> int:
        """A step ends at the next checkpoint. 0 means that `finish` computes all that is left."""
        assert sequence.prefill
        done = sequence.computed_tokens
        planned = sequence.cached_prompt.planned if sequence.cached_prompt else {}
        stops = [position - done for position in planned if position > done]
        if sequence.prefill.can_split:
            stops += [most, sequence.prefill.tokens_left - 1]
            if sequence.prompt_scorer:
                stops.append(sequence.prompt_scorer.longest_step)
        return min(stops, default=0)

    def step(self, sequence: Sequence, size: int, fork: int | None) -> None:
        prefill = sequence.prefill
        assert prefill
        if fork and sequence.cached_prompt:
            sequence.cached_prompt.plan_fork(fork)
        with self._memory.measuring(sequence, size, self._vision.trim()):
            prefill.step(size)
            sequence.computed_tokens += size
            with self._storing(sequence):
                if sequence.cached_prompt:
                    sequence.cached_prompt.reserve_rows(prefill.layers, sequence.computed_tokens)
        # Saving takes what room there is, so it is no part of the measurement.
        with self._storing(sequence):
            if in_cache := sequence.cached_prompt:
                in_cache.advance(prefill.layers, sequence.computed_tokens)
                if in_cache.skipped_checkpoint:
                    sequence.summary.note(NO_CHECKPOINT)
        sequence.end_stage("prefill")
        _tell_progress(sequence)

    def finish(self, sequence: Sequence) -> Any:
        """Gives the sequence its first token. Returns the engine's batch, which has its layers."""
        assert sequence.prefill
        layers = list(sequence.prefill.layers)
        prefilled, token = sequence.prefill.finish(sequence.stop_tokens)
        if sequence.prompt.has_grammar:
            token = self._ranks.leaders(token)
        if sequence.id == PROBE_ID:
            measure_kv(layers, self._settings, self._report)
            self._cache.open(self._model.language, layers, sequence.prompt_tokens, self._report)
        with self._storing(sequence):
            if sequence.cached_prompt:
                sequence.cached_prompt.finish(layers, sequence.prompt_tokens - 1)
        sequence.prefill = sequence.cached_prompt = sequence.prompt_scorer = None
        sequence.computed_tokens = sequence.prompt_tokens
        sequence.phase = Phase.DECODE
        self._memory.end_prefill(sequence)
        sequence.end_stage("prefill")
        _tell_progress(sequence)
        if sequence.max_tokens:
            sequence.append(token.item())
        else:
            sequence.end_without_reply()
        return prefilled

    def abandon(self, sequence: Sequence) -> None:
        """What has been computed is kept, so that the same request goes on from there."""
        with self._storing(sequence):
            if sequence.prefill and sequence.cached_prompt:
                sequence.cached_prompt.abandon(sequence.prefill.layers, sequence.computed_tokens)
        sequence.prefill = sequence.cached_prompt = None

    @contextlib.contextmanager
    def _storing(self, sequence: Sequence) -> Iterator[None]:
        """The reply does not depend on it, so a failure here ends only the caching."""
        try:
            with sequence.stage("store") if sequence.cached_prompt else contextlib.nullcontext():
                yield
        except Exception as error:
            logging.exception("A prompt could not be cached")
            sequence.summary.note(Message("The prompt could not be cached: {error}", error=error))
            sequence.cached_prompt = None


def _tell_progress(sequence: Sequence) -> None:
    if sequence.prompt.written:
        sequence.send(wire.Recomputed(sequence.id))
    else:
        sequence.send(wire.Prefilled(sequence.id, sequence.computed_tokens, sequence.cached_tokens))
