"""The engine's SSD cache, with checksums and under the console's one size cap."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlx_vlm import apc
from mlx_vlm.generate.ar import BatchGenerator
from mlx_vlm.server.generation import ResponseGenerator
from mlx_vlm.server.runtime import runtime

from .. import disk_budget
from ..hooks import Function, Setup, wrap
from ..messages import Message
from ..request_state import by_uid
from ..wire import CacheChange
from . import checksums

# An entry's file also holds its token ids and hashes as text, and has a checksum file.
HEADER_BYTES_PER_TOKEN = 24
FILE_OVERHEAD_BYTES = 64 * 1024


class CheckedStore(apc.DiskBlockStore):  # type: ignore[misc]
    _setup: Setup

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Ignores the engine's folder name, which knows neither the weights nor its version."""
        self._sealing = threading.RLock()
        self._being_written: Path | None = None
        # The files of the current prompt, from its start to its end.
        self._prefix: dict[Path, None] = {}
        folder = Path(self._setup.config.cache_folder)
        try:
            super().__init__(folder.parent, namespace=folder.name)
        except OSError as error:
            warning = Message("The cache folder cannot be used: {error}", error=error)
            self._setup.notes["ssd_cache"] = warning
            self._tell(CacheChange(warning=warning))
            raise

    def _tell(self, change: CacheChange) -> None:
        self._setup.channel.send(change)

    def _check(self, path: Path, header_only: bool = False) -> bool:
        """Whether the file is intact. If not, it is removed."""
        with contextlib.ExitStack() as waits:
            if path == self._being_written:  # it has no checksum until the write ends
                waits.enter_context(self._sealing)
            if checksums.is_intact(path, header_only):
                return True
        if path.exists():
            self._tell(CacheChange(found_damage=True))
        with contextlib.suppress(OSError):
            disk_budget.remove(path)
        self._drop_index_for_path(path)
        return False

    def _rebuild_index(self) -> Any:
        for path in self.dir.glob(f"*{disk_budget.ENTRY_SUFFIX}"):
            self._check(path, header_only=True)
        return super()._rebuild_index()

    def _open_shard_header(self, shard_path: Path) -> Any:
        if shard_path not in self._header_cache and not self._check(shard_path, header_only=True):
            return None
        return super()._open_shard_header(shard_path)

    def _load_exact_cache_file(self, path: Path, **kwargs: Any) -> Any:
        if not self._check(path):
            return None
        return super()._load_exact_cache_file(path, **kwargs)

    def load_layer_major_prefix(self, block_hashes: Sequence[int], **kwargs: Any) -> Any:
        entries = [self._index.get(block) for block in block_hashes]
        paths = {entry[0] for entry in entries if entry}
        intact = [self._check(path) for path in paths]  # each one, so that all damage is removed
        if not all(intact):
            return None
        return super().load_layer_major_prefix(block_hashes, **kwargs)

    def _pad_layer_major_arrays(self, keys: Any, values: Any) -> tuple[Any, Any]:
        """The engine pads each file to 256 tokens, so a short turn writes many times its size."""
        return keys, values

    def has(self, block_hash: int) -> bool:
        entry = self._index.get(block_hash)
        if entry:
            self._prefix[entry[0]] = None
        return entry is not None

    def begin_lookup(self) -> None:
        """Forget the files that another worker or the console has evicted."""
        self._prefix = {}
        with self._index_lock:
            known = {path for path, _ in self._index.values()} | set(self._exact_index.values())
        gone = [path for path in known if not path.exists()]
        for path in gone:
            self._drop_index_for_path(path)
        if gone:
            self._tell(
                CacheChange(evicted_entries=len(gone), folder_vanished=not self.dir.exists())
            )

    def mark_used(self) -> None:
        """Mark the prompt's files as just used, even if the hit was in RAM.

        Its first file gets the latest time and so is evicted last: the others are useless without it.
        """
        now = time.time_ns()
        for position, path in enumerate(list(self._prefix)):
            with contextlib.suppress(OSError):
                used_at = now - position * 1000
                os.utime(path, ns=(used_at, used_at))

    def _write_payload(self, shard_id: str, block_hashes: Sequence[int], payload: Any) -> bool:
        path = self._shard_path(shard_id)
        with self._sealing:
            self._being_written = path
            try:
                self._write(path, payload)
                return True
            except (OSError, RuntimeError, ValueError) as error:
                warning = Message("The SSD cache cannot be written: {cause}.", cause=error)
                self._tell(CacheChange(warning=warning))
                for partial in self.dir.glob(f"{path.stem}.*"):
                    with contextlib.suppress(OSError):
                        partial.unlink()
                self._drop_index_for_path(path)
                return False
            finally:
                self._being_written = None

    def _write(self, path: Path, payload: Any) -> None:
        exact = isinstance(payload, apc._DiskExactCacheSnapshot)
        about = self.dir / disk_budget.ABOUT
        self.dir.parent.mkdir(parents=True, exist_ok=True)
        with disk_budget.exclusive(self.dir.parent):
            self.dir.mkdir(exist_ok=True)  # under the lock, or a clear could remove it again
            if not about.exists():
                about.write_text(json.dumps(self._setup.config.cache_identity))
            needed = FILE_OVERHEAD_BYTES + _file_bytes(payload, exact)
            limits = self._setup.cache_limits
            evicted = disk_budget.make_room(self.dir.parent, needed, limits)
            if exact:
                self._write_exact_cache_snapshot(path, payload)
            else:
                self._write_layer_major_snapshot(path, payload)
                self._prefix[path] = None
            checksums.seal(path)
            written = path.stat().st_size
            self.mark_used()
            evicted += disk_budget.make_room(self.dir.parent, 0, limits)  # the estimate may be low
        self._tell(CacheChange(written_bytes=written, evicted_entries=evicted))


def _file_bytes(payload: Any, exact: bool) -> int:
    if exact:
        size: int = apc._cache_nbytes(payload.prompt_cache)
        return size + HEADER_BYTES_PER_TOKEN * len(payload.token_ids)
    arrays = payload.layer_keys + payload.layer_values
    per_token = sum(array.nbytes // array.shape[2] for array in arrays) + HEADER_BYTES_PER_TOKEN
    return int(per_token * len(payload.blocks) * payload.block_size)


def install(setup: Setup) -> None:
    CheckedStore._setup = setup
    apc.DiskBlockStore = CheckedStore
    clear_requested = threading.Event()

    def clear_if_requested(manager: Any) -> None:
        """On the generation thread, and only while no prompt holds blocks."""
        if clear_requested.is_set() and manager and not any(b.ref_cnt for b in manager.pool):
            clear_requested.clear()
            manager.clear()

    @wrap(BatchGenerator, "_apc_pick_for")
    def look_up(original: Function, self: Any, sequence: Any, **kwargs: Any) -> Any:
        manager = self.apc_manager
        clear_if_requested(manager)
        state = by_uid.get(sequence[0])
        if state:
            overflow = manager.stats.exact_stores - len(manager._exact_cache)
            state.summary.ram_evictions = manager.stats.evictions + overflow
        if manager.disk is None:
            return original(self, sequence, **kwargs)
        manager.disk.begin_lookup()
        pick = original(self, sequence, **kwargs)
        manager.disk.mark_used()
        return pick

    @wrap(ResponseGenerator, "_drain_cancellations")
    def clear_between_steps(original: Function, self: Any) -> Any:
        clear_if_requested(self.apc_manager)
        return original(self)

    setup.on_clear_cache += [clear_requested.set, _finish_writes]
    setup.hot_cache_bytes = _resident_bytes


def _finish_writes() -> None:
    disk = getattr(runtime.apc_manager, "disk", None)
    if disk is not None:
        disk.flush()


def _resident_bytes() -> int | None:
    if runtime.apc_manager is None:
        return None
    return int(runtime.apc_manager.resident_bytes())
