"""Which of a repository's files on the Hugging Face Hub make up the model."""

import contextlib
import io
import json
import re
from dataclasses import dataclass
from typing import Any

from huggingface_hub import HfApi, errors, get_hf_file_metadata, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from ..portable import whisper_files
from ..wire.hub import HubFailed
from ..wire.messages import Message

WANTED_SUFFIXES = (".safetensors", ".json", ".jinja", ".txt", ".model", ".tiktoken")
# Sentence-embedding models keep their modules in numbered folders.
WANTED_FOLDER = re.compile(r"\d+_[\w.-]+|additional_chat_templates")
WEIGHTS_SUFFIXES = (".safetensors", whisper_files.NPZ_WEIGHTS)
MODULES = "modules.json"
# The largest is an index, with a line of about 100 bytes for each tensor.
MOST_DESCRIPTION_BYTES = 100_000_000
NO_WEIGHTS = Message("It has no safetensors weights, which MLX needs. Look for an MLX conversion.")


@dataclass
class Repository:
    # The Hub's `ModelInfo`, and those of its siblings that are needed, each with its address.
    info: Any
    files: list[Any]
    urls: list[str]

    @property
    def total_bytes(self) -> int:
        return sum(file.size or 0 for file in self.files)


def describe(model: str) -> Any:
    """The Hub's `ModelInfo`, with the sizes of its files. A gated model has one too."""
    return HfApi().model_info(model, files_metadata=True)


def repository(model: str, info: Any) -> Repository:
    files = wanted_files(info, _module_folders(model, info))
    whisper = _whisper_config(model, info)
    if whisper:
        files = _with_whispers_weights(files, info)
    urls = [hf_hub_url(model, file.rfilename, revision=info.sha) for file in files]
    if whisper and not whisper_files.has_tokenizer([file.rfilename for file in files]):
        _add_whispers_tokenizer(whisper, files, urls)
    for url, file in zip(urls, files, strict=True):
        if file.size is None:  # a mirror's listing may lack it
            file.size = get_hf_file_metadata(url).size
    return Repository(info, files, urls)


def wanted_files(info: Any, module_folders: set[str]) -> list[Any]:
    files = [file for file in info.siblings or [] if _is_wanted(file.rfilename, module_folders)]
    # Mistral ships its weights twice. The engine reads this copy only if there is no other.
    others = [file for file in files if not file.rfilename.startswith("consolidated")]
    return others if weights_among(others) else files


def weights_among(files: list[Any]) -> list[Any]:
    return [file for file in files if file.rfilename.endswith(WEIGHTS_SUFFIXES)]


def half_precision_bytes(info: Any, most: int) -> int | None:
    if info.safetensors is None:
        return None
    counts = info.safetensors.parameters
    return min(most, 2 * int(counts.get("BF16", 0) + counts.get("F16", 0)))


def read(model: str, info: Any, name: str) -> bytes:
    """A file that describes the model, such as its config."""
    size = next(file.size for file in info.siblings if file.rfilename == name)
    if (size or 0) > MOST_DESCRIPTION_BYTES:
        raise ValueError(Message("its {file} is larger than 100 MB", file=name))
    data = io.BytesIO()
    http_get(hf_hub_url(model, name, revision=info.sha), data, headers=build_hf_headers())
    return data.getvalue()


def _module_folders(model: str, info: Any) -> set[str]:
    if all(file.rfilename != MODULES for file in info.siblings or []):
        return set()
    data = read(model, info, MODULES)
    with contextlib.suppress(ValueError, TypeError, AttributeError):  # the catalog names the fault
        return {str(module.get("path")) for module in json.loads(data)}
    return set()


def _whisper_config(model: str, info: Any) -> dict[str, Any] | None:
    """It is read only where a Whisper would need other files than any model."""
    names = [file.rfilename for file in info.siblings or []]
    is_usual = whisper_files.has_tokenizer(names) and not any(
        ".fp32" in name or name.startswith("weights.") for name in names
    )
    if is_usual or "config.json" not in names:
        return None
    with contextlib.suppress(ValueError):  # the catalog says what is wrong with it
        config = json.loads(read(model, info, "config.json"))
        if isinstance(config, dict) and whisper_files.is_whisper(config):
            return config
    return None


def _with_whispers_weights(files: list[Any], info: Any) -> list[Any]:
    by_name = {file.rfilename: file for file in info.siblings if "/" not in file.rfilename}
    others = [file for file in files if not file.rfilename.endswith(".safetensors")]
    return others + [by_name[name] for name in whisper_files.weights_among(by_name)]


def _add_whispers_tokenizer(config: dict[str, Any], files: list[Any], urls: list[str]) -> None:
    source = whisper_files.TOKENIZER_SOURCES.get(whisper_files.vocabulary_size(config))
    if source is None:
        return
    try:
        info = describe(source)
    except Exception as error:  # it must not be taken for an error about the model itself
        raise ValueError(failure(source, error).message) from error
    missing = set(whisper_files.TOKENIZER_FILES) - {file.rfilename for file in files}
    for file in info.siblings or []:
        if file.rfilename in missing:
            files.append(file)
            urls.append(hf_hub_url(source, file.rfilename, revision=info.sha))


def _is_wanted(name: str, module_folders: set[str]) -> bool:
    folder = name.rpartition("/")[0]
    in_place = not folder or folder in module_folders or WANTED_FOLDER.fullmatch(folder)
    stays_inside = not name.startswith("/") and ".." not in name.split("/")
    return bool(in_place) and stays_inside and name.endswith(WANTED_SUFFIXES)


def failure(model: str, error: Exception) -> HubFailed:
    """For any exception, since the Hub's client raises those of its HTTP library too."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        message = Message(
            "{model} is gated. Accept its terms on its Hugging Face page, "
            "then run `hf auth login` or set HF_TOKEN.",
            model=model,
        )
        return HubFailed(message)
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        message = Message(
            "Hugging Face has no model {model} that you may read. Check the id; "
            "for a private model, run `hf auth login` or set HF_TOKEN.",
            model=model,
        )
        return HubFailed(message, is_unknown_model=True)
    return HubFailed(Message("{model} could not be fetched: {cause}", model=model, cause=error))
