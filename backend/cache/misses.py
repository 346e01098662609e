"""Why a request reused little of the turn before it, or of an earlier prompt that it resembles."""

from dataclasses import replace
from typing import Any

from sqlalchemy import Connection

from ..conversation.turns import Turn
from ..settings.wording import label_of, value_in_words
from ..store import conversations
from ..store.conversations import Parent
from ..store.tables import Request
from ..wire.messages import Message
from ..wire.texts import shared_length
from . import difference
from .recent_prompts import RecentPrompts, Seen

Miss = dict[str, Any]

PROBES = 32
PROBE_LENGTH = 24
# A prompt resembles an earlier one if it contains this share of it,
RESEMBLANCE = 0.75
# and has missed if it computed again this share of what they have in common, and this much.
MISSED_SHARE = 0.25
MISSED_TOKENS = 48
CACHE_OFF = Message("the prefix cache is off for this model")
UNKNOWN_CAUSE = {
    "cause": "unknown",
    "detail": Message("the cause is unknown, since the turn before could not be compared with it"),
}


class Misses(RecentPrompts):
    def judge(
        self, db: Connection, row: Request, now: Seen, turns: list[Turn], lost_at: float
    ) -> None:
        """Gives the row its `cache_miss`. It is a write, queued after the request's link and row."""
        # A write is run again if another of its batch fails.
        if row.cache_miss is None:
            row.cache_miss = self.explain(now, conversations.parent_of(db, row), turns, lost_at)
        if row.cache_miss:
            conversations.store_cache_miss(db, row)

    def explain(
        self, now: Seen, parent: Parent | None, turns: list[Turn], lost_at: float
    ) -> Miss | None:
        """Also remembers the prompt. Only prompts of the same key are compared with it."""
        earlier = self.add(now)
        if now.tokens - now.cached < MISSED_TOKENS:
            return None
        lost = recomputed(parent.computed, now.tokens, now.cached) if parent else 0
        if parent and lost:
            for seen in earlier:
                if parent.request_id in (seen.request_id, *seen.superseded):
                    return _against(replace(seen, computed=parent.computed), now, turns, lost_at)
        closest = _closest(earlier, now)
        if closest:
            return _against(closest, now, turns, lost_at)
        if parent and lost:
            return as_miss(_cause_without_prompt(parent, now), parent.request_id, lost)
        return None


def recomputed(computed_before: int, tokens: int, cached: int) -> int:
    """The tokens that an earlier prompt could have spared this one; 0 if that is no miss."""
    common = min(computed_before, tokens)
    if common - cached < max(MISSED_TOKENS, MISSED_SHARE * common):
        return 0
    return common - cached


def as_miss(cause: Miss, earlier_request: int, tokens: int) -> Miss:
    detail = Message(
        "{reason}; {tokens:,} tokens recomputed", reason=cause["detail"], tokens=tokens
    )
    return cause | {
        "detail": detail,
        "earlier_request": earlier_request,
        "recomputed_tokens": tokens,
    }


def _closest(earlier: list[Seen], now: Seen) -> Seen | None:
    """Of the prompts that this one resembles and has missed."""

    def closeness(seen: Seen) -> tuple[bool, int]:
        return seen.identity == now.identity, shared_length(seen.prompt, now.prompt)

    candidates = [
        seen
        for seen in reversed(earlier)
        if seen.ended_at <= now.began_at
        and recomputed(seen.computed, now.tokens, now.cached)
        and _resembles(now.prompt, seen.prompt)
    ]
    return max(candidates, key=closeness, default=None)


def _resembles(prompt: str, earlier: str) -> bool:
    length = min(PROBE_LENGTH, max(4, len(earlier) // PROBES))
    starts = [(len(earlier) - length) * index // (PROBES - 1) for index in range(PROBES)]
    found = sum(1 for start in starts if earlier[start : start + length] in prompt)
    return found >= RESEMBLANCE * PROBES


def _against(earlier: Seen, now: Seen, turns: list[Turn], lost_at: float) -> Miss:
    tokens = recomputed(earlier.computed, now.tokens, now.cached)
    return as_miss(_cause(earlier, now, turns, lost_at), earlier.request_id, tokens)


def _cause_without_prompt(parent: Parent, now: Seen) -> Miss:
    if not now.prefix_cache:
        return {"cause": "cache_off", "detail": CACHE_OFF}
    if parent.model != now.identity["model"]:
        detail = Message("the turn before ran on another model, {model}", model=parent.model)
        return {"cause": "settings_changed", "detail": detail}
    return UNKNOWN_CAUSE


def _cause(earlier: Seen, now: Seen, turns: list[Turn], lost_at: float) -> Miss:
    if not now.prefix_cache:
        return {"cause": "cache_off", "detail": CACHE_OFF}
    if earlier.identity != now.identity:
        return {"cause": "settings_changed", "detail": _changed_settings(earlier, now)}
    if not earlier.prefix_cache:
        detail = Message("the prefix cache was off for the earlier request")
        return {"cause": "cache_off", "detail": detail}
    shared = shared_length(earlier.prompt, now.prompt)
    shared_tokens = earlier.tokens * shared / len(earlier.prompt)
    lost_to_the_change = earlier.computed - shared_tokens
    lost_before_it = shared_tokens - now.cached
    if lost_to_the_change > lost_before_it:
        return {"cause": "prefix_changed", **_changed_text(earlier, now, shared, turns)}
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
        change = _changed_text(earlier, now, shared, turns)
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
            before, after = value_in_words(name, old), value_in_words(name, new)
            changes.append(
                Message(
                    "{name}: {before} → {after}", name=label_of(name), before=before, after=after
                )
            )
    return Message("entries are kept apart by settings: {changes}", changes=changes)


def _changed_text(earlier: Seen, now: Seen, shared: int, turns: list[Turn]) -> Miss:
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

    if not (earlier.may_store_text and now.may_store_text):
        return {"place": place, "detail": detail(Message("character {number:,}", number=shared))}
    quotes = difference.at(earlier.prompt, now.prompt, shared)
    before, after = quotes["words"]
    words = Message("'{before}' → '{after}'", before=before, after=after)
    return {"place": place, "detail": detail(words), **quotes}


def drop_quotes(db: Connection) -> None:
    """After requests have been deleted: the misses of later ones quote their prompts."""
    for row in conversations.quoting_deleted(db):
        miss = row.cache_miss or {}
        detail = Message("{place} differs from that of a deleted request", place=miss["place"])
        cause = {"cause": miss["cause"], "place": miss["place"], "detail": detail}
        row.cache_miss = as_miss(cause, miss["earlier_request"], miss["recomputed_tokens"])
        conversations.store_cache_miss(db, row)
