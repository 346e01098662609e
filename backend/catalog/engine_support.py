"""Why the built-in engine cannot serve a checkpoint that is whole.

It is read from the source of the installed libraries, since importing those would load mlx.
"""

import ast
import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..portable import whisper_files
from ..wire.embedding import ARCHITECTURES
from ..wire.messages import Message
from .config_defaults import package_folder
from .files import read_json

RERANKER_TYPES = ("bert", "modernbert", "xlm-roberta", "qwen3", "qwen3_vl")
FOREIGN_QUANTIZATIONS = (
    "aqlm", "auto-round", "awq", "bitsandbytes", "eetq", "exl2", "exl3", "gptq", "hqq", "quanto",
    "torchao",
)  # fmt: skip
VOCABULARY_FILES = ("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt")
# A language model's package has this class, or takes all from another package.
GENERATES = re.compile(r"LanguageModel|language_model|from \.\.\w[\w.]* import [^\n]*\bModel\b")
HAS_OWN_TOKENIZER = re.compile(r"AutoProcessor|AutoTokenizer|install_auto_processor_patch")


@dataclass(frozen=True)
class Package:
    """What the engine's code for an architecture can do."""

    generates: bool = False
    embeds: bool = False
    has_own_tokenizer: bool = False
    reads_rope_parameters: bool = False
    # Its prompts are made by code, which says how it calls tools.
    names_tool_parser: bool = False


def problem(
    folder: Path, config: dict[str, Any], kind: str, modules: frozenset[str]
) -> Message | None:
    """`modules` are those of its weights."""
    model_type = str(config.get("model_type", "")).lower()
    if config.get("model_file"):
        return Message("Its architecture is Python code in its folder, which is never run.")
    if kind == "transcription" and whisper_files.is_whisper(config):
        return None
    method = _foreign_quantization(config)
    if method:
        return Message(
            "Its weights are quantized with {method}, which the built-in engine cannot read. "
            "Get an MLX conversion.",
            method=method,
        )
    package = _package_for(model_type)
    if kind == "transcription":
        is_known = False
    elif kind == "embedding":
        is_known = model_type in ARCHITECTURES or package.embeds
    elif kind == "reranker":
        is_known = model_type in RERANKER_TYPES
    else:
        is_known = package.generates
    if not is_known:
        return Message(
            "The built-in engine cannot run the architecture '{name}' as the kind '{kind}'.",
            name=model_type,
            kind=Message.term(kind),
        )
    if model_type == "gpt2" and "transformer.h" in modules:
        return Message(
            "The built-in engine reads GPT-2's weights only without the prefix 'transformer.'."
        )
    positions = config.get("position_embedding_type", "absolute")
    if model_type in ("bert", "roberta", "xlm-roberta") and positions != "absolute":
        return Message("The built-in engine has no '{name}' positions for BERT.", name=positions)
    if package.has_own_tokenizer:
        return None
    return _tokenizer_problem(folder, model_type)


def _foreign_quantization(config: dict[str, Any]) -> str | None:
    """An MLX conversion has `quantization`, and may have kept the original's description too."""
    nested = config.get("text_config")
    scheme = config.get("quantization_config")
    if scheme is None and isinstance(nested, dict):
        scheme = nested.get("quantization_config")
    if "quantization" in config or not isinstance(scheme, dict):
        return None
    method = str(scheme.get("quant_method")).lower()
    return method if method in FOREIGN_QUANTIZATIONS else None


def has_code_for(model_type: str) -> bool:
    package = _package_for(model_type)
    return package.generates or package.embeds


def parses_calls(model_type: str, template: str) -> bool:
    """Whether the engine has a parser for this model's tool calls."""
    if _package_for(model_type).names_tool_parser:
        return True
    return any(all(marker in template for marker in markers) for markers in _call_markers())


def config_overrides(config: dict[str, Any], kind: str | None) -> dict[str, Any]:
    """The values that the engine knows by older names, and would replace by its own defaults."""
    model_type, ropes = str(config.get("model_type")), config.get("rope_parameters") or {}
    if kind == "embedding" and model_type in ("gemma3_text", "modernbert"):
        return _two_ropes(config, ropes)
    is_unread = "rope_theta" in ropes and not _package_for(model_type).reads_rope_parameters
    if not is_unread or "rope_theta" in config:
        return {}
    values = {"rope_theta": ropes["rope_theta"]}
    if ropes.get("rope_type", "default") != "default" and not config.get("rope_scaling"):
        values["rope_scaling"] = ropes
    return values


def _two_ropes(config: dict[str, Any], ropes: dict[str, Any]) -> dict[str, Any]:
    whole = ropes.get("full_attention", {}).get("rope_theta") or config.get("rope_theta")
    sliding = ropes.get("sliding_attention", {}).get("rope_theta")
    if config["model_type"] == "modernbert":
        values = {"global_rope_theta": whole, "local_rope_theta": sliding}
    else:
        values = {"rope_global_base_freq": whole, "rope_local_base_freq": sliding}
        if config.get("layer_types"):
            layers = [*config["layer_types"], "full_attention"]
            values["sliding_window_pattern"] = layers.index("full_attention") + 1
    return {name: value for name, value in values.items() if value}


def _tokenizer_problem(folder: Path, model_type: str) -> Message | None:
    file, names = folder / "tokenizer_config.json", [path.name for path in folder.iterdir()]
    own_class = _own_tokenizer_class(file, file.stat().st_mtime_ns) if file.is_file() else None
    # Transformers reads tokenizer.json in its place, for an architecture that it has a tokenizer for.
    has_stand_in = "tokenizer.json" in names and f'"{model_type}"' in _known_tokenizers()
    if own_class and not has_stand_in:
        return Message(
            "Its tokenizer, {name}, is Python code in its folder, which is never run.",
            name=own_class,
        )
    if not any(name in VOCABULARY_FILES or name.endswith(".model") for name in names):
        return Message("Its tokenizer has no vocabulary file, such as tokenizer.json.")
    return None


@functools.lru_cache(maxsize=4096)
def _own_tokenizer_class(file: Path, modified: int) -> str | None:
    config = read_json(file)
    name, mapped = str(config.get("tokenizer_class")), config.get("auto_map")
    has_code = bool(mapped.get("AutoTokenizer") if isinstance(mapped, dict) else mapped)
    is_known = f'"{name.removesuffix("Fast")}"' in _known_tokenizers() or "PreTrained" in name
    return name if has_code and not is_known else None


@functools.cache
def _known_tokenizers() -> str:
    return (package_folder("transformers") / "models/auto/tokenization_auto.py").read_text()


@functools.cache
def _call_markers() -> list[tuple[str, ...]]:
    """A template has a format that the engine knows if it has all markers of one of these."""
    source = (package_folder("mlx_vlm") / "tools/registry.py").read_bytes()
    calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    specs = [call for call in calls if ast.unparse(call.func) == "ParserSpec"]
    return [markers for spec in specs for markers in ast.literal_eval(spec.args[1])]


@functools.cache
def _renamed() -> dict[str, str]:
    """The types that the engine serves with another type's package."""
    source = (package_folder("mlx_vlm") / "utils.py").read_text()
    table = re.search(r"^MODEL_REMAPPING = (\{.*?\})", source, re.MULTILINE | re.DOTALL)
    assert table
    names: dict[str, str] = ast.literal_eval(table[1])
    return names


@functools.cache
def _package_for(model_type: str) -> Package:
    name = _renamed().get(model_type, model_type)
    if not name.isidentifier():
        return Package()
    files = (package_folder("mlx_vlm") / "models" / name).glob("*.py")
    source = "\n".join(file.read_text() for file in files)
    return Package(
        generates=bool(GENERATES.search(source)),
        embeds="text_embeds" in source,
        has_own_tokenizer=bool(HAS_OWN_TOKENIZER.search(source)),
        reads_rope_parameters="rope_parameters" in source,
        names_tool_parser="tool_parser_type" in source,
    )
