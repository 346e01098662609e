"""Speculation without a draft model, on the engine's own verification and rollback."""

from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx_vlm.generate import ar
from mlx_vlm.speculative import cache_state, common, dflash

from ..engine.penalties import Penalties
from ..hooks import Function, Setup, wrap
from ..request_state import by_uid, current
from .ngrams import NgramDrafter

DEFAULT_DRAFT_TOKENS = 7
# Every row is verified at the longest draft's length. With more rows, that costs more than it saves.
MAX_DRAFTING_ROWS = 4


class LookupRounds:
    """The state that the engine's speculative batch steps, extends and filters."""

    def __init__(
        self, batch: Any, drafter: NgramDrafter, penalties: Penalties | None, rope_deltas: Any
    ) -> None:
        """It begins with one row."""
        self.cache = batch.prompt_cache
        self._model = batch.model
        self._counters = batch.draft_model
        self._sampler = None if batch.greedy_sampling else batch.sampler
        self._drafters = [drafter]
        # A token is recorded in its row's penalties once it has been the model's input.
        self._penalties = [penalties]
        self._rope_deltas = rope_deltas
        # Each row's next token, while it is being computed one step ahead.
        self._ahead: Any = None

    def extend(self, other: "LookupRounds") -> None:
        if self._ahead is not None:  # `other` has just had its first token
            joining = other._next_tokens(mx.array([d.tokens[-1] for d in other._drafters]), [1])
            self._ahead = mx.concatenate([self._ahead, joining])
        mx.eval([layer.state for layer in self.cache + other.cache])
        self.cache[:] = ar._extend_cache(self.cache, other.cache)
        self._drafters += other._drafters
        self._penalties += other._penalties
        if self._rope_deltas is not None:
            self._rope_deltas = mx.concatenate([self._rope_deltas, other._rope_deltas])

    def filter(self, keep: list[int]) -> None:
        self._drafters = [self._drafters[row] for row in keep]
        self._penalties = [self._penalties[row] for row in keep]
        if not keep:
            self.cache.clear()
            return
        rows = mx.array(keep, mx.int32)
        if self._ahead is not None:
            self._ahead = self._ahead[rows]
        for layer in self.cache:
            layer.filter(rows)
        if self._rope_deltas is not None:
            self._rope_deltas = self._rope_deltas[rows]

    def step(self, budgets: list[int], positions: list[int], thinking: Any) -> list[list[int]]:
        drafting = len(budgets) <= MAX_DRAFTING_ROWS
        drafts = [
            drafter.draft()[: budget - 1] if drafting else []
            for drafter, budget in zip(self._drafters, budgets, strict=True)
        ]
        width = max(map(len, drafts))
        inputs = mx.array(
            [
                [drafter.tokens[-1], *draft, *[0] * (width - len(draft))]
                for drafter, draft in zip(self._drafters, drafts, strict=True)
            ]
        )
        if not width or self._ahead is not None:
            return self._plain_step(inputs[:, 0], positions, thinking, go_ahead=not width)
        output, transaction = self._verify(inputs)
        try:
            logits = self._penalized(output.logits, inputs)
            accepted, rows = self._accept(
                logits, inputs[:, 1:], budgets, positions, thinking, self._is_uniform(transaction)
            )
            cache_state.commit_speculative_round(
                self._model, self.cache, transaction, accepted, width + 1
            )
        except BaseException:
            cache_state.abort_speculative_round(transaction)
            raise
        self._record([inputs[index, : len(row)] for index, row in enumerate(rows)])
        self._counters.speculative_total_rounds += 1
        self._counters.speculative_total_drafted += width
        for drafter, draft, row in zip(self._drafters, drafts, rows, strict=True):
            drafter.advance(row, len(draft))
        return rows

    def _plain_step(
        self, last: Any, positions: list[int], thinking: Any, go_ahead: bool
    ) -> list[list[int]]:
        """With nothing to draft, build the next step while this one runs, as the engine does."""
        tokens = self._next_tokens(last, positions) if self._ahead is None else self._ahead
        self._ahead = None
        if go_ahead and not any(thinking):  # a thinking budget may replace the token
            self._ahead = self._next_tokens(tokens, [position + 1 for position in positions])
        emitted = [[token] for token in tokens.tolist()]
        rows: list[list[int]] = common._apply_thinking_budget(
            [0] * len(emitted), emitted, thinking, list(range(len(emitted)))
        )[1]
        for drafter, row in zip(self._drafters, rows, strict=True):
            drafter.advance(row, drafted=0)
        return rows

    def _next_tokens(self, last: Any, positions: list[int]) -> Any:
        logits = self._model(last[:, None], cache=self.cache, **self._positioning()).logits
        logits = self._penalized(logits, last[:, None])
        self._record(last[:, None])
        tokens, _ = ar._sample_batch_tokens(
            logits[:, -1], self._sampler, greedy=self._sampler is None,
            compute_logprobs=False, top_logprobs_k=0, positions=positions,
        )  # fmt: skip
        mx.async_eval(tokens)
        return tokens

    def _penalized(self, logits: Any, inputs: Any) -> Any:
        if not any(self._penalties):
            return logits
        rows = [
            penalties.apply(logits[row], inputs[row]) if penalties else logits[row]
            for row, penalties in enumerate(self._penalties)
        ]
        return mx.stack(rows)

    def _record(self, inputs: Any) -> None:
        for row, penalties in enumerate(self._penalties):
            if penalties:
                penalties.record(inputs[row])

    def _positioning(self) -> dict[str, Any]:
        if self._rope_deltas is None:
            return {}
        return {"rope_deltas": self._rope_deltas}

    def _verify(self, inputs: Any) -> tuple[Any, Any]:
        """The logits, and what the engine needs to take rejected tokens back."""
        extra = self._positioning()
        if hasattr(self._model, "rollback_speculative_cache"):
            output = self._model(
                inputs, cache=self.cache, capture_layer_ids=[], speculative_verify=True, **extra
            )
            return output, output.gdn_states
        output, transaction = common.verify_forward(self._model, inputs, self.cache, **extra)
        return output, transaction

    def _is_uniform(self, transaction: Any) -> bool:
        """Whether all rows must keep as many tokens. A model's own rollback may not say that they must."""
        if not isinstance(transaction, cache_state.SpeculativeCacheTransaction):
            return True
        return bool(
            common._requires_uniform_batch_acceptance(self._counters, self._model, self.cache)
        )

    def _accept(
        self, logits: Any, drafts: Any, budgets: list[int], positions: list[int], thinking: Any,
        uniform: bool,
    ) -> tuple[list[int], list[list[int]]]:  # fmt: skip
        if self._sampler is None:
            _, rows = common._speculative_walk_batch(drafts, mx.argmax(logits, axis=-1), budgets)
        else:
            _, rows = dflash._sample_dflash_target_walk(
                logits, drafts, self._sampler, budgets,
                row_ids=[0] * len(budgets), base_positions=positions,
            )  # fmt: skip
        if uniform:
            rows = [row[: min(map(len, rows))] for row in rows]
        accepted = [len(row) - 1 for row in rows]
        result: tuple[list[int], list[list[int]]] = common._apply_thinking_budget(
            accepted, rows, thinking, list(range(len(rows))), uniform=uniform
        )
        return result


def install(setup: Setup) -> None:
    max_draft = setup.settings.draft_tokens or DEFAULT_DRAFT_TOKENS
    counters = SimpleNamespace(speculative_total_rounds=0, speculative_total_drafted=0)

    @wrap(ar.BatchGenerator, "insert")
    def remember_prompt(original: Function, self: Any, prompts: Any, **kwargs: Any) -> Any:
        state = current.get()
        if state.speculative:
            state.lookup_prompt_ids = prompts[0]
        return original(self, prompts, **kwargs)

    @wrap(ar.PromptProcessingBatch, "generate")
    def start_rounds(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        state = by_uid[self.uids[0]]
        prompt_ids, state.lookup_prompt_ids = state.lookup_prompt_ids, None
        plain = original(self, *args, **kwargs)
        if prompt_ids is None:
            return plain
        batch = ar.SpeculativeGenerationBatch(
            model=self.model,
            draft_model=counters,
            draft_kind="lookup",
            uids=plain.uids,
            first_tokens=plain._next_tokens,
            prompt_cache=plain.prompt_cache,
            sampler=plain.sampler,
            stop_criteria=plain.stop_criteria,
            max_tokens=plain.max_tokens,
            hidden=None,
            shared_kv_states=None,
            prompt_tokens=None,
            greedy_sampling=self.greedy_sampling,
            thinking_budget_criteria=plain.thinking_budget_criteria,
        )
        batch.can_extend = True
        drafter = NgramDrafter([*prompt_ids, plain._next_tokens.item()], max_draft)
        batch._batch_state = LookupRounds(batch, drafter, state.penalties, plain._rope_deltas)
        return batch
