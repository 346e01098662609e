"""Checksums of cache files, kept beside them: one for the header, one for the whole."""

from pathlib import Path

import xxhash

from ..disk_budget import CHECKSUM_SUFFIX

READ_BYTES = 1 << 20
MAX_HEADER_BYTES = 64 << 20


def _digest(path: Path, header_only: bool) -> str:
    # With the name in it, an undamaged file under another's name fails too.
    digest = xxhash.xxh3_128(f"{path.parent.name}/{path.name}".encode())
    with path.open("rb") as file:
        if header_only:
            length = file.read(8)
            digest.update(length)
            digest.update(file.read(min(int.from_bytes(length, "little"), MAX_HEADER_BYTES)))
        else:
            for block in iter(lambda: file.read(READ_BYTES), b""):
                digest.update(block)
    return digest.hexdigest()


def seal(path: Path) -> None:
    path.with_suffix(CHECKSUM_SUFFIX).write_text(f"{_digest(path, True)} {_digest(path, False)}")


def is_intact(path: Path, header_only: bool = False) -> bool:
    try:
        header, whole = path.with_suffix(CHECKSUM_SUFFIX).read_text().split()
        expected = header if header_only else whole
        return _digest(path, header_only) == expected
    except (OSError, ValueError):
        return False
