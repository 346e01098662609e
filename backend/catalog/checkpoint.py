"""What a checkpoint folder holds, read without the engine."""

import contextlib
import functools
import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from ..messages import Message
from . import config_defaults

Kind = Literal["text", "vision", "embedding", "reranker", "drafter"]

EMBEDDING_TYPES = ("bert", "roberta", "xlm-roberta", "modernbert", "mpnet", "nomic_bert")
# A converted embedding model often has no file that tells it from the language model it came from.
EMBEDDING_NAME = re.compile(r"(?<![a-z])embed(ding)?(?![a-z])", re.IGNORECASE)
# Such a reranker is a language model that answers yes or no, and only its name says so.
JUDGING_TYPE = "qwen3"
RERANKER_NAME = re.compile(r"(?<![a-z])rerank", re.IGNORECASE)
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "tekken.json")
CONTEXT_KEYS = ("max_position_embeddings", "max_sequence_length", "seq_length", "n_positions")
MAX_HEADER_BYTES = 100_000_000


class Unusable(Exception):
    def __init__(self, reason: Message) -> None:
        super().__init__(reason)
        self.reason = reason


@dataclass(frozen=True)
class Model:
    id: str
    path: Path
    source: str
    problem: Message | None = None
    kind: Kind | None = None
    size_bytes: int = 0
    # What doubles when the model runs in float32.
    half_precision_bytes: int = 0
    dtype: str | None = None
    config: dict[str, Any] = field(default_factory=dict, repr=False)
    generation: dict[str, Any] = field(default_factory=dict, repr=False)

    def text_value(self, key: str) -> Any:
        """A value of the language model's configuration, which a vision model nests."""
        nested = self.config.get("text_config") or self.config.get("llm_config")
        if isinstance(nested, dict) and nested.get(key):
            return nested[key]
        return self.config.get(key) or config_defaults.of(self.config).get(key)

    def chat_template(self) -> str:
        """The one that is used with tools. Empty if there is none, as when code makes the prompt."""
        file = self.path / "chat_template.jinja"
        if file.is_file():
            return file.read_text("utf-8", "replace")
        for name in ("chat_template.json", "tokenizer_config.json"):
            with contextlib.suppress(OSError, Unusable):  # the engine's load names such a fault
                template = _read_json(self.path / name).get("chat_template")
                if isinstance(template, list):
                    entries = [one for one in template if isinstance(one, dict)]
                    named = {str(one.get("name")): one.get("template") for one in entries}
                    template = named.get("tool_use") or named.get("default")
                if isinstance(template, str):
                    return template
        return ""

    @property
    def context_length(self) -> int | None:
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
    def draft_kind(self) -> str | None:
        return _draft_kind(self.config)

    def as_kind(self, kind: Kind | None) -> "Model":
        """With the kind that its settings give. None keeps the detected one."""
        return replace(self, kind=kind) if kind and not self.problem else self


def inspect(model_id: str, path: Path, source: str) -> Model:
    try:
        return _inspect(model_id, path, source)
    except Unusable as error:
        return Model(model_id, path, source, error.reason)
    except OSError as error:
        return Model(
            model_id, path, source, Message("It cannot be read: {cause}.", cause=error.strerror)
        )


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
    if "config.json" not in files:
        raise Unusable(Message("It has no config.json. Its download may not be finished."))
    config = _read_json(files["config.json"])
    if not weights:
        raise Unusable(Message("It has no safetensors weights. Its download may not be finished."))
    _check_shards(weights)
    by_dtype: dict[str, int] = {}
    for file in weights:
        status = file.stat()
        for dtype, size in _bytes_by_dtype(file, status.st_size, status.st_mtime_ns).items():
            by_dtype[dtype] = by_dtype.get(dtype, 0) + size
    kind = _kind(model_id, config, files)
    if kind != "drafter" and not any(name in files for name in TOKENIZER_FILES):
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
        half_precision_bytes=by_dtype.get("BF16", 0) + by_dtype.get("F16", 0),
        dtype=max(by_dtype, key=by_dtype.__getitem__, default="").lower(),
        config=config,
        generation=_read_json(generation) if generation else {},
    )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise Unusable(
            Message("{file} is not valid JSON: {error}.", file=path.name, error=error)
        ) from error
    if not isinstance(value, dict):
        raise Unusable(Message("{file} is not a JSON object.", file=path.name))
    return value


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


@functools.lru_cache(maxsize=4096)
def _bytes_by_dtype(path: Path, size: int, modified: int) -> dict[str, int]:
    by_dtype: dict[str, int] = {}
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            tensors = json.loads(file.read(min(length, size, MAX_HEADER_BYTES)))
        tensors.pop("__metadata__", None)
        for tensor in tensors.values():
            start, end = tensor["data_offsets"]
            by_dtype[tensor["dtype"]] = by_dtype.get(tensor["dtype"], 0) + end - start
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Unusable(
            Message("{file} is damaged or cut short. Download it again.", file=path.name)
        ) from error
    if 8 + length + sum(by_dtype.values()) > size:
        raise Unusable(
            Message("{file} is cut short. Its download is not finished.", file=path.name)
        )
    return by_dtype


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


def _kind(model_id: str, config: dict[str, Any], files: dict[str, Path]) -> Kind:
    if _draft_kind(config):
        return "drafter"
    if _is_reranker(model_id, config):
        return "reranker"
    if "modules.json" in files or config.get("model_type") in EMBEDDING_TYPES:
        return "embedding"
    if config.get("vision_config") or config.get("vision_tower"):
        return "vision"
    if EMBEDDING_NAME.search(model_id.rpartition("/")[2]):
        return "embedding"
    return "text"
