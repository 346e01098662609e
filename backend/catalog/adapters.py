"""What a LoRA adapter's folder holds, read without the engine."""

import functools
import hashlib
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ..wire import DOWNLOAD_MARKER
from ..wire.adapters import AdapterConfig, digest_of
from ..wire.messages import Message
from . import adapter_layouts
from .adapter_layouts import CONFIG
from .files import Unusable, header_of, read_json, tensors_in

# PEFT's, mlx-lm's, and another that mlx-vlm reads.
WEIGHTS_FILES = ("adapter_model.safetensors", "adapters.safetensors", "weights.safetensors")
# Also those that a trainer saves on its way, such as 0000100_adapters.safetensors.
ADAPTERS_FILE = re.compile(r"(\d+_)?adapter(s|_model)\.safetensors")
FLOATS = ("F32", "F16", "BF16")

# Each file's size, time of modification and inode.
Status = tuple[tuple[int, int, int], ...]


@dataclass(frozen=True)
class Adapter:
    file: Path
    config: AdapterConfig
    size_bytes: int
    # What doubles when the model runs in float32.
    half_precision_bytes: int
    status: Status

    @functools.cached_property
    def fingerprint(self) -> str:
        """The same wherever its files are."""
        described = repr((self.config.digest, self.config.layers))
        return hashlib.sha256(described.encode()).hexdigest()[:16]

    def has_changed(self) -> bool:
        """Whether other files have taken the place of those that were read. It reads none."""
        try:
            return _status_of(self.file) != self.status
        except OSError:
            return False


def is_adapter(file_names: Collection[str]) -> bool:
    """A model that was merged with its adapter may have that beside its own weights."""
    weights = [name for name in file_names if name.endswith(".safetensors")]
    own = [name for name in weights if ADAPTERS_FILE.fullmatch(name)]
    if "config.json" in file_names and len(own) < len(weights):
        return False
    return CONFIG in file_names or bool(own)


def weights_in(folder: Path) -> Path | None:
    return next((folder / name for name in WEIGHTS_FILES if (folder / name).is_file()), None)


def read(path: Path) -> Adapter:
    """From its folder, or from one file of weights in it. Raises `Unusable`."""
    try:
        file = _weights_at(path)
        if not file.with_name(CONFIG).is_file():
            raise Unusable(Message("It has no {file}, which gives its scale.", file=CONFIG))
        # The change time moves even with a write that restores the time of modification.
        changed = (file.stat().st_ctime_ns, file.with_name(CONFIG).stat().st_ctime_ns)
        return _read(file, _status_of(file), changed)
    except OSError as error:
        raise Unusable(Message("It cannot be read: {cause}.", cause=error.strerror)) from error


def _weights_at(path: Path) -> Path:
    if not path.exists():
        raise Unusable(Message("There is no such folder or file."))
    if path.is_file():
        if path.suffix != ".safetensors":
            raise Unusable(Message("It is neither a folder nor a safetensors file."))
        return path
    names = os.listdir(path)
    if DOWNLOAD_MARKER in names:
        raise Unusable(Message("Its download is not finished."))
    file = weights_in(path)
    if file:
        return file
    if any(name.startswith("adapter") and name.endswith((".bin", ".npz")) for name in names):
        raise Unusable(Message("Its weights are not safetensors, and no other format is opened."))
    raise Unusable(Message("It has none of these files: {files}.", files=WEIGHTS_FILES))


def _status_of(file: Path) -> Status:
    statuses = (file.stat(), file.with_name(CONFIG).stat())
    return tuple((one.st_size, one.st_mtime_ns, one.st_ino) for one in statuses)


@functools.lru_cache(maxsize=64)
def _read(file: Path, status: Status, changed: tuple[int, int]) -> Adapter:
    config = read_json(file.with_name(CONFIG))
    by_dtype = tensors_in(file).bytes_by_dtype
    shapes = {name: tensor.shape for name, tensor in header_of(file).items()}
    layers = adapter_layouts.layers_of(config, shapes)
    for dtype in by_dtype:
        if dtype not in FLOATS:
            raise Unusable(
                Message(
                    "It has {dtype} tensors. They must be {floats}.", dtype=dtype, floats=FLOATS
                )
            )
    digest = digest_of(str(file))
    return Adapter(
        file=file,
        config=AdapterConfig(str(file), digest, layers, adapter_layouts.is_peft(config)),
        size_bytes=sum(by_dtype.values()),
        half_precision_bytes=by_dtype.get("BF16", 0) + by_dtype.get("F16", 0),
        status=status,
    )
