"""Keeps the database, the logs and the SSD cache within their bounds."""

import asyncio
import contextlib
import time

from sqlalchemy import Connection

from .cache.disk import DiskCache
from .processes import tail
from .store import upkeep
from .store.writer import Writer
from .supervisor.supervisor import Supervisor
from .units import MB
from .workspace import Workspace

INTERVAL_SECONDS = 60
MAX_LOG_BYTES = 4 * MB


class Housekeeping:
    def __init__(
        self, workspace: Workspace, writer: Writer, cache: DiskCache, supervisor: Supervisor
    ) -> None:
        self._workspace = workspace
        self._writer = writer
        self._cache = cache
        self._supervisor = supervisor
        self.wake = asyncio.Event()

    async def run(self) -> None:
        while True:
            self.wake.clear()
            self._writer.submit(self._prune, key="prune")
            await asyncio.to_thread(self._tidy_files)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(INTERVAL_SECONDS):
                    await self.wake.wait()

    def _prune(self, db: Connection) -> None:
        settings = self._workspace.settings.console
        if upkeep.prune(db, settings.retention_days, settings.retention_mb * MB):
            self._writer.submit(lambda db: self._prune(db), key="prune")

    def _tidy_files(self) -> None:
        settings = self._workspace.settings.console
        self._cache.trim(settings.cache_limits())
        open_logs = {run.worker.log for run in self._supervisor.runs()}
        oldest = time.time() - settings.retention_days * 86400
        for log in self._workspace.home.logs.glob("run-*.log"):
            with contextlib.suppress(OSError):
                status = log.stat()
                if status.st_mtime < oldest and log not in open_logs:
                    log.unlink()
                elif status.st_size > MAX_LOG_BYTES:
                    log.write_text(tail(log, MAX_LOG_BYTES // 4))  # the worker appends
