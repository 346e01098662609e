"""Keep an abandoned prefill in the cache, so that the retry resumes where it stopped."""

import logging
from typing import Any

from mlx_vlm.generate.ar import PromptProcessingBatch

from ..hooks import Function, Setup, wrap


def install(setup: Setup) -> None:
    @wrap(PromptProcessingBatch, "remove")
    def keep_progress(original: Function, self: Any, uid: int) -> None:
        row = self.uids.index(uid)
        if self._apc_coordinator is not None and not self.failed:
            try:
                _commit(self, row)
            except Exception:  # this runs in the loop that serves every other request
                logging.exception("The abandoned prefill could not be cached")
        original(self, uid)

    # The engine also removes rows after an error, when the cache may be half updated.
    PromptProcessingBatch.failed = False
    for step in ("prompt_step", "generate"):

        @wrap(PromptProcessingBatch, step)
        def remember_failure(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
            self.failed = True
            result = original(self, *args, **kwargs)
            self.failed = False
            return result


def _commit(batch: Any, row: int) -> None:
    meta = batch._apc_meta[row]
    done = batch._row_real_tokens_processed(row)
    if done > meta["prefix_len"]:
        batch._apc_coordinator.commit(
            batch.prompt_cache,
            meta["full_input_ids"][:done],
            batch_idx=row,
            extra_hash=meta["extra_hash"],
            skip_first_n_tokens=meta["prefix_len"],
        )
