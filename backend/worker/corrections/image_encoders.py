"""Run each image through the vision tower once, for the families whose towers we know."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
import xxhash

from ..hooks import Function, wrap
from ..request_state import ImagePiece, current

Features = list[Any]


class FeatureCache:
    """Least recently used, bounded in bytes and in age."""

    def __init__(self, max_bytes: float, max_seconds: float) -> None:
        self._max_bytes = max_bytes
        self._max_seconds = max_seconds
        self._entries: OrderedDict[tuple[str, str], tuple[Features, float]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, digest: str, encode: Callable[[], Features]) -> Features:
        key = current.get().options.key_id, digest
        with self._lock:
            entry = self._entries.pop(key, None)
        if entry:
            features = entry[0]
        else:
            features = encode()
            mx.eval(features)
            current.get().summary.images_encoded += 1
        with self._lock:
            self._entries[key] = features, time.monotonic()
        self.trim()
        return features

    def trim(self, everything: bool = False) -> int:
        """Drop what is too old or too much, and return the bytes that stay."""
        oldest = time.monotonic() - self._max_seconds
        with self._lock:
            size = sum(array.nbytes for features, _ in self._entries.values() for array in features)
            for key, (features, used_at) in list(self._entries.items()):
                if everything or size > self._max_bytes or used_at < oldest:
                    size -= sum(array.nbytes for array in features)
                    del self._entries[key]
        return int(size)


def _digest(*arrays: Any) -> str:
    digest = xxhash.xxh3_128()
    for array in arrays:
        digest.update(f"{array.shape}{array.dtype}".encode())
        digest.update(np.ascontiguousarray(array.view(mx.uint8)).data)
    return digest.hexdigest()


def per_image(tower: Any, cache: FeatureCache) -> None:
    """Qwen's towers take the patches of all images in a row, with a grid for each."""

    @wrap(type(tower), "__call__")
    def encode(original: Function, self: Any, patches: Any, grids: Any, **kwargs: Any) -> Any:
        def encode_one(pixels: Any, grid: Any) -> Features:
            features, deepstack = original(self, pixels, grid, **kwargs)
            return [features, *(deepstack or [])]

        images, start = [], 0
        for index, (frames, height, width) in enumerate(grids.tolist()):
            count = frames * height * width
            piece = patches[start : start + count], grids[index : index + 1]
            start += count
            digest = _digest(*piece)
            current.get().image_pieces.append(ImagePiece(digest, share=count))
            images.append(cache.get(digest, partial(encode_one, *piece)))
        features, *deepstack = (mx.concatenate(layer) for layer in zip(*images, strict=True))
        return features, deepstack


def per_tile(tower: Any, cache: FeatureCache) -> None:
    """SmolVLM's tower takes a batch of equal tiles, and only its first result is used."""

    @wrap(type(tower), "__call__")
    def encode(
        original: Function, self: Any, tiles: Any, patch_attention_mask: Any, **_: Any
    ) -> Any:
        def encode_one(pixels: Any, mask: Any) -> Features:
            return [original(self, pixels, patch_attention_mask=mask)[0]]

        encoded = []
        for index in range(len(tiles)):
            piece = tiles[index : index + 1], patch_attention_mask[index : index + 1]
            digest = _digest(*piece)
            current.get().image_pieces.append(ImagePiece(digest, share=1))
            encoded += cache.get(digest, partial(encode_one, *piece))
        return (mx.concatenate(encoded),)


# model type: the tower's attribute, and how to split its work
TOWERS = {
    "qwen3_vl": ("vision_tower", per_image),
    "qwen3_vl_moe": ("vision_tower", per_image),
    "qwen3_5": ("vision_tower", per_image),
    "qwen3_5_moe": ("vision_tower", per_image),
    "idefics3": ("vision_model", per_tile),
    "smolvlm": ("vision_model", per_tile),
}
