"""Tokenize only the end of a prompt whose start was tokenized before. The engine does the whole."""

from typing import Any

import mlx.core as mx
from mlx_vlm.server.generation import ResponseGenerator

from ..hooks import Function, Setup, wrap
from ..prompt_tokens import PromptTokens

# Shorter prompts are tokenized in about a millisecond.
SHORTEST = 1000
SAMPLE = "One, two."


def install(setup: Setup) -> None:
    reusing: list[PromptTokens | None] = []

    @wrap(ResponseGenerator, "_cpu_preprocess")
    def tokenize(original: Function, self: Any, prompt: Any, *media: Any, **options: Any) -> Any:
        is_long_text = isinstance(prompt, str) and len(prompt) >= SHORTEST
        if not is_long_text or any(media) or not setup.settings.prefix_cache:
            return original(self, prompt, *media, **options)
        if not reusing:
            engine_ids = original(self, SAMPLE)["input_ids"][0].tolist()
            reusing.append(PromptTokens.imitating(self.tokenizer, SAMPLE, engine_ids))
        if reusing[0] is None:
            return original(self, prompt, *media, **options)
        ids = mx.array(reusing[0].of(prompt))[None]
        mask = mx.ones_like(ids)
        mx.eval(ids, mask)  # another thread reads them, which cannot run this one's stream
        return {"input_ids": ids, "attention_mask": mask}
