"""Load a Whisper checkpoint.

mlx-audio's own loader computes in float16 on any device, leaves a missing weight random, and needs
a processor's files, which most conversions lack.
"""

import functools
import json
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx_audio.stt.models.whisper import whisper
from mlx_audio.utils import apply_quantization
from transformers import WhisperTokenizer

from ...portable import whisper_files
from ...wire import CpuPath
from ...wire.messages import Message

# The first repeats the embeddings, and the model computes the others.
SPARE_WEIGHTS = ("proj_out.weight", "encoder.positional_embedding", "encoder._positional_embedding")
TIMESTAMP_TOKENS = 1501


class Tokenizer(whisper.HFTokenizerWrapper):  # type: ignore[misc]
    @functools.cached_property
    def timestamp_begin(self) -> int:
        """Older tokenizers do not list the timestamps."""
        return int(self.no_timestamps) + 1

    @property
    def no_speech(self) -> int:
        """The library builds the whole vocabulary to look it up."""
        return int(self.no_timestamps) - 1

    def encode(self, text: str) -> list[int]:
        """In pieces, so that the name of a control token stays text."""
        encode = super().encode
        return [token for piece in re.split(r"(?<=<)(?=\|)", text) for token in encode(piece)]


class FusedAttention(whisper.MultiHeadAttention):  # type: ignore[misc]
    def qkv_attention(self, q: Any, k: Any, v: Any, mask: Any = None) -> tuple[Any, Any]:
        """The scores are computed only if they are used, which is for the times of words."""
        shape = q.shape
        q, k, v = (mx.unflatten(one, -1, (self.n_head, -1)).swapaxes(1, 2) for one in (q, k, v))
        scale = q.shape[-1] ** -0.5
        causal = None if mask is None else "causal"
        attended = mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=causal)
        return attended.swapaxes(1, 2).reshape(shape), (scale * q) @ k.swapaxes(2, 3)


def load(folder: Path, path: CpuPath | None) -> tuple[Any, Any]:
    config = json.loads((folder / "config.json").read_bytes())
    dtype = mx.float32 if path and path.float32 else mx.float16
    model = whisper.Model(whisper.ModelDimensions.from_dict(config), dtype)
    weights: dict[str, Any] = {}
    for name in whisper_files.weights_among([file.name for file in folder.iterdir()]):
        weights |= mx.load(str(folder / name))
    _set_alignment_heads(model, folder, weights.pop("alignment_heads", None))
    weights = model.sanitize(weights)
    for name in SPARE_WEIGHTS:
        weights.pop(name, None)
    apply_quantization(model, config, weights)
    model.load_weights(list(weights.items()))
    del weights
    mx.eval(model.parameters())
    model.eval()
    for module in model.modules():
        if isinstance(module, whisper.MultiHeadAttention):
            object.__setattr__(module, "__class__", FusedAttention)
    is_fused = bool(path and (path.device == "GPU" or (path.active and path.fused_kernels)))
    model.config = SimpleNamespace(model_type="whisper", fuses_attention=is_fused)
    tokenizer = WhisperTokenizer.from_pretrained(folder, clean_up_tokenization_spaces=False)
    model.get_tokenizer = functools.partial(
        Tokenizer, tokenizer, model.is_multilingual, model.num_languages
    )
    if model.get_tokenizer().timestamp_begin + TIMESTAMP_TOKENS != model.dims.n_vocab:
        raise ValueError(
            Message(
                "Its tokenizer does not fit its vocabulary of {size:,} tokens.",
                size=model.dims.n_vocab,
            )
        )
    return model, tokenizer


def _set_alignment_heads(model: Any, folder: Path, among_weights: Any) -> None:
    """The heads whose attention gives the times of words."""
    file = folder / "generation_config.json"
    if among_weights is not None:
        heads = among_weights.tolist()
    else:
        heads = json.loads(file.read_bytes()).get("alignment_heads") if file.exists() else None
    # A distilled model may keep those of the deeper one that it came from.
    if heads and all(layer < model.dims.n_text_layer for layer, _ in heads):
        model.set_alignment_heads(heads)
