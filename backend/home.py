"""The folder that holds everything that the console stores."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from .errors import BadRequest, Conflict
from .messages import Message

PROJECT = Path(__file__).resolve().parent.parent


class Home:
    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().absolute()
        self.database = self.root / "console.db"
        self.cache = self.root / "cache"
        self.engines = self.root / "engines"
        self.logs = self.root / "logs"
        self.models = self.root / "models"
        self.quantized = self.root / "quantized"
        self.native = self.root / "native"
        self.trials = self.root / "trials"
        self.console_lock = self.root / "console.lock"

    def create(self) -> "Home":
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            self.root.chmod(0o700)
            for folder in (self.engines, self.logs, self.models, self.quantized, self.native):
                folder.mkdir(exist_ok=True)
        except OSError as error:
            raise BadRequest(
                Message(
                    "{root} cannot be the home folder: {cause}.",
                    root=self.root,
                    cause=error.strerror,
                )
            ) from error
        return self

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Only one console may serve from a home. The lock dies with its process."""
        with self.console_lock.open("a+") as lock:
            if not try_lock(lock):
                raise Conflict(
                    Message(
                        "Another console (process {pid}) is already running on {root}; stop "
                        "it, or choose another --home.",
                        pid=self.console_pid(),
                        root=self.root,
                    )
                )
            lock.truncate(0)
            lock.write(str(os.getpid()))
            lock.flush()
            yield

    def console_pid(self) -> int | None:
        if not is_locked(self.console_lock):
            return None
        return int(self.console_lock.read_text() or 0) or None


def try_lock(file: IO[str], mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_locked(path: Path) -> bool:
    """Whether some process holds the file exclusively."""
    try:
        with path.open() as file:
            return not try_lock(file, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False
