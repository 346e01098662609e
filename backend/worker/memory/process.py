"""This process's memory, as the console's monitor counts it."""

import ctypes
import os
import sys
import threading
import time

import mlx.core as mx

from .. import darwin

SAMPLE_SECONDS = 0.005
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_libc = ctypes.CDLL(None)


def footprint() -> int:
    if sys.platform == "darwin":
        return darwin.footprint(os.getpid()) or 0
    with open("/proc/self/statm", "rb", buffering=0) as figures:
        return int(figures.read().split()[1]) * PAGE_BYTES


def release() -> None:
    """Give freed memory back to the system. Only the generation thread may call this."""
    mx.synchronize()
    mx.clear_cache()
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


class PeakWatch:
    """The system keeps only a process's highest figure ever, so a thread takes that of one step."""

    def __init__(self) -> None:
        self.peak = 0
        self._watching = threading.Event()
        threading.Thread(target=self._sample, daemon=True).start()

    def start(self) -> None:
        self.peak = footprint()
        self._watching.set()

    def stop(self) -> None:
        if self._watching.is_set():
            self._watching.clear()
            self.peak = max(self.peak, footprint())

    def _sample(self) -> None:
        while self._watching.wait():
            time.sleep(SAMPLE_SECONDS)
            now = footprint()
            if self._watching.is_set() and now > self.peak:
                self.peak = now
