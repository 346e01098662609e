"""Reading a checkpoint's files, with the reason where one cannot be used."""

import functools
import json
import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..wire.messages import Message

MAX_HEADER_BYTES = 100_000_000
# In the header of each array of an .npz file, such as '<f2'.
NPY_TYPE = re.compile(rb"'descr': '.(?P<kind>[a-z])(?P<bytes>\d+)'")


class Unusable(Exception):
    def __init__(self, reason: Message) -> None:
        super().__init__(reason)
        self.reason = reason


@dataclass(frozen=True)
class Tensors:
    bytes_by_dtype: dict[str, int]
    # The first two steps of each name, such as `model.layers`.
    modules: frozenset[str]


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: list[int]
    size_bytes: int


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise Unusable(
            Message("{file} is not valid JSON: {error}.", file=path.name, error=error)
        ) from error
    if not isinstance(value, kind):
        if kind is list:
            raise Unusable(Message("{file} is not a JSON list.", file=path.name))
        raise Unusable(Message("{file} is not a JSON object.", file=path.name))
    return value


def tensors_in(path: Path) -> Tensors:
    status = path.stat()
    read = _arrays_in if path.suffix == ".npz" else _tensors_in
    return read(path, status.st_size, status.st_mtime_ns)


@functools.lru_cache(maxsize=256)
def _arrays_in(path: Path, size: int, modified: int) -> Tensors:
    by_dtype: dict[str, int] = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                with archive.open(entry) as array:
                    found = NPY_TYPE.search(array.read(128))
                dtype = (
                    f"{found['kind'].decode().upper()}{8 * int(found['bytes'])}" if found else "?"
                )
                by_dtype[dtype] = by_dtype.get(dtype, 0) + entry.file_size
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise Unusable(
            Message("{file} is damaged or cut short. Download it again.", file=path.name)
        ) from error
    return Tensors(by_dtype, frozenset())


@functools.lru_cache(maxsize=4096)
def _tensors_in(path: Path, size: int, modified: int) -> Tensors:
    tensors = header_of(path)
    by_dtype: dict[str, int] = {}
    for tensor in tensors.values():
        by_dtype[tensor.dtype] = by_dtype.get(tensor.dtype, 0) + tensor.size_bytes
    return Tensors(by_dtype, frozenset(".".join(name.split(".")[:2]) for name in tensors))


def header_of(path: Path) -> dict[str, Tensor]:
    size = path.stat().st_size
    tensors = {}
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, size, MAX_HEADER_BYTES)))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            shape = list(map(int, entry.get("shape", ())))
            tensors[name] = Tensor(str(entry["dtype"]), shape, int(end - start))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise Unusable(
            Message("{file} is damaged or cut short. Download it again.", file=path.name)
        ) from error
    if 8 + length + sum(tensor.size_bytes for tensor in tensors.values()) > size:
        raise Unusable(
            Message("{file} is cut short. Its download is not finished.", file=path.name)
        )
    return tensors
