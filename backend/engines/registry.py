"""Each engine is a folder in the home with an `engine.json`, so any process can read them."""

import fcntl
import hashlib
import importlib.metadata
import json
import re
import shutil
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Literal

from ..errors import BadRequest, Conflict, InvalidSetting, NotFound
from ..home import try_lock
from ..settings.schema import BUILTIN_ENGINE, CORRECTIONS
from ..worker.hooks import PINNED_VERSION
from ..worker.probe import MARKERS

RECORD = "engine.json"
NAME = re.compile(r"[A-Za-z0-9][\w.+-]{0,63}", re.ASCII)


@dataclass(frozen=True)
class Engine:
    name: str
    kind: Literal["builtin", "release", "python", "command"]
    python: str = ""
    command: list[str] = field(default_factory=list)
    packages: dict[str, str] = field(default_factory=dict)
    found: list[str] = field(default_factory=list)
    # The folders of mlx-vlm and mlx, in an environment of the user's.
    code: list[str] = field(default_factory=list)
    # Where a command was registered, which its relative paths start from.
    folder: str = ""

    def code_fingerprint(self) -> str | None:
        if not self.code:
            return None
        files = [
            f for folder in self.code for kind in ("*.py", "*.so") for f in Path(folder).rglob(kind)
        ]
        changed = sorted((str(file), file.stat().st_mtime_ns) for file in files if file.exists())
        return hashlib.sha256(repr(changed).encode()).hexdigest()[:16]

    @property
    def version(self) -> str | None:
        return self.packages.get("mlx-vlm")

    @property
    def features(self) -> list[str]:
        return [*self.found, CORRECTIONS] if self.version == PINNED_VERSION else self.found


class Engines:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.builtin = Engine(
            BUILTIN_ENGINE,
            "builtin",
            sys.executable,
            packages={name: importlib.metadata.version(name) for name in ("mlx-vlm", "mlx")},
            found=[marker.strip('"') for marker in MARKERS],
        )

    def all(self) -> list[Engine]:
        records = sorted(
            self.folder.glob(f"*/{RECORD}"), key=lambda path: _natural(path.parent.name)
        )
        return [self.builtin, *(Engine(**json.loads(record.read_text())) for record in records)]

    def get(self, name: str) -> Engine:
        """The built-in engine also answers to its version."""
        engines = {self.builtin.version: self.builtin} | {
            engine.name: engine for engine in self.all()
        }
        if name not in engines:
            raise InvalidSetting(
                f"There is no engine '{name}'. Installed: {', '.join(e.name for e in self.all())}. "
                "Add one on the Engines page, or with `mlx-console engine add`.",
                "engine",
            )
        return engines[name]

    def check_new_name(self, name: str) -> None:
        if not NAME.fullmatch(name):
            raise BadRequest(
                f"'{name}' cannot name an engine: use letters, digits, '.', '_' and '-'."
            )
        if name in (engine.name for engine in self.all()):
            raise Conflict(f"There is already an engine named {name}.")

    def register(self, engine: Engine) -> Engine:
        folder = self.folder / engine.name
        folder.mkdir(exist_ok=True)
        partial = folder / f"{RECORD}.partial"
        partial.write_text(json.dumps(asdict(engine), indent=1))
        partial.rename(folder / RECORD)
        return engine

    def hold(self, engine: Engine) -> IO[str] | None:
        """While the returned file is open, no process can remove the engine."""
        if engine.kind == "builtin":
            return None
        record = (self.folder / engine.name / RECORD).open()
        fcntl.flock(record, fcntl.LOCK_SH)
        return record

    def remove(self, name: str, chosen_by: list[str]) -> None:
        if name == BUILTIN_ENGINE:
            raise Conflict("The built-in engine cannot be removed.")
        if name not in (engine.name for engine in self.all()):
            raise NotFound(f"There is no engine '{name}'.")
        if chosen_by:
            raise Conflict(
                f"The engine {name} is in use: it is the engine setting of {', '.join(chosen_by)}."
            )
        with (self.folder / name / RECORD).open() as record:
            if not try_lock(record):
                raise Conflict(f"The engine {name} is in use by a loaded model or a trial.")
            Path(record.name).unlink()
        shutil.rmtree(self.folder / name)


def _natural(name: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
