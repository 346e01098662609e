"""Send a reply's first token before the second is computed.

The engine starts each step before it sends the token of the step before, so that the device is never
idle. Starting a step can take as long as the step, and on a CPU it always does. For a first token,
which has been ready since the prefill, the start is put off until the token is on its way.
"""

from typing import Any

import mlx.core as mx
from mlx_vlm.generate.ar import GenerationBatch
from mlx_vlm.server.generation import ResponseGenerator

from ..hooks import Function, Setup, wrap


def install(setup: Setup) -> None:
    put_off: list[Any] = []
    start = mx.async_eval

    @wrap(GenerationBatch, "next")
    def build_only(original: Function, self: Any) -> Any:
        if any(self._num_tokens):
            return original(self)
        # Only the generation thread starts steps.
        mx.async_eval = lambda *arrays: put_off.extend(arrays)
        try:
            return original(self)
        finally:
            mx.async_eval = start

    @wrap(GenerationBatch, "_eval_pending_state")
    def unless_all_end(original: Function, self: Any) -> None:
        """A reply of one token would wait here for a second that no one gets."""
        if mx.async_eval is start or len(self) > 1:
            original(self)

    @wrap(ResponseGenerator, "_emit_responses")
    def send_then_start(original: Function, self: Any, *args: Any) -> None:
        arrays = put_off[:]
        put_off.clear()
        original(self, *args)
        if arrays:
            start(arrays)
