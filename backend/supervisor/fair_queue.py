"""Which of a model's requests run, wait or are refused, so that no key shuts out another.

A reply that has begun is never interrupted. So a key that already runs a request leaves a few places
free for the keys that do not.
"""

import itertools
from collections import Counter
from collections.abc import Callable

# The id that stands for the console's own key, and for no key.
ADMIN = ""
MOST_KEPT_PLACES = 4


class FairQueue:
    def __init__(self, named_keys: Callable[[], set[str]]) -> None:
        """`named_keys` gives the ids of the keys that could send a request."""
        self._named_keys = named_keys
        # Each request's key, by the request's id, in order of arrival.
        self.running: dict[int, str] = {}
        self.waiting: dict[int, str] = {}
        self._starts = itertools.count(1)
        self._last_start: dict[str, int] = {}

    def join(self, request_id: int, key: str, places: int, queue_length: int) -> int | None:
        """Returns the request that there is no room for: this one, or the newest of a key with more."""
        taken = len(self.running) + len(self.waiting)
        present = {*self.running.values(), *self.waiting.values()}
        free = places + queue_length - taken
        self.waiting[request_id] = key
        if self._may_take(key, free, places, present):
            return None
        waiting = Counter(self.waiting.values())
        held = waiting + Counter(self.running.values())
        # On a tie, it is the newcomer's key that goes without.
        fullest = max(waiting, key=lambda other: (held[other], other == key))
        refused = next(n for n in reversed(self.waiting) if self.waiting[n] == fullest)
        del self.waiting[refused]
        return refused

    def start_next(self, places: int) -> int | None:
        """Of the key that runs fewest, and then started longest ago, the request that came first."""
        free = places - len(self.running)
        if free <= 0:
            return None
        running = Counter(self.running.values())
        keys = dict.fromkeys(self.waiting.values())
        for key in sorted(keys, key=lambda key: (running[key], self._last_start.get(key, 0))):
            if self._may_take(key, free, places, set(running)):
                request_id = next(n for n, owner in self.waiting.items() if owner == key)
                self.running[request_id] = self.waiting.pop(request_id)
                self._last_start[key] = next(self._starts)
                return request_id
        return None

    def leave(self, request_id: int) -> None:
        self.running.pop(request_id, None)
        self.waiting.pop(request_id, None)

    def _may_take(self, key: str, free: int, places: int, served: set[str]) -> bool:
        """Whether one of the free places may go to this key. `served` are those that have one."""
        most_kept = min(MOST_KEPT_PLACES, places // 2)
        if free > most_kept:
            return True
        unserved = {ADMIN, *self._named_keys()} - served - {key}
        if key in served:
            return free > min(most_kept, len(unserved))
        keeps_last_for_admin = most_kept > 1 and ADMIN in unserved
        return free > keeps_last_for_admin
