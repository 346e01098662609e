"""List or fetch a model's files from the Hugging Face Hub.

The Hub's public download starts an interrupted file again from its first byte, and a weights file
is gigabytes. Its internal `http_get` resumes, so `pyproject.toml` bounds the library's version.
"""

import contextlib
import hashlib
import io
import json
import os
import re
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers, disable_progress_bars  # type: ignore[attr-defined]

from ... import wire
from ...portable import whisper_files
from ...wire.messages import Message
from ..channel import Channel

WANTED_SUFFIXES = (".safetensors", ".json", ".jinja", ".txt", ".model", ".tiktoken")
# Sentence-embedding models keep their modules in numbered folders.
WANTED_FOLDER = re.compile(r"\d+_[\w.-]+|additional_chat_templates")
WEIGHTS_SUFFIXES = (".safetensors", whisper_files.NPZ_WEIGHTS)
MODULES = "modules.json"
PARTIAL_SUFFIX = ".incomplete"


def main(model: str, target: str = "") -> None:
    channel = Channel()
    disable_progress_bars()
    try:
        info = HfApi().model_info(model, files_metadata=True)
        folders = _module_folders(model, info)
        files = [file for file in info.siblings or [] if _is_wanted(file.rfilename, folders)]
        # Mistral ships its weights twice. The engine reads this copy only if there is no other.
        others = [file for file in files if not file.rfilename.startswith("consolidated")]
        if any(file.rfilename.endswith(".safetensors") for file in others):
            files = others
        whisper = _whisper_config(model, info)
        if whisper:
            files = _with_whispers_weights(files, info)
        urls = [hf_hub_url(model, file.rfilename, revision=info.sha) for file in files]
        if whisper and not whisper_files.has_tokenizer([file.rfilename for file in files]):
            _add_whispers_tokenizer(whisper, files, urls)
        for url, file in zip(urls, files, strict=True):
            if file.size is None:  # a mirror's listing may lack it
                file.size = get_hf_file_metadata(url).size
        total = sum(file.size or 0 for file in files)
        if not any(file.rfilename.endswith(WEIGHTS_SUFFIXES) for file in files):
            raise ValueError(Message("it has no safetensors weights, which MLX needs"))
        if target:
            _remove_other_revisions(Path(target), files, str(info.sha))
            for url, file in zip(urls, files, strict=True):
                _fetch(url, file, Path(target), str(info.sha))
        channel.send(wire.ModelFiles(total, _half_precision_bytes(info, total)))
    except Exception as error:  # the Hub's client raises those of its HTTP library too
        channel.send(wire.Failed(_explain(model, error)))


def _half_precision_bytes(info: Any, total: int) -> int | None:
    if info.safetensors is None:
        return None
    counts = info.safetensors.parameters
    return min(total, 2 * int(counts.get("BF16", 0) + counts.get("F16", 0)))


def _module_folders(model: str, info: Any) -> set[str]:
    if all(file.rfilename != MODULES for file in info.siblings or []):
        return set()
    return {str(module.get("path")) for module in _read_json(model, info, MODULES)}


def _read_json(model: str, info: Any, name: str) -> Any:
    text = io.BytesIO()
    http_get(hf_hub_url(model, name, revision=info.sha), text, headers=build_hf_headers())
    return json.loads(text.getvalue())


def _whisper_config(model: str, info: Any) -> dict[str, Any] | None:
    """It is read only where a Whisper would need other files than any model."""
    names = [file.rfilename for file in info.siblings or []]
    is_usual = whisper_files.has_tokenizer(names) and not any(
        ".fp32" in name or name.startswith("weights.") for name in names
    )
    if is_usual or "config.json" not in names:
        return None
    with contextlib.suppress(ValueError):  # the catalog says what is wrong with it
        config = _read_json(model, info, "config.json")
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
        info = HfApi().model_info(source, files_metadata=True)
    except Exception as error:  # it must not be taken for an error about the model itself
        raise ValueError(_explain(source, error)) from error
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


def _digest_of(file: Any) -> str | None:
    """SHA-256 for a large file, and git's own hash for a small one. A mirror may give neither."""
    digest: str | None = file.lfs.sha256 if file.lfs else file.blob_id
    return digest


def _is_same(path: Path, file: Any) -> bool:
    if path.stat().st_size != file.size:
        return False
    digest = hashlib.sha256() if file.lfs else hashlib.sha1(b"blob %d\0" % file.size)
    with path.open("rb") as written:
        return hashlib.file_digest(written, lambda: digest).hexdigest() == _digest_of(file)


def _partial_name(file: Any, revision: str) -> str:
    """It names the content, so that a download never resumes with another revision's bytes."""
    return f"{file.rfilename}.{(_digest_of(file) or revision)[:16]}{PARTIAL_SUFFIX}"


def _remove_other_revisions(folder: Path, files: list[Any], revision: str) -> None:
    """A shard or a config that this revision lacks would be loaded with the rest. A person's files stay."""
    record, names = wire.download_record(folder), [file.rfilename for file in files]
    earlier = record.read_text().splitlines() if record.exists() else []
    # Of a download that left no record, the weights are known to be its own.
    found = [*folder.glob("*.safetensors"), *folder.rglob(f"*{PARTIAL_SUFFIX}")]
    wanted = {*names, *(_partial_name(file, revision) for file in files), wire.DOWNLOAD_MARKER}
    for name in {*earlier, *(path.relative_to(folder).as_posix() for path in found)} - wanted:
        (folder / name).unlink(missing_ok=True)
    record.write_text("\n".join(names))


def _fetch(url: str, file: Any, folder: Path, revision: str) -> None:
    path = folder / file.rfilename
    if path.exists() and _is_same(path, file):
        return
    path.unlink(missing_ok=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = folder / _partial_name(file, revision)
    with partial.open("ab+") as output:
        # The Hub serves no more than 50 GB in one answer, so a larger file comes in ranges.
        piece = constants.MAX_HTTP_DOWNLOAD_SIZE // 2
        while (file.size or 0) - output.tell() > constants.MAX_HTTP_DOWNLOAD_SIZE:
            wanted = {"Range": f"bytes={output.tell()}-{output.tell() + piece - 1}"}
            http_get(url, output, expected_size=piece, headers=build_hf_headers() | wanted)
        http_get(
            url, output, resume_size=output.tell(), expected_size=file.size,
            headers=build_hf_headers(),
        )  # fmt: skip
    if _digest_of(file) and not _is_same(partial, file):
        partial.unlink()
        raise ValueError(Message("{file} arrived damaged; try again", file=file.rfilename))
    os.replace(partial, path)


def _explain(model: str, error: Exception) -> Message:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return Message(
            "{model} is gated. Accept its terms on its Hugging Face page, "
            "then run `hf auth login` or set HF_TOKEN.",
            model=model,
        )
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return Message(
            "Hugging Face has no model {model} that you may read. Check the id; "
            "for a private model, run `hf auth login` or set HF_TOKEN.",
            model=model,
        )
    return Message("{model} could not be fetched: {cause}", model=model, cause=error)
