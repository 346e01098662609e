"""Tell speech and audio models from language models, and say what a Whisper checkpoint can do."""

import ast
import functools
from collections.abc import Collection
from typing import Any

from ..portable import whisper_files
from ..wire.messages import Message
from . import engine_support
from .config_defaults import package_folder
from .files import Unusable

# In the name of an architecture, or as a key of its config.
AUDIO_CLASSES = ("ForCTC", "Speech", "Audio", "Wav", "TTS", "ASR")
AUDIO_KEYS = (
    "sampling_rate", "sample_rate", "num_mel_bins", "n_mels", "conv_stride", "audio_config",
    "audio_encoder", "preprocessor",
)  # fmt: skip
# The languages of all but the newest vocabulary, which adds Cantonese.
OLDER_LANGUAGES = 99
NOT_WHISPER = Message("It is a speech or audio model. Of those, only Whisper is served.")


def is_other_audio_model(config: dict[str, Any]) -> bool:
    """A language model that also hears is not one, since the engine can run it."""
    model_type = str(config.get("model_type", "")).lower()
    if whisper_files.is_whisper(config) or engine_support.has_code_for(model_type):
        return False
    classes = str(config.get("architectures"))
    return (
        model_type in _audio_types()
        or any(word in classes for word in AUDIO_CLASSES)
        or any(config.get(key) for key in AUDIO_KEYS)
    )


def refuse_other_audio_model(config: dict[str, Any]) -> None:
    if is_other_audio_model(config):
        raise Unusable(NOT_WHISPER)


def check_whisper(config: dict[str, Any], names: Collection[str]) -> None:
    if "Classification" in str(config.get("architectures")):
        raise Unusable(Message("It is a Whisper that classifies audio, and writes no text."))
    if whisper_files.has_tokenizer(names):
        return
    source = whisper_files.TOKENIZER_SOURCES.get(whisper_files.vocabulary_size(config))
    if source is None:
        raise Unusable(Message("Its tokenizer has no vocabulary file, such as tokenizer.json."))
    raise Unusable(
        Message(
            "This Whisper has no tokenizer.json. Download it with the console, which adds one, or "
            "copy that of {source} into its folder.",
            source=source,
        )
    )


def languages_of(config: dict[str, Any]) -> dict[str, str]:
    """Their English names, by their codes."""
    size = whisper_files.vocabulary_size(config)
    if size <= whisper_files.ENGLISH_VOCABULARY:
        return {"en": "english"}
    if size < whisper_files.LARGE_V3_VOCABULARY:
        return dict(list(_languages().items())[:OLDER_LANGUAGES])
    return _languages()


def translates(config: dict[str, Any]) -> bool:
    """Turbo and the distilled models, with their short decoders, were not trained to."""
    encoder = config.get("encoder_layers", config.get("n_audio_layer"))
    decoder = config.get("decoder_layers", config.get("n_text_layer"))
    return len(languages_of(config)) > 1 and encoder == decoder


@functools.cache
def _languages() -> dict[str, str]:
    """From the library's source, since importing it would load mlx."""
    source = (package_folder("mlx_audio") / "stt/models/whisper/tokenizer.py").read_bytes()
    tables = [node for node in ast.parse(source).body if isinstance(node, ast.Assign)]
    table = next(node for node in tables if ast.unparse(node.targets[0]) == "LANGUAGES")
    languages: dict[str, str] = ast.literal_eval(table.value)
    return languages


@functools.cache
def _audio_types() -> set[str]:
    folders = package_folder("mlx_audio").glob("*/models/*/")
    return {folder.name for folder in folders}
