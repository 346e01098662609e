"""A loaded model, and what the loop needs to know of it."""

import functools
import inspect
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_vlm import embedding_loader, encoder_loader, reranker_loader, utils
from mlx_vlm.generate.diffusion import is_diffusion_model
from mlx_vlm.models.pooling import read_pooling_config
from mlx_vlm.speculative.drafters import load_drafter, validate_drafter_compatibility

from ... import wire
from ...wire.embedding import ARCHITECTURES
from ...wire.messages import Message
from ..patches import loading, padding_mask, sharding, whole_drafts
from . import adapters, w8a8

# Some models note a prompt's positions on themselves, for its later steps.
POSITION_ATTRIBUTES = ("_rope_deltas", "_position_ids")
NOT_WITH_QUANTIZED_KV = Message(
    "Off: on this architecture, it cannot run with a quantized KV cache."
)
OnProgress = Callable[[dict[str, Any]], None]


class Model:
    def __init__(
        self, config: wire.Config, report: wire.Report, on_progress: OnProgress, group: Any = None
    ) -> None:
        """What is in effect goes into `report`. With a `group`, it loads this rank's share."""
        if mx.metal.is_available():
            mx.set_wired_limit(mx.device_info()["max_recommended_working_set_size"])
        if config.generates:
            self.whole, self.processor = _load_language_model(config, on_progress, group)
        elif config.kind == "transcription":
            from ..speech.loading import load  # mlx-audio is slow to import

            self.whole, self.processor = load(Path(config.weights), report.facts.cpu_path)
        else:
            self.whole, self.processor = _load_encoder(config)
        if config.adapter:
            adapters.apply(self.whole, config.adapter, bool(report.observed.get("cpu_float32")))
        self.config = self.whole.config
        self.language = getattr(self.whole, "language_model", self.whole)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        # A fast tokenizer fails if two threads use it at once.
        self.tokenizer_lock = threading.Lock()
        self.vocabulary_size = int(getattr(self.tokenizer, "vocab_size", 0))
        self.speculation = "off"
        self.drafter: Any = None
        if config.generates:
            w8a8.convert(self.language, config.settings.w8a8, report)
            self._prepare_speculation(config, report)

    def _prepare_speculation(self, config: wire.Config, report: wire.Report) -> None:
        settings = config.settings
        if settings.speculation == "off":
            return
        if settings.kv_bits and self.config.model_type in wire.UNQUANTIZED_ONLY:
            report.notes["speculation"] = NOT_WITH_QUANTIZED_KV
            return
        if settings.kv_bits and settings.kv_scheme == "turboquant":
            # Its cache takes rejected tokens back only if every row gives back as many.
            self.language.requires_uniform_batch_acceptance = True
        if report.observed.get("cpu_float32"):
            whole_drafts.install()
        self.speculation = settings.speculation
        if config.drafter:
            self.drafter = self._load_drafter(config.drafter)

    def _load_drafter(self, path: str) -> Any:
        drafter, kind = load_drafter(path, kind=self.speculation)
        misfit = Message(
            "The engine cannot use this draft model for {method} on this model.",
            method=self.speculation,
        )
        if kind != self.speculation:
            raise ValueError(misfit)
        try:
            validate_drafter_compatibility(self.whole, drafter, kind)
        except ValueError as error:
            raise ValueError(misfit) from error
        return drafter

    def embed(self, ids: list[int], **image_inputs: Any) -> dict[str, Any]:
        """The language model's inputs for a prompt. Without images, nothing is computed yet."""
        tokens = mx.array([ids])
        pixels = image_inputs.pop("pixel_values", None)
        mask = image_inputs.pop("attention_mask", mx.ones_like(tokens))
        embedded = self.whole.get_input_embeddings(tokens, pixels, mask=mask, **image_inputs)
        made = {name: value for name, value in embedded.to_dict().items() if value is not None}
        return image_inputs | made

    @functools.cached_property
    def embeds_each_token_alone(self) -> bool:
        """Some models mix in a token's position, or its neighbours."""
        ids = list(range(40, 72))
        whole = self.embed(ids)["inputs_embeds"]
        end = self.embed(ids[16:])["inputs_embeds"]
        return bool(mx.allclose(whole[:, 16:], end).item())

    def positions(self) -> dict[str, Any]:
        return {name: getattr(self.language, name, None) for name in POSITION_ATTRIBUTES}

    def restore_positions(self, positions: dict[str, Any]) -> None:
        for name, value in positions.items():
            if hasattr(self.language, name):
                setattr(self.language, name, value)

    def forget_image_positions(self) -> None:
        """Some models would shift a prompt that has no images by their latest that has."""
        unshifted = mx.zeros((1, 1), mx.int32)
        self.restore_positions({"_rope_deltas": unshifted, "_position_ids": None})


def _load_language_model(config: wire.Config, on_progress: OnProgress, group: Any) -> Any:
    options: dict[str, Any] = {"trust_remote_code": False}
    if "progress_callback" in inspect.signature(utils.load).parameters:
        options["progress_callback"] = on_progress
    if group:
        options |= {"lazy": True, "sharding_group": group}
        sharding.expose_shard(utils.load_config(Path(config.weights)))
    if config.settings.kv_bits:
        padding_mask.install()
    with loading.config_overrides(config.config_overrides), loading.without_image_files():
        model, processor = utils.load(config.weights, **options)
    if is_diffusion_model(model):
        raise ValueError(
            Message("It is a diffusion model of a kind that the console does not know.")
        )
    if group:
        model.shard(group)
        # One weight at a time, so that the whole of only one is in memory.
        for _, weight in tree_flatten(model.parameters()):
            mx.eval(weight)
            mx.clear_cache()
    return model, processor


def _load_encoder(config: wire.Config) -> Any:
    folder = Path(config.weights)
    if config.kind == "reranker":
        return reranker_loader.load_reranker(folder)
    if config.recipe:
        with loading.own_weights_only(folder):
            model = encoder_loader.load_encoder_model(
                folder, model_remapping=ARCHITECTURES, config_overrides=config.config_overrides
            )
    else:
        model = embedding_loader.load_embedding_model(folder)
    # With poolings of ours, the engine would pool too, and refuses some kinds.
    pools_itself = not (config.recipe and config.recipe.poolings)
    model.pooling_config = read_pooling_config(folder) if pools_itself else None
    return model, utils.load_processor(folder, add_detokenizer=False)
