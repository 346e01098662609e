"""List or fetch a model's files from the Hugging Face Hub.

The Hub's public download starts an interrupted file again from its first byte, and a weights file
is gigabytes. Its internal `http_get` resumes, so `pyproject.toml` bounds the library's version.
"""

import hashlib
import os
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers, disable_progress_bars  # type: ignore[attr-defined]

from ... import wire
from ...wire.hub import HubFailed, ModelFiles
from ...wire.messages import Message
from .. import hub
from ..channel import Channel

PARTIAL_SUFFIX = ".incomplete"


def main(model: str, target: str = "") -> None:
    channel = Channel()
    disable_progress_bars()
    try:
        found = hub.repository(model, hub.describe(model))
        if not hub.weights_among(found.files):
            channel.send(HubFailed(hub.NO_WEIGHTS))
            return
        if target:
            revision = str(found.info.sha)
            _remove_other_revisions(Path(target), found.files, revision)
            for url, file in zip(found.urls, found.files, strict=True):
                _fetch(url, file, Path(target), revision)
        channel.send(ModelFiles(found.total_bytes))
    except Exception as error:
        channel.send(hub.failure(model, error))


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
