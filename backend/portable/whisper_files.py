"""The files of a Whisper checkpoint, in Transformers' layout or in that of MLX's conversions."""

from collections.abc import Collection
from typing import Any

# The older conversions have this in place of safetensors.
NPZ_WEIGHTS = "weights.npz"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
ENGLISH_VOCABULARY = 51_864
LARGE_V3_VOCABULARY = 51_866
# By the size of the vocabulary, a model that has its tokenizer. Many conversions come with none.
TOKENIZER_SOURCES = {
    ENGLISH_VOCABULARY: "openai/whisper-tiny.en",
    51_865: "openai/whisper-tiny",
    LARGE_V3_VOCABULARY: "openai/whisper-large-v3",
}


def is_whisper(config: dict[str, Any]) -> bool:
    return config.get("model_type") == "whisper" or "n_audio_ctx" in config


def vocabulary_size(config: dict[str, Any]) -> int:
    size = config.get("n_vocab") or config.get("vocab_size")
    return size if isinstance(size, int) else 0


def has_tokenizer(names: Collection[str]) -> bool:
    return "tokenizer.json" in names or ("vocab.json" in names and "merges.txt" in names)


def weights_among(names: Collection[str]) -> list[str]:
    """One copy of them: whisper-large-v3 has a second in float32."""
    for single in ("model.safetensors", "weights.safetensors"):
        if single in names:
            return [single]
    shards = sorted(name for name in names if name.endswith(".safetensors") and name[0] != ".")
    shards = [name for name in shards if ".fp32" not in name] or shards
    return shards or [name for name in names if name == NPZ_WEIGHTS]
