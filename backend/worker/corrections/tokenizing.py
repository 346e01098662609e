"""Give the model exactly the prompt's tokens, and end a reply where the template ends a turn.

The engine adds the tokenizer's BOS to the template's own, reads the control tokens that a message
quotes, tokenizes a whole conversation on every turn, and trusts one file for the end tokens.
"""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_vlm.server.generation import ResponseGenerator

from ..engine import control_tokens
from ..engine.prompt import PromptTokenizer
from ..hooks import Function, Setup, wrap
from ..request_state import current


def install(setup: Setup) -> None:
    @wrap(ResponseGenerator, "_initialize_model")
    def after_load(original: Function, self: Any) -> None:
        original(self)
        templated = self.processor if _template_of(self.processor) else self.tokenizer
        control = control_tokens.find(self.tokenizer, _template_of(templated), self.config)
        self.prompt_tokenizer = PromptTokenizer(
            self.tokenizer, control, reuses=setup.settings.prefix_cache
        )
        setup.control_tokens = list(control)
        if setup.config.is_vision_model:
            setup.control_tokens += control_tokens.placeholders(self.processor)
        ends = control_tokens.ends_in_template(lambda turns: _render(templated, turns), control)
        self.stop_tokens |= {control[token] for token in ends - {setup.config.reasoning_close}}
        self.stop_tokens |= control_tokens.ends_in_config(Path(self.model_path), control)

    @wrap(ResponseGenerator, "_cpu_preprocess")
    def tokenize(original: Function, self: Any, prompt: Any, *media: Any, **options: Any) -> Any:
        if not isinstance(prompt, str):
            return original(self, prompt, *media, **options)
        tokenizer: PromptTokenizer = self.prompt_tokenizer
        # As in Transformers, a tokenizer's template writes all special tokens, and a processor's
        # may leave the BOS to the tokenizer.
        has_own_template = self.processor is self.tokenizer and bool(_template_of(self.tokenizer))
        is_whole = has_own_template and not current.get().is_raw_prompt
        if any(media):
            with tokenizer.for_processor(prompt, is_whole):
                return original(self, tokenizer.readable(prompt), *media, **options)
        ids = mx.array(tokenizer.encode(prompt, is_whole))[None]
        mask = mx.ones_like(ids)
        mx.eval(ids, mask)  # another thread reads them, which cannot run this one's stream
        return {"input_ids": ids, "attention_mask": mask}


def _template_of(owner: Any) -> str:
    """Named templates are taken as one text."""
    return str(getattr(owner, "chat_template", None) or "")


def _render(templated: Any, turns: control_tokens.Turns) -> str:
    """A vision model's template may take only lists of parts."""
    in_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    for messages in (turns, in_parts):
        try:
            text = str(templated.apply_chat_template(messages, tokenize=False))
        except Exception:  # a template is the model's own code, and raises what it likes
            continue
        if turns[0]["content"] in text:
            return text
    return ""
