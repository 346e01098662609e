"""Let penalties see the end of the whole prompt. After a cache hit, the engine shows them only the rest."""

from typing import Any

from mlx_vlm.generate.ar import PromptProcessingBatch

from ..hooks import Function, Setup, wrap

# The engine's penalties look back over 20 tokens. It turns all that it is given into an array for
# every token that it generates, so it is not given a whole long prompt.
CONTEXT_TOKENS = 256


def install(setup: Setup) -> None:
    @wrap(PromptProcessingBatch, "__init__")
    def give_context(original: Function, self: Any, **kwargs: Any) -> None:
        original(self, **kwargs)
        for row, uncached in enumerate(self._token_context):
            ids = self._apc_meta[row]["full_input_ids"] if self._apc_meta else uncached
            self._token_context[row] = ids[-CONTEXT_TOKENS:]
