"""Open and migrate the database."""

import contextlib
import fcntl
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sqlalchemy import QueuePool, event
from sqlalchemy.exc import OperationalError
from sqlmodel import Session, create_engine

from ..errors import Conflict, ConsoleError, StoreUnavailable
from ..home import PROJECT
from ..messages import Message

MIGRATIONS = PROJECT / "migrations"
BUSY_SECONDS = 2


class Database:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.engine = create_engine(
            "sqlite://",
            creator=lambda: sqlite3.connect(path, timeout=BUSY_SECONDS, check_same_thread=False),
            poolclass=QueuePool,
            pool_size=4,
            max_overflow=32,
        )
        event.listen(self.engine, "connect", _configure)
        event.listen(self.engine, "begin", _begin)
        with path.with_suffix(".migrating").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # a command may start beside a console
            self._migrate()

    def session(self) -> Session:
        return Session(self.engine, expire_on_commit=False)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Session]:
        """One transaction. It takes the write lock first, since a reader cannot wait for it."""
        try:
            engine = self.engine.execution_options(writing=True)
            with Session(engine, expire_on_commit=False) as session, session.begin():
                yield session
        except OperationalError as error:
            raise StoreUnavailable(
                Message("The database cannot be written: {cause}.", cause=error.orig)
            ) from error

    def _migrate(self) -> None:
        known = [path.name.partition("_")[0] for path in sorted(MIGRATIONS.glob("versions/*.py"))]
        version = self._stored_version()
        if version == known[-1]:
            return
        if version is not None and version not in known:
            raise Conflict(
                Message(
                    "{path} was written by a newer mlx-console (format {version}; this one knows "
                    "up to {known}), and is left untouched. Upgrade, or use another --home.",
                    path=self.path,
                    version=version,
                    known=known[-1],
                )
            )
        # Imported only now: it is large, and rarely needed.
        from alembic import command
        from alembic.config import Config

        config = Config()
        config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        with self.writing() as session:
            config.attributes["connection"] = session.connection()
            command.upgrade(config, "head")

    def _stored_version(self) -> str | None:
        if not self.path.exists():
            return None
        try:
            with contextlib.closing(
                sqlite3.connect(f"{self.path.as_uri()}?mode=ro", uri=True)
            ) as db:
                if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                    return None
                return str(db.execute("SELECT version_num FROM alembic_version").fetchone()[0])
        except sqlite3.Error as error:
            raise ConsoleError(
                Message(
                    "{path} cannot be read as a console's database ({error}), and is left "
                    "untouched. Move it away, or use another --home.",
                    path=self.path,
                    error=error,
                )
            ) from error


def _configure(connection: sqlite3.Connection, _: Any) -> None:
    connection.isolation_level = None  # `_begin` starts transactions, so that they cover DDL
    if not connection.execute("PRAGMA page_count").fetchone()[0]:
        connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA cache_size = -500")  # kB, for each connection
    connection.execute("PRAGMA synchronous = NORMAL")
    connection.execute("PRAGMA journal_size_limit = 4000000")


def _begin(connection: Any) -> None:
    writing = connection.get_execution_options().get("writing")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writing else "BEGIN")
