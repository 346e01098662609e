"""Why a request that resembles an earlier one reused little of it."""

import contextlib
import gzip
import json
import threading
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..conversation.turns import Turn
from ..messages import Message
from ..settings.options import as_text
from ..worker.texts import shared_length
from . import difference

KEPT_PER_MODEL = 16
KEPT_CHARACTERS = 6_000_000
PROBES = 32
PROBE_LENGTH = 24
# A prompt resembles an earlier one if it contains this share of it,
RESEMBLANCE = 0.75
# and has missed if it computed again this share of what they have in common, and this much.
MISSED_SHARE = 0.25
MISSED_TOKENS = 48


@dataclass(frozen=True)
class Seen:
    """A prompt as the model saw it, and the state of the cache at the time."""

    request_id: int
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


class Misses:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._seen: list[Seen] = []

    def explain(
        self, now: Seen, turns: list[Turn], lost_at: float, quote: bool
    ) -> dict[str, Any] | None:
        """Also remembers the prompt. Without `quote`, the answer holds none of its text."""
        with self._lock:
            earlier = [
                seen for seen in self._seen if seen.identity["model"] == now.identity["model"]
            ]
            self._remember(now, earlier)
        if now.tokens - now.cached < MISSED_TOKENS:
            return None
        candidates = [
            (seen.identity == now.identity, shared_length(seen.prompt, now.prompt), seen)
            for seen in earlier
            if seen.ended_at <= now.began_at and _recomputed(seen, now)
        ]
        if not candidates:
            return None
        _, shared, closest = max(reversed(candidates), key=lambda candidate: candidate[:2])
        recomputed = _recomputed(closest, now)
        miss = _cause(closest, now, shared, turns, lost_at, quote)
        miss["detail"] = Message(
            "{reason}; {tokens:,} tokens recomputed", reason=miss["detail"], tokens=recomputed
        )
        return miss | {"earlier_request": closest.request_id, "recomputed_tokens": recomputed}

    def _remember(self, now: Seen, same_model: list[Seen]) -> None:
        superseded = [
            seen
            for seen in same_model
            if seen.computed <= now.computed
            and seen.identity == now.identity
            and seen.images == now.images[: len(seen.images)]
            and now.prompt.startswith(seen.prompt)
        ]
        dropped = {seen.request_id for seen in superseded + same_model[:-KEPT_PER_MODEL]}
        self._seen = [seen for seen in self._seen if seen.request_id not in dropped] + [now]
        while sum(len(seen.prompt) for seen in self._seen[:-1]) > KEPT_CHARACTERS:
            del self._seen[0]

    def save(self, lost_at: float) -> None:
        """At shutdown, so that the first miss after an upgrade is explained too."""
        state = {"lost_at": lost_at, "seen": list(map(asdict, self._seen))}
        with contextlib.suppress(OSError):
            self._path.write_bytes(gzip.compress(json.dumps(state).encode(), 1))

    def restore(self, max_days: float) -> float:
        """Returns the saved `lost_at`. The file is only a hint: an unreadable one is dropped."""
        try:
            state = json.loads(gzip.decompress(self._path.read_bytes()))
            oldest = time.time() - max_days * 86400
            self._seen = [Seen(**seen) for seen in state["seen"] if seen["ended_at"] > oldest]
            return float(state["lost_at"])
        except (OSError, EOFError, ValueError, TypeError, KeyError):
            return 0
        finally:
            self._path.unlink(missing_ok=True)


def _recomputed(earlier: Seen, now: Seen) -> int:
    """The tokens that were computed for the earlier prompt and again now; 0 if that is no miss."""
    common = min(earlier.computed, now.tokens)
    if common - now.cached < max(MISSED_TOKENS, MISSED_SHARE * common):
        return 0
    text = earlier.prompt
    length = min(PROBE_LENGTH, max(4, len(text) // PROBES))
    starts = [(len(text) - length) * index // (PROBES - 1) for index in range(PROBES)]
    found = sum(1 for start in starts if text[start : start + length] in now.prompt)
    if found >= RESEMBLANCE * PROBES:
        return common - now.cached
    return 0


def _cause(
    earlier: Seen,
    now: Seen,
    shared: int,
    turns: list[Turn],
    lost_at: float,
    quote: bool,
) -> dict[str, Any]:
    if not now.prefix_cache:
        return {"cause": "cache_off", "detail": Message("the prefix cache is off for this model")}
    if earlier.identity != now.identity:
        return {"cause": "settings_changed", "detail": _changed_settings(earlier, now)}
    if not earlier.prefix_cache:
        detail = Message("the prefix cache was off for the earlier request")
        return {"cause": "cache_off", "detail": detail}
    shared_tokens = earlier.tokens * shared / len(earlier.prompt)
    lost_to_the_change = earlier.computed - shared_tokens
    lost_before_it = shared_tokens - now.cached
    if lost_to_the_change > lost_before_it:
        return {"cause": "prefix_changed", **_changed_text(earlier, now, shared, turns, quote)}
    for number, (old, new) in enumerate(zip(earlier.images, now.images, strict=False), 1):
        if old != new:
            detail = Message("image {number} differs", number=number)
            return {"cause": "prefix_changed", "detail": detail}
    if now.had_no_room_to_read:
        detail = Message("the prefix was on the SSD, but reading it did not fit in memory")
        return {"cause": "evicted", "detail": detail}
    on_disk = earlier.ssd_cache and now.ssd_cache
    if not on_disk and earlier.run_id != now.run_id:
        detail = Message("the model was reloaded, and with ssd_cache off its cache went with it")
        return {"cause": "evicted", "detail": detail}
    in_ram = earlier.fits_in_ram and now.ram_evictions == earlier.ram_evictions
    if lost_at > earlier.began_at or not (on_disk or in_ram):
        detail = Message("the prefix was the same, but it was evicted, cleared or had no room")
        return {"cause": "evicted", "detail": detail}
    if shared < len(earlier.prompt):
        change = _changed_text(earlier, now, shared, turns, quote)
        detail = Message(
            "{change}, and a hybrid or sliding-window model can resume only from a checkpoint "
            "before that place",
            change=change["detail"],
        )
        return {"cause": "engine", **change, "detail": detail}
    detail = Message(
        "the prefix was the same, but a hybrid or sliding-window model can resume only from a "
        "checkpoint, and none was left near its end"
    )
    return {"cause": "engine", "detail": detail}


def _changed_settings(earlier: Seen, now: Seen) -> Message:
    changes: list[str] = []
    for name, new in now.identity.items():
        old = earlier.identity.get(name, new)
        if old == new:
            continue
        if name == "weights":
            changes.append(Message("the weights changed"))
        else:
            changes.append(f"{name} {as_text(old)} → {as_text(new)}")
    return Message("entries are kept apart by settings: {changes}", changes=changes)


def _changed_text(
    earlier: Seen, now: Seen, shared: int, turns: list[Turn], quote: bool
) -> dict[str, Any]:
    place = difference.place(now.prompt, shared, turns)
    reordered = False
    if place is None and earlier.tools != now.tools:
        place = Message("the tool list")
        reordered = sorted(earlier.tools) == sorted(now.tools)
    place = place or Message("the prompt")

    def detail(spot: Message) -> Message:
        if reordered:
            return Message("{place} was reordered at {spot}", place=place, spot=spot)
        return Message("{place} differs at {spot}", place=place, spot=spot)

    if not quote:
        return {"place": place, "detail": detail(Message("character {number:,}", number=shared))}
    found = difference.at(earlier.prompt, now.prompt, shared)
    words = Message("'{before}' → '{after}'", before=found.word_before, after=found.word_after)
    return {
        "place": place,
        "detail": detail(words),
        "context": found.context,
        "before": found.before,
        "after": found.after,
        "words": [found.word_before, found.word_after],
    }
