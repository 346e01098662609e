"""One model's cache in RAM and on the SSD, as the loop sees it."""

import contextlib
import math
import threading
from collections.abc import Callable
from typing import Any

from mlx_vlm import apc
from mlx_vlm.models.cache import make_prompt_cache

from ... import wire
from ...wire.messages import Message
from ..group.ranks import Ranks
from ..memory.limits import Limits
from .cached_prompt import CachedPrompt, Demands
from .layers import Layout, room_to_grow
from .prompts import Prompt, cover, end_of
from .ram import Ram
from .replies import Foreseen, Replies
from .ssd import Ssd


class PrefixCache:
    def __init__(
        self,
        config: wire.Config,
        limits: Limits,
        ranks: Ranks,
        send: Callable[[wire.Event], None],
    ) -> None:
        """It keeps nothing until it has been opened."""
        self.ram = Ram(config.cache.ram_bytes)
        self.reserve_bytes = config.cache.reserve_bytes
        self.layout: Layout | None = None
        self._ssd: Ssd | None = None
        self._config = config
        self._limits = limits
        self._ranks = ranks
        self._send = send
        self._clear_requested = threading.Event()
        # How often it has been cleared. A reply that began before the last time is not kept.
        self.clears = 0
        self._clearing = threading.Lock()
        self.replies: Replies | None = None

    def open(
        self, language_model: Any, layers: list[Any], length: int, report: wire.Report
    ) -> None:
        """`layers` have a prompt of this length, and show what each of them is."""
        settings = self._config.settings
        if settings.prefix_cache and apc.model_apc_mode(language_model) is None:
            note = Message("The engine cannot restore this model's kind of cache.")
            report.notes["prefix_cache"] = note
        elif settings.prefix_cache:
            self.layout = Layout(make_prompt_cache(language_model), layers, length)
        if settings.ssd_cache and self.layout is None:
            note = Message("It needs the prefix cache, which is not in effect.")
            report.notes["ssd_cache"] = note
        elif settings.ssd_cache:
            self._open_ssd(report)
        if self.layout:
            self.replies = Replies(self.layout, self.ram, self._ssd, self._limits)
        report.observed["prefix_cache"] = self.layout is not None
        report.observed["ssd_cache"] = self.has_ssd

    def _open_ssd(self, report: wire.Report) -> None:
        try:
            self._ssd = Ssd(self._config.cache, self._limits, self._send)
        except OSError as error:
            warning = Message("The cache folder cannot be used: {error}", error=error)
            self._send(wire.CacheChange(warning=warning))
            report.notes["ssd_cache"] = warning
        # The console clears only its own machine's folders, and a part of the entries is of no use.
        is_cleared = not self._ranks.all(self._ssd.count() if self._ssd else 0)[0]
        if self._ssd and is_cleared:
            self._ssd.clear()

    @property
    def has_ssd(self) -> bool:
        return self._ssd is not None

    def lift_ram_budget(self) -> None:
        """For a worker that has a limit: its guard takes back what a request needs."""
        if self._config.cache.is_automatic:
            self.ram.budget = math.inf

    def look_up(
        self, prompt: Prompt, demands: Demands, shortest: int, longest: int
    ) -> CachedPrompt:
        assert self.layout
        self.clear_if_requested()
        while True:
            found = CachedPrompt(prompt, demands, self.layout, self.ram, self._ssd)
            found.look_up(shortest, longest)
            if found.hit.in_ram and not demands.make_room(found.bytes_to_restore()):
                # RAM has dropped these rows by now, and reading or computing them takes no copy.
                found = CachedPrompt(prompt, demands, self.layout, self.ram, self._ssd)
                found.look_up(shortest, longest)
            # Each rank has a cache of its own, and all must start at the same token.
            lengths = self._ranks.all(found.hit.length)
            longest = min(lengths)
            if longest == max(lengths):
                found.seen_before = min(self._ranks.all(found.seen_before))
                return found

    def peek(self, prompt: Prompt) -> int:
        """About how many of its tokens a lookup would find. Nothing is read or restored."""
        assert self.layout
        ssd = self._ssd
        spans: list[Any] = [*self.ram.spans(prompt), *(ssd.spans(prompt) if ssd else [])]
        rows = end_of(cover(spans, 0, len(prompt)), 0)
        if not self.layout.needs_checkpoints:
            return rows
        stored = ssd.checkpoints(prompt, self.layout.longest_window) if ssd else {}
        ends = self.ram.checkpoints(prompt).keys() | stored.keys()
        return max((end for end in ends if end <= rows or not self.layout.has_rows), default=0)

    def keep_reply(
        self, reply: Foreseen, clears: int, cache: list[Any], row: int, batch_size: int
    ) -> None:
        """`clears` is as of the sequence's admission."""
        with self._clearing:
            if self.replies and clears == self.clears:
                self.replies.keep(reply, cache, row, batch_size)

    def bytes_shared_with(self, cache: list[Any]) -> int:
        """What RAM holds of the rows that these layers are writing in."""
        slab = self.layout and self.ram.holding(self.layout.first_row_array(cache))
        return slab.nbytes if slab else 0

    def following(
        self, cache: list[Any], rows_ahead: int
    ) -> contextlib.AbstractContextManager[None]:
        """Around a decoding step. If it enlarges rows that RAM has, the old ones are not kept."""
        layout = self.layout
        if not (layout and self.ram.nbytes) or room_to_grow(cache)[0] >= 2 * rows_ahead:
            return contextlib.nullcontext()
        slab = self.ram.holding(layout.first_row_array(cache))
        if slab is None:
            return contextlib.nullcontext()
        return self.ram.letting_go(slab, lambda: layout.rows(cache))

    @property
    def is_writing(self) -> bool:
        return bool(self._ssd and self._ssd.writer.unfinished)

    def finish_writes(self) -> None:
        if self._ssd:
            self._ssd.writer.finish()

    def request_clear(self, on_ssd: bool) -> None:
        """From any thread. No write that was queued lands after it has returned."""
        with self._clearing:
            self.clears += 1
            self._clear_requested.set()
        self.finish_writes()
        if self._ssd and on_ssd:
            self._ssd.clear()

    def clear_if_requested(self) -> None:
        if self._clear_requested.is_set():
            self._clear_requested.clear()
            self.ram.clear()
            if self.replies:
                self.replies.clear()
            self._limits.gauge.release()
            if self._ssd:
                self._ssd.list_next_time()
