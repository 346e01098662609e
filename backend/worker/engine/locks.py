"""Share a lock between long work and short."""

import threading
import time

# Python's locks have no queue: a thread that takes one back at once would never lose it.
HANDOVER_SECONDS = 0.001


def hand_over(lock: threading.Lock) -> None:
    """Let a waiting thread have the lock, and return with it held again."""
    lock.release()
    time.sleep(HANDOVER_SECONDS)
    lock.acquire()
