"""Let the prefix cache reuse earlier images when a conversation adds another.

The engine salts the whole prompt's key with all its pixels, so one new image misses
everything. Here each image's placeholder tokens are keyed by that image's pixels instead.
"""

from typing import Any

import xxhash
from mlx_vlm.generate.ar import BatchGenerator, PromptProcessingBatch
from mlx_vlm.server.generation import ResponseGenerator

from .hooks import Function, Setup, wrap
from .image_encoders import TOWERS, FeatureCache
from .trace import by_uid, current

# Above any vocabulary, and within the 32 bits that the engine hashes.
STAND_IN_BASE = 1 << 30


def install(setup: Setup) -> None:
    @wrap(ResponseGenerator, "_initialize_model")
    def after_load(original: Function, self: Any) -> None:
        original(self)
        attribute, split = TOWERS.get(self.config.model_type, ("", None))
        tower = getattr(self.model, attribute, None)
        if split is None or tower is None:
            if setup.config["kind"] == "vision":
                setup.notes["image_cache_mb"] = (
                    f"Images are reused one by one only for {', '.join(TOWERS)}."
                )
            return
        cache = FeatureCache(
            setup.settings["image_cache_mb"] * 1e6, setup.settings["image_cache_minutes"] * 60
        )
        split(tower, cache)
        self.vision_cache = None  # the engine's own, which would hide images from ours
        setup.gauges["image_cache"] = cache.trim
        setup.listeners.append(lambda command: cache.trim(everything="clear_cache" in command))
        image_token = getattr(self.config, "image_token_index", None) or self.config.image_token_id
        _key_by_pixels(image_token)
        _align_deepstack()


def stand_ins(ids: list[int], image_token: int, pieces: list[tuple[str, int]]) -> list[int]:
    tokens, shares = ids.count(image_token), sum(share for _, share in pieces)
    replacements = (
        STAND_IN_BASE + xxhash.xxh3_64_intdigest(digest.encode(), position) % STAND_IN_BASE
        for digest, share in pieces
        for position in range(tokens * share // shares)
    )
    return [next(replacements) if token == image_token else token for token in ids]


def _key_by_pixels(image_token: int) -> None:
    @wrap(ResponseGenerator, "_gpu_embed")
    def embed(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        ids, prompt_kwargs = original(self, *args, **kwargs)
        scratch = current.get().scratch
        if "pieces" in scratch:
            scratch["key_ids"] = stand_ins(ids[0].tolist(), image_token, scratch["pieces"])
        if "pieces" in scratch or not scratch["has_images"]:
            prompt_kwargs["_apc_semantic_hash"] = 0
        return ids, prompt_kwargs

    def key_ids(uid: int) -> Any:
        return trace.scratch.get("key_ids") if (trace := by_uid.get(uid)) else None

    @wrap(BatchGenerator, "_apc_pick_for")
    def look_up(original: Function, self: Any, sequence: Any, **kwargs: Any) -> Any:
        uid, ids, *rest = sequence
        return original(self, (uid, key_ids(uid) or ids, *rest), **kwargs)

    @wrap(PromptProcessingBatch, "__init__")
    def store_under_key(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        for uid, meta in zip(self.uids, self._apc_meta, strict=False):
            meta["full_input_ids"] = key_ids(uid) or meta["full_input_ids"]


def _align_deepstack() -> None:
    """The engine cuts Qwen3-VL's image mask to the tokens left, but not the features for it."""
    for step in ("prompt_step", "generate"):

        @wrap(PromptProcessingBatch, step)
        def drop_used_rows(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
            prompt = self._prompt_kwargs
            if layers := prompt.get("deepstack_visual_embeds"):
                left = int(prompt["visual_pos_masks"].sum())
                prompt["deepstack_visual_embeds"] = [rows[len(rows) - left :] for rows in layers]
            return original(self, *args, **kwargs)
