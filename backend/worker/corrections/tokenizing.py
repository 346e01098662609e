"""Give the model exactly the prompt's tokens, and end a reply where the template ends a turn.

The engine adds the tokenizer's BOS to the template's own, reads the control tokens that a message
quotes, tokenizes a whole conversation on every turn, and trusts one file for the end tokens.
"""

import math
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_vlm import prompt_utils
from mlx_vlm.server.generation import ResponseGenerator

from ..engine import control_tokens
from ..engine.locks import hand_over
from ..engine.prompt import PromptTokenizer
from ..engine.token_windows import WINDOW, TooManyTokens
from ..hooks import Function, Setup, wrap
from ..request_state import current


def install(setup: Setup) -> None:
    # A longer prompt will be refused, or is only being counted.
    most_tokens = math.inf
    if setup.config.context_length and "context_window" in setup.config.corrections:
        most_tokens = setup.config.context_length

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

        def pause() -> None:
            check_client()
            hand_over(self._tokenizer_lock)  # which the engine holds while it prepares a prompt

        if any(media):
            if len(prompt) > WINDOW:  # the processor would tokenize it in one piece
                count = tokenizer.count(prompt, is_whole, check_client)
                if count > most_tokens or current.get().shaping.render_only:
                    images = [_image_tokens(original, self, one, options) for one in media[0]]
                    return _length_alone(count + sum(images))
            with tokenizer.for_processor(prompt, is_whole):
                return original(self, tokenizer.readable(prompt), *media, **options)
        try:
            key_id = current.get().options.key_id
            ids = mx.array(tokenizer.encode(prompt, is_whole, most_tokens, pause, key_id))[None]
        except TooManyTokens as error:
            return _length_alone(error.count)
        mask = mx.ones_like(ids)
        mx.eval(ids, mask)  # another thread reads them, which cannot run this one's stream
        return {"input_ids": ids, "attention_mask": mask}


def check_client() -> None:
    state = current.get()
    if state.closed and state.options.common is None:  # the other ranks may not have noticed yet
        raise RuntimeError("The client left before its turn.")


def _length_alone(count: int) -> dict[str, Any]:
    """The inputs for a prompt that will not be run. They take no memory."""
    return {"input_ids": np.broadcast_to(np.int32(0), (1, count))}


def _image_tokens(preprocess: Function, engine: Any, image: Any, options: dict[str, Any]) -> int:
    """Beyond those of its placeholder."""
    check_client()
    prompt = prompt_utils.apply_chat_template(engine.processor, engine.config, "", num_images=1)
    tokenizer: PromptTokenizer = engine.prompt_tokenizer
    with tokenizer.for_processor(prompt, is_whole=True):
        inputs = preprocess(engine, prompt, [image], **options)
    return int(inputs["input_ids"].size) - tokenizer.count(prompt, is_whole=True)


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
