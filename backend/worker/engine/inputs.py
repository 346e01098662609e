"""A prompt's text and images as the model's tokens and arrays."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import PIL.Image
from mlx.utils import tree_flatten
from mlx_vlm import prompt_utils, utils

from ... import wire
from ...wire.messages import Message
from ..memory.images import ImageCost
from . import control_tokens
from .images import Size, readable
from .locks import hand_over
from .model import Model
from .prompt import PromptTokenizer
from .token_windows import WINDOW, Pause, TooManyTokens

PADDED = Message("An image was too thin or small for the model, so it was given a white margin.")
KEPT_SIZES = 1000


class Inputs:
    """The engine would add a second BOS, and read the control tokens that a message quotes."""

    def __init__(self, model: Model, config: wire.Config) -> None:
        self._model = model
        tokenizer = model.tokenizer
        templated = model.processor if _template_of(model.processor) else tokenizer
        control = control_tokens.find(tokenizer, _template_of(templated), model.config)
        self._tokenizer = PromptTokenizer(tokenizer, control, reuses=config.settings.prefix_cache)
        # As in Transformers, a tokenizer's template writes all special tokens, and a processor's
        # may leave the BOS to the tokenizer.
        self.template_is_whole = model.processor is tokenizer and bool(_template_of(tokenizer))
        # A longer prompt will be refused, or is only being counted.
        self.most_tokens = config.context_length or math.inf
        self._accepts = functools.lru_cache(KEPT_SIZES)(self._try_size)
        self.control_tokens = list(control)
        if config.kind == "vision":
            self.control_tokens += control_tokens.placeholders(model.processor)
        ends = control_tokens.ends_in_template(functools.partial(_render, templated), control)
        self.stop_tokens = {
            *utils.resolve_eos_token_ids(getattr(model.config, "eos_token_id", None), tokenizer),
            *getattr(model.processor, "additional_eos_token_ids", ()),
            *(control[token] for token in ends - {config.reasoning_close}),
            *control_tokens.ends_in_config(Path(config.weights), control),
        }

    def of_text(
        self, text: str, is_whole: bool, most: float, key_id: str, check_client: Pause
    ) -> list[int]:
        """`is_whole`: it needs no special tokens. A long text over `most` raises `TooManyTokens`."""
        lock = self._model.tokenizer_lock

        def pause() -> None:
            check_client()
            hand_over(lock)

        with lock:
            ids = self._tokenizer.encode(text, is_whole, most, pause, key_id)
        return list(ids.tolist())

    def around(self, text: str) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after a prompt with no template."""
        return self._tokenizer.around(text, is_whole=False)

    def of_piece(self, text: str) -> list[int]:
        """For a text in the middle of a prompt or a reply."""
        with self._model.tokenizer_lock:
            return list(self._model.tokenizer.encode(text, add_special_tokens=False))

    def count(self, text: str, check_client: Pause = lambda: None) -> int:
        with self._model.tokenizer_lock:
            return self._tokenizer.count(text, self.template_is_whole, check_client)

    def check_length(self, text: str, urls: list[str], only_counts: bool, check: Pause) -> None:
        """Raises `TooManyTokens` where the processor need not tokenize a long text in one piece."""
        if len(text) <= WINDOW:
            return
        count = self.count(text, check)
        if count > self.most_tokens or only_counts:
            raise TooManyTokens(count + sum(self.cost_of(url, check).tokens for url in urls))

    def with_images(
        self, text: str, urls: list[str], check_client: Pause, note: Callable[[Message], None]
    ) -> tuple[list[int], dict[str, Any]]:
        """The ids, and the processor's other arrays."""
        images = []
        for url in urls:
            check_client()
            sent = utils.load_image(url)
            images.append(readable(sent, self._accepts))
            if images[-1] is not sent:
                note(PADDED)
        inputs = self._process(text, images)
        mx.eval(inputs)  # the loop's thread cannot run this one's stream
        return inputs.pop("input_ids").reshape(-1).tolist(), inputs

    def cost_of(self, url: str, check_client: Pause) -> ImageCost:
        """Of one image alone. Its tokens are those beyond its placeholder."""
        text = self._one_image_prompt()
        ids, inputs = self.with_images(text, [url], check_client, lambda note: None)
        size = sum(getattr(array, "nbytes", 0) for _, array in tree_flatten(inputs))
        return ImageCost(len(ids) - self.count(text), size)

    def _try_size(self, size: Size) -> bool:
        try:
            self._process(self._one_image_prompt(), [PIL.Image.new("RGB", size)])
        except ValueError:  # the engine gives this type to whatever its processor raises
            return False
        return True

    def _one_image_prompt(self) -> str:
        model = self._model
        return str(
            prompt_utils.apply_chat_template(model.processor, model.config, "", num_images=1)
        )

    def _process(self, text: str, images: list[PIL.Image.Image]) -> dict[str, Any]:
        model = self._model
        adds_special = utils.should_add_special_tokens(model.config.model_type, model.processor)
        with model.tokenizer_lock, self._tokenizer.for_processor(text, self.template_is_whole):
            inputs = utils.prepare_inputs(
                model.processor,
                images=images,
                prompts=self._tokenizer.readable(text),
                image_token_index=getattr(model.config, "image_token_index", None),
                add_special_tokens=adds_special,
            )
        return dict(inputs)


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
