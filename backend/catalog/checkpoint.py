"""What a checkpoint folder holds, read without the engine."""

import contextlib
import functools
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from ..conversation import families
from ..portable import whisper_files
from ..process import macos
from ..settings.schema import BUILTIN_ENGINE, ModelSettings
from ..wire.embedding import ARCHITECTURES, Recipe
from ..wire.messages import Message
from . import adapters, config_defaults, embedding_recipe, engine_support, publishers, speech
from .files import Unusable, read_json, tensors_in

Kind = Literal["text", "vision", "embedding", "reranker", "transcription", "drafter", "adapter"]

EMBEDDING_TYPES = ("bert", "roberta", "xlm-roberta", "modernbert", "mpnet", "nomic_bert")
# A converted embedding model often has no file that tells it from the language model it came from.
EMBEDDING_NAME = re.compile(r"(?<![a-z])embed(ding)?(?![a-z])", re.IGNORECASE)
# Such a reranker is a language model that answers yes or no, and only its name says so.
JUDGING_TYPE = "qwen3"
RERANKER_NAME = re.compile(r"(?<![a-z])rerank", re.IGNORECASE)
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "tekken.json")
CONTEXT_KEYS = ("max_position_embeddings", "max_sequence_length", "seq_length", "n_positions")
# The modules that a language model's weights have, by their first two steps.
LANGUAGE_MODULE = re.compile(
    r"(language_model|lm_head|mtp)\.\w+|model\.(language_model|layers|embed_tokens|norm)"
)
NO_POOLING = Message(
    "Its files do not say how it pools, as 1_Pooling/config.json would. Copy that file from the "
    "original model, or choose the setting 'pooling'."
)


@dataclass(frozen=True)
class Model:
    id: str
    path: Path
    source: str
    # Why it cannot be served. If it has a kind all the same, its files are whole.
    problem: Message | None = None
    kind: Kind | None = None
    size_bytes: int = 0
    # What doubles when the model runs in float32.
    half_precision_bytes: int = 0
    dtype: str | None = None
    config: dict[str, Any] = field(default_factory=dict, repr=False)
    generation: dict[str, Any] = field(default_factory=dict, repr=False)
    # The first two steps of its weights' names.
    modules: frozenset[str] = field(default=frozenset(), repr=False)
    # For an embedding model, once `under` has read it.
    embedding: Recipe | None = None

    def text_value(self, key: str) -> Any:
        """A value of the language model's configuration, which a vision model nests."""
        nested = self.config.get("text_config") or self.config.get("llm_config")
        if isinstance(nested, dict) and nested.get(key):
            return nested[key]
        return self.config.get(key) or config_defaults.of(self.config).get(key)

    @functools.cached_property
    def chat_template(self) -> str:
        """The one that is used with tools. Empty if there is none, as when code makes the prompt."""
        file = self.path / "chat_template.jinja"
        if file.is_file():
            return file.read_text("utf-8", "replace")
        for name in ("chat_template.json", "tokenizer_config.json"):
            with contextlib.suppress(OSError, Unusable):  # the engine's load names such a fault
                template = read_json(self.path / name).get("chat_template")
                if isinstance(template, list):
                    entries = [one for one in template if isinstance(one, dict)]
                    named = {str(one.get("name")): one.get("template") for one in entries}
                    template = named.get("tool_use") or named.get("default")
                if isinstance(template, str):
                    return template
        return ""

    @functools.cached_property
    def calls_tools(self) -> bool:
        """On the built-in engine, as its `Dialect` will find once it is loaded."""
        if not self.chats:
            return False
        template, model_type = self.chat_template, str(self.config.get("model_type")).lower()
        has_family = families.recognise(template) is not None
        return has_family or engine_support.parses_calls(model_type, template)

    @functools.cached_property
    def recommendation(self) -> publishers.Recommendation | None:
        return publishers.recommendation_for(self.id, self.chat_template)

    @property
    def context_length(self) -> int | None:
        if self.embedding and self.embedding.max_tokens:
            return self.embedding.max_tokens
        values = (self.text_value(key) for key in CONTEXT_KEYS)
        return next((value for value in values if isinstance(value, int)), None)

    @property
    def quantization(self) -> str | None:
        scheme = self.config.get("quantization") or self.config.get("quantization_config")
        if not isinstance(scheme, dict):
            return None
        mode = scheme.get("mode") or scheme.get("quant_method") or "affine"
        if mode == "affine":
            return Message("{bits}-bit", bits=scheme.get("bits", "?"))
        return str(mode)

    @property
    def generates(self) -> bool:
        """A reranker that is a language model is loaded as one, and can be prompted too."""
        is_judge = self.kind == "reranker" and self.config.get("model_type") == JUDGING_TYPE
        return self.chats or is_judge

    @property
    def chats(self) -> bool:
        return self.kind in ("text", "vision")

    @property
    def is_accessory(self) -> bool:
        """It is never served, but chosen in another model's settings."""
        return self.kind in ("drafter", "adapter")

    @property
    def may_be_unfinished(self) -> bool:
        return self.kind is None and self.problem != speech.NOT_WHISPER

    @property
    def is_attached(self) -> bool:
        """See `AttachedModel`."""
        return False

    @property
    def may_take_images(self) -> bool:
        return self.kind != "text"

    @property
    def draft_kind(self) -> str | None:
        return _draft_kind(self.config)

    def under(self, settings: ModelSettings) -> "Model":
        """As these settings would serve it, or with the reason why they cannot."""
        if self.problem:
            return self
        model = replace(self, kind=settings.kind or self.kind)
        try:
            return model._as_served(settings)
        except embedding_recipe.Unsupported as error:
            return replace(model, problem=error.reason)
        except Unusable as error:
            return Model(self.id, self.path, self.source, error.reason)
        except (OSError, LookupError, TypeError, AttributeError) as error:
            reason = Message("It cannot be read: {cause}.", cause=repr(error))
            return Model(self.id, self.path, self.source, reason)

    def _as_served(self, settings: ModelSettings) -> "Model":
        is_builtin, problem, recipe = settings.engine == BUILTIN_ENGINE, None, None
        if is_builtin and self.kind and not self.is_accessory:
            speech.refuse_other_audio_model(self.config)  # another engine may chat with it
            problem = engine_support.problem(self.path, self.config, self.kind, self.modules)
        model_type = str(self.config.get("model_type"))
        if self.kind == "embedding" and model_type in ARCHITECTURES and not problem:
            recipe = embedding_recipe.read(self.path, self.config, self.modules, settings.pooling)
            problem = None if recipe.poolings else NO_POOLING
        return replace(self, problem=problem, embedding=recipe)


def inspect(model_id: str, path: Path, source: str) -> Model:
    try:
        return _inspect(model_id, path, source)
    except Unusable as error:
        return Model(model_id, path, source, error.reason)
    except OSError as error:
        problem = Message("It cannot be read: {cause}.", cause=error.strerror)
        if macos.ON_MACOS and isinstance(error, PermissionError):
            problem = Message("{problem} {remedy}", problem=problem, remedy=macos.folder_remedy())
        return Model(model_id, path, source, problem)


def _inspect(model_id: str, path: Path, source: str) -> Model:
    if not path.exists():
        if path.is_symlink():
            raise Unusable(
                Message("It links to {target}, which is not there.", target=path.readlink())
            )
        raise Unusable(
            Message("Its folder is not there. If it was being downloaded, download it again.")
        )
    files = {file.name: file for file in path.iterdir() if not file.name.startswith(".")}
    weights = [file for name, file in sorted(files.items()) if name.endswith(".safetensors")]
    # Mistral ships its weights twice. The engine reads this copy only if there is no other.
    weights = [file for file in weights if not file.name.startswith("consolidated")] or weights
    if any(name.endswith((".incomplete", ".part")) for name in files):
        raise Unusable(Message("Its download is not finished."))
    if not weights and any(name.endswith(".gguf") for name in files):
        raise Unusable(
            Message("It has only GGUF weights. MLX needs safetensors: get the MLX version.")
        )
    dangling = [name for name, file in files.items() if not file.exists()]
    if dangling:
        raise Unusable(
            Message(
                "{file} links to a file that is not there. Download it again.", file=dangling[0]
            )
        )
    if adapters.is_adapter(files):
        file = adapters.weights_in(path)
        return Model(model_id, path, source, None, "adapter", file.stat().st_size if file else 0)
    if "config.json" not in files:
        raise Unusable(Message("It has no config.json. Its download may not be finished."))
    config = read_json(files["config.json"])
    has_tokenizer = any(name in files for name in TOKENIZER_FILES)
    if not (weights and has_tokenizer) and not _draft_kind(config):
        speech.refuse_other_audio_model(config)
    if whisper_files.is_whisper(config):
        weights = [files[name] for name in whisper_files.weights_among(files)]
    if not weights:
        raise Unusable(Message("It has no safetensors weights. Its download may not be finished."))
    _check_shards(weights)
    by_dtype: Counter[str] = Counter()
    modules: frozenset[str] = frozenset()
    for tensors in map(tensors_in, weights):
        modules |= tensors.modules
        by_dtype.update(tensors.bytes_by_dtype)
    kind = _kind(model_id, config, files, modules)
    if kind == "transcription":
        speech.check_whisper(config, files)
    elif kind != "drafter" and not has_tokenizer:
        raise Unusable(
            Message("It has no tokenizer: it is not a language model, or is partly downloaded.")
        )
    generation = files.get("generation_config.json")
    return Model(
        model_id,
        path,
        source,
        kind=kind,
        size_bytes=sum(by_dtype.values()),
        half_precision_bytes=by_dtype["BF16"] + by_dtype["F16"],
        dtype=max(by_dtype, key=by_dtype.__getitem__, default="").lower(),
        config=config,
        generation=read_json(generation) if generation else {},
        modules=modules,
    )


def _check_shards(weights: list[Path]) -> None:
    """By their names: converted models often ship the index of the original."""
    totals = [file.stem.rpartition("-of-")[2] for file in weights if "-of-" in file.stem]
    for total in set(totals):
        if total.isdigit() and totals.count(total) < int(total):
            raise Unusable(
                Message(
                    "Only {present} of its {total} weight files are there. Its download is not finished.",
                    present=totals.count(total),
                    total=int(total),
                )
            )


def _draft_kind(config: dict[str, Any]) -> str | None:
    model_type = str(config.get("model_type", ""))
    if "dflash_config" in config or model_type.endswith(("dspark", "glimmer_assistant")):
        return "dflash"
    if "mtp" in model_type or model_type.endswith("_assistant"):
        return "mtp"
    return "eagle3" if model_type == "eagle3" else None


def _is_reranker(model_id: str, config: dict[str, Any]) -> bool:
    if config.get("model_type") == JUDGING_TYPE:
        return bool(RERANKER_NAME.search(model_id.rpartition("/")[2]))
    labels = config.get("id2label")
    count = len(labels) if isinstance(labels, dict) else config.get("num_labels", 1)
    is_classifier = "ForSequenceClassification" in str(config.get("architectures"))
    return config.get("model_type") in EMBEDDING_TYPES and is_classifier and count == 1


def _kind(
    model_id: str, config: dict[str, Any], files: dict[str, Path], modules: frozenset[str]
) -> Kind:
    if _draft_kind(config):
        return "drafter"
    if whisper_files.is_whisper(config):
        return "transcription"
    if _is_reranker(model_id, config):
        return "reranker"
    if "modules.json" in files or config.get("model_type") in EMBEDDING_TYPES:
        return "embedding"
    # A conversion can drop the vision tower's weights, and keep its config.
    language = {name for name in modules if LANGUAGE_MODULE.fullmatch(name) and "vis" not in name}
    is_text_only = bool(modules) and language == modules
    if (config.get("vision_config") or config.get("vision_tower")) and not is_text_only:
        return "vision"
    if EMBEDDING_NAME.search(model_id.rpartition("/")[2]):
        return "embedding"
    return "text"
