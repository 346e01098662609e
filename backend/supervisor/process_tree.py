"""The processes that a command engine has started."""

import asyncio
import time

from ..planning import memory

FRESH_SECONDS = 0.2


class ProcessTree:
    """Listing the machine's processes is too slow for the event loop, so a thread does it."""

    def __init__(self, root_pid: int) -> None:
        self._root_pid = root_pid
        self._pids: list[int] = []
        self._listed_at = 0.0
        self._listing = asyncio.create_task(self.refresh())

    def pids(self) -> list[int]:
        """As last listed. Asking has them listed again."""
        if self._listing.done() and time.monotonic() - self._listed_at > FRESH_SECONDS:
            self._listing = asyncio.create_task(self.refresh())
        return self._pids

    async def refresh(self) -> None:
        began = time.monotonic()
        pids = await asyncio.to_thread(memory.descendants, self._root_pid)
        if began > self._listed_at:
            self._pids, self._listed_at = pids, began
