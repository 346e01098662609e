"""Each key's last prompts, against which its next ones are judged."""

import collections
import contextlib
import gzip
import json
import threading
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import StoreUnavailable
from ..store.requests import RequestLog

KEPT_PER_KEY_AND_MODEL = 16
# For all keys together.
KEPT_CHARACTERS = 6_000_000
MOST_SUPERSEDED = 256


@dataclass(frozen=True)
class Seen:
    """A prompt as the model saw it, and the state of the cache at the time."""

    request_id: int
    # None for the admin.
    key_id: str | None
    run_id: int
    began_at: float
    ended_at: float
    prompt: str
    images: list[str]
    tools: list[str]
    tokens: int
    cached: int
    computed: int
    identity: dict[str, Any]
    prefix_cache: bool
    ssd_cache: bool
    fits_in_ram: bool
    ram_evictions: int
    had_no_room_to_read: bool = False
    # False if it came with store_bodies off. It is then neither quoted nor written to the file.
    may_store_text: bool = True
    # The earlier requests whose prompts this one begins with, and which it is kept in place of.
    superseded: list[int] = field(default_factory=list)

    def supersedes(self, earlier: "Seen") -> bool:
        return (
            earlier.computed <= self.computed
            and earlier.identity == self.identity
            and earlier.images == self.images[: len(earlier.images)]
            and self.prompt.startswith(earlier.prompt)
        )


class RecentPrompts:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._seen: list[Seen] = []

    def add(self, now: Seen) -> list[Seen]:
        """Returns the earlier prompts of its key and model, oldest first."""
        with self._lock:
            earlier = [
                seen
                for seen in self._seen
                if seen.key_id == now.key_id and seen.identity["model"] == now.identity["model"]
            ]
            superseded: list[int] = []
            for seen in filter(now.supersedes, earlier):
                superseded += [*seen.superseded, seen.request_id]
            self._drop(superseded + [one.request_id for one in earlier[:-KEPT_PER_KEY_AND_MODEL]])
            self._trim()
            self._seen.append(replace(now, superseded=superseded[-MOST_SUPERSEDED:]))
        return earlier

    def _trim(self) -> None:
        """The key that holds the most gives up its oldest prompt."""
        held: collections.Counter[str | None] = collections.Counter()
        for seen in self._seen:
            held[seen.key_id] += len(seen.prompt)
        while held.total() > KEPT_CHARACTERS:
            key_id = max(held, key=held.__getitem__)
            oldest = next(seen for seen in self._seen if seen.key_id == key_id)
            held[key_id] -= len(oldest.prompt)
            self._drop([oldest.request_id])

    def _drop(self, request_ids: Iterable[int]) -> None:
        dropped = set(request_ids)
        self._seen = [seen for seen in self._seen if seen.request_id not in dropped]

    def forget(self, request_ids: Iterable[int]) -> None:
        """The file needs no change: `restore` has removed it, and `save` writes it anew."""
        with self._lock:
            self._drop(request_ids)

    def save(self, lost_at: float) -> None:
        """At shutdown, so that the first miss after an upgrade is explained too."""
        storable = [asdict(seen) for seen in self._seen if seen.may_store_text]
        state = {"lost_at": lost_at, "seen": storable}
        with contextlib.suppress(OSError):
            self._path.write_bytes(gzip.compress(json.dumps(state).encode(), 1))

    def restore(self, max_days: float, log: RequestLog) -> float:
        """Returns the saved `lost_at`. The file is only a hint: an unreadable one is dropped."""
        try:
            state = json.loads(gzip.decompress(self._path.read_bytes()))
            oldest = time.time() - max_days * 86400
            entries = {one["request_id"]: one for one in state["seen"] if one["ended_at"] > oldest}
            for request in sorted(log.rows(list(entries)), key=lambda row: row.id):
                entry = entries[request.id]
                # An earlier release noted no keys, so only the admin's prompts can be placed.
                if "key_id" in entry or request.key is None:
                    self._seen.append(Seen(**{"key_id": None} | entry))
            return float(state["lost_at"])
        except (OSError, EOFError, ValueError, TypeError, KeyError, StoreUnavailable):
            return 0
        finally:
            self._path.unlink(missing_ok=True)
