"""Find models in the folders where people keep them."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from huggingface_hub import constants as hub_constants

from ..errors import BadRequest, NotFound
from ..messages import Message
from .checkpoint import Kind, Model, inspect

DOWNLOADED = Message("Downloaded here")
HUB_CACHE = Message("Hugging Face cache")
STALE_SECONDS = 5
MODEL_FILE_SUFFIXES = (".safetensors", ".gguf", ".incomplete", ".part", "config.json")


class Catalog:
    def __init__(
        self,
        model_dirs: list[Path],
        downloads: Path,
        kind_of: Callable[[str], Kind | None] = lambda model_id: None,
    ) -> None:
        """`kind_of` gives the kind that a model's settings name."""
        self._kind_of = kind_of
        for folder in model_dirs:
            if not folder.expanduser().is_dir():
                raise BadRequest(Message("--model-dir {folder} is not a folder.", folder=folder))
        self.model_dirs = [folder.expanduser().absolute() for folder in model_dirs]
        self.folders = [(folder, str(folder)) for folder in self.model_dirs] + [
            (downloads, DOWNLOADED),
            (Path(hub_constants.HF_HUB_CACHE), HUB_CACHE),
            (Path.home() / ".lmstudio/models", "LM Studio"),
            (Path.home() / ".cache/lm-studio/models", "LM Studio"),
            (Path.home() / ".omlx/models", "oMLX"),
        ]
        self.models: dict[str, Model] = {}
        self.scan()

    def scan(self) -> list[Model]:
        """Of two models with one id, the first usable one keeps it; the other gets a suffix."""
        found: dict[str, Model] = {}
        for folder, source in self.folders:
            for model_id, path in _find(folder):
                model = inspect(model_id, path, source)
                other = found.get(model_id)
                if other:
                    if os.path.realpath(other.path) == os.path.realpath(path):
                        continue
                    if other.problem and not model.problem:
                        found[model_id], model = model, other
                    model = inspect(f"{model_id} ({model.source})", model.path, model.source)
                found[model.id] = model
        found = {name: model.as_kind(self._kind_of(name)) for name, model in found.items()}
        self.models = dict(sorted(found.items(), key=lambda item: item[0].lower()))
        self._scanned_at = time.monotonic()
        return list(self.models.values())

    def scan_if_stale(self) -> list[Model]:
        if time.monotonic() - self._scanned_at > STALE_SECONDS:
            return self.scan()
        return list(self.models.values())

    def get(self, model_id: str) -> Model:
        if model_id not in self.models:
            self.scan()
        if model_id not in self.models:
            known = [model.id for model in self.models.values() if not model.problem]
            raise NotFound(
                Message(
                    "There is no model '{model}'. Known models: {known}.",
                    model=model_id[:200],
                    known=known or Message("none"),
                ),
                "model",
                "model_not_found",
            )
        return self.models[model_id]

    def usable(self, model_id: str, kind: Kind | None = None) -> Model:
        """The model as it is on disk now, if it can be served."""
        listed = self.get(model_id)
        model = inspect(listed.id, listed.path, listed.source).as_kind(kind)
        if model.problem:
            raise BadRequest(
                Message(
                    "{model} cannot be loaded. {problem}", model=model_id, problem=model.problem
                ),
                "model",
            )
        if model.kind == "drafter":
            raise BadRequest(
                Message(
                    "{model} is a draft model. Choose it as another model's draft_model.",
                    model=model_id,
                ),
                "model",
            )
        return model

    def by_id_or_path(self, name: str) -> Model:
        path = Path(os.path.expanduser(name))
        if path.is_absolute():
            return inspect(name, path, "path")
        return self.get(name)


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError:
        return []


def _is_model(path: Path) -> bool:
    """Also what was meant to be one, so that it is listed with its reason."""
    if os.path.islink(path) and not os.path.exists(path):
        return True
    if os.path.isdir(path) and not os.access(path, os.R_OK | os.X_OK):
        return True
    return any(child.name.endswith(MODEL_FILE_SUFFIXES) for child in _children(path))


def _find(folder: Path) -> Iterator[tuple[str, Path]]:
    if (folder / "config.json").is_file():
        yield _text(folder.name), folder
        return
    for child in _children(folder):
        if child.name.startswith("models--"):
            yield _text(child.name.removeprefix("models--").replace("--", "/")), _snapshot(child)
        elif _is_model(child):
            yield _text(child.name), child
        else:
            for inner in filter(_is_model, _children(child)):
                yield _text(f"{child.name}/{inner.name}"), inner


def _text(name: str) -> str:
    """A file name need not be valid UTF-8, and an id must."""
    return os.fsencode(name).decode(errors="replace")


def _snapshot(repository: Path) -> Path:
    snapshots = repository / "snapshots"
    try:
        main = snapshots / (repository / "refs/main").read_text().strip()
        if main.is_dir():
            return main
    except (OSError, ValueError):
        pass
    return max(filter(Path.is_dir, _children(snapshots)), key=os.path.getmtime, default=snapshots)
