"""Find models in the folders where people keep them, and on the servers that they have attached."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from huggingface_hub import constants as hub_constants

from ..attached.listing import Listing
from ..attached.listings import Listings
from ..errors import BadRequest, InvalidSetting, NotFound, ServerUnavailable
from ..portable.whisper_files import NPZ_WEIGHTS
from ..process import macos
from ..settings.saved import DEFAULTS
from ..settings.schema import ModelSettings
from ..wire.messages import Message
from .attached_model import AttachedModel
from .checkpoint import Model, inspect

DOWNLOADED = Message("Downloaded here")
HUB_CACHE = Message("Hugging Face cache")
STALE_SECONDS = 5
LISTED_IN_ERRORS = 50
WEIGHTS_SUFFIXES = (".safetensors", ".gguf", NPZ_WEIGHTS, ".incomplete", ".part")
MODEL_FILE_SUFFIXES = (*WEIGHTS_SUFFIXES, "config.json")


class Catalog:
    def __init__(
        self,
        model_dirs: list[Path],
        downloads: Path,
        settings_of: Callable[[str], ModelSettings] = lambda model_id: DEFAULTS,
        listings: Listings | None = None,
    ) -> None:
        """A slow server is waited for only by `usable`, and only for a model that it has not listed."""
        self._listings = listings
        self._settings_of = settings_of
        for folder in model_dirs:
            if not (os.path.isdir(folder.expanduser()) or _denial(folder.expanduser())):
                raise BadRequest(Message("--model-dir {folder} is not a folder.", folder=folder))
        self.model_dirs = [folder.expanduser().absolute() for folder in model_dirs]
        self.folders = [(folder, str(folder)) for folder in self.model_dirs] + [
            (downloads, DOWNLOADED),
            (Path(hub_constants.HF_HUB_CACHE), HUB_CACHE),
            (Path.home() / ".lmstudio/models", "LM Studio"),
            (Path.home() / ".cache/lm-studio/models", "LM Studio"),
            (Path.home() / ".omlx/models", "oMLX"),
        ]
        self._on_disk: dict[str, Model] = {}
        # All models, after the two things that they were joined from.
        self._joined: tuple[object, object, dict[str, Model]] = (None, None, {})
        # Why folders that are searched cannot be read.
        self.problems: list[Message] = []
        self._scanning = threading.RLock()
        self.scan()

    @property
    def models(self) -> dict[str, Model]:
        """Those on disk come first, and keep their ids."""
        on_disk = self._on_disk
        if self._listings is None:
            return on_disk
        listings = self._listings.latest
        joined = self._joined
        if joined[0] is not on_disk or joined[1] is not listings:
            models = dict(on_disk)
            for model in self._attached_in(listings):
                models.setdefault(model.id, model)
            joined = self._joined = (on_disk, listings, models)
        return joined[2]

    def _attached_in(self, listings: dict[str, Listing]) -> Iterator[Model]:
        for name, listing in listings.items():
            for offer in sorted(listing.offers.values(), key=lambda offer: offer.id.lower()):
                model = AttachedModel.of(name, offer, listing.problem)
                yield model.under(self._settings_of(model.id))

    def server_of(self, model_id: str) -> str | None:
        """The attached server that this id belongs to, whether or not it lists the model."""
        name, slash, _ = model_id.partition("/")
        if self._listings is None or not slash or model_id in self._on_disk:
            return None
        return name if name in self._listings.servers() else None

    def scan_with_servers(self) -> list[Model]:
        """For a client that lists the models once, and so should have a server's newest."""
        if self._listings:
            self._listings.catch_up()
        return self.scan()

    def scan(self) -> list[Model]:
        if self._listings:
            self._listings.servers()
        with self._scanning:  # or an older scan could end after a newer one
            return self._scan()

    def _scan(self) -> list[Model]:
        """Of two models with one id, the first usable one keeps it; the other gets a suffix."""
        found: dict[str, Model] = {}
        problems = [problem for folder, _ in self.folders if (problem := _denial(folder))]
        for problem in set(problems) - set(self.problems):
            logging.warning("%s", problem)
        self.problems = problems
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
        found = {name: model.under(self._settings_of(name)) for name, model in found.items()}
        self._on_disk = dict(sorted(found.items(), key=lambda item: item[0].lower()))
        self._scanned_at = time.monotonic()
        return list(self.models.values())

    def scan_if_stale(self) -> list[Model]:
        if self._listings:
            self._listings.ask_all()
        with self._scanning:
            if time.monotonic() - self._scanned_at > STALE_SECONDS:
                return self.scan()
        return list(self.models.values())

    def find(self, model_id: str) -> Model | None:
        """A folder that has just come or gone is noticed at once. A mistyped name costs no scan."""
        if self.server_of(model_id) and not self._has_folder(model_id):
            return self.models.get(model_id)
        listed = self.models.get(model_id)
        if listed is None:
            has_changed = self._has_folder(model_id)
        else:
            has_changed = not listed.problem and not os.path.exists(listed.path)
        if has_changed:
            self.scan()
        elif listed is None:
            self.scan_if_stale()
        return self.models.get(model_id)

    def is_on_disk(self, model_id: str) -> bool:
        """False too for a link whose target has gone, and for a folder that has lost its weights.

        An attached server's model counts for as long as the server lists it.
        """
        model = self.find(model_id)
        if model is None:
            return bool(self.problems)  # it may be in that folder
        if model.is_attached:
            return True
        return bool(_denial(model.path)) or any(
            child.name.endswith(WEIGHTS_SUFFIXES) and os.path.exists(child)
            for child in _children(model.path)
        )

    def _has_folder(self, model_id: str) -> bool:
        steps = model_id.split("/")
        # A Mac's disk ignores letter case, and would find a folder for the wrong spelling.
        if model_id.casefold() in map(str.casefold, self.models):
            return False
        if len(steps) > 2 or any(
            not step or step.startswith(".") or "\0" in step for step in steps
        ):
            return False
        for folder, _ in self.folders:
            if os.path.isdir(folder / f"models--{'--'.join(steps)}") or _is_model(
                folder / model_id
            ):
                return True
            if folder.name == model_id and os.path.isfile(folder / "config.json"):
                return True
        return False

    def get(self, model_id: str) -> Model:
        model = self.find(model_id)
        if model is None:
            self._check_server_of(model_id)
            known = [one.id for one in self.models.values() if not one.problem]
            if len(known) > LISTED_IN_ERRORS:
                more = Message("{count:,} more", count=len(known) - LISTED_IN_ERRORS)
                known = [*known[:LISTED_IN_ERRORS], more]
            message = Message(
                "There is no model '{model}'. Known models: {known}.",
                model=model_id[:200],
                known=known or Message("none"),
            )
            if self.problems:
                message = Message(
                    "{unknown} A folder of models cannot be read: the Models page says why.",
                    unknown=message,
                )
            raise NotFound(message, "model", "model_not_found")
        return model

    def _check_server_of(self, model_id: str) -> None:
        server = self.server_of(model_id)
        listing = self._listings.latest.get(server) if self._listings and server else None
        if listing and listing.problem:
            raise ServerUnavailable(listing.problem, "model")

    def usable(self, model_id: str, settings: ModelSettings | None = None) -> Model:
        """The model as it is on disk now, if it is whole, and can be served with these settings."""
        server = self.server_of(model_id)
        if self._listings and server and model_id in self.models:
            self._listings.catch_up(server)
        elif self._listings and server:
            self._listings.ask(server).result()
        listed = self.get(model_id)
        if isinstance(listed, AttachedModel):
            if listed.problem:
                raise ServerUnavailable(listed.problem, "model")
            return AttachedModel.of(listed.source, listed.offer).under(settings or DEFAULTS)
        model = inspect(listed.id, listed.path, listed.source)
        if settings:
            model = model.under(settings)
        if model.problem and settings and settings.kind and model.kind:
            raise InvalidSetting(model.problem, "kind")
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
        if model.kind == "adapter":
            raise BadRequest(
                Message(
                    "{model} is a LoRA adapter. Choose it as another model's adapter.",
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


def _denial(folder: Path) -> Message | None:
    """Only trying tells: macOS denies a folder that its permissions allow."""
    try:
        next(folder.iterdir(), None)
    except PermissionError as error:
        problem = Message("{folder} cannot be read: {cause}.", folder=folder, cause=error.strerror)
        if macos.ON_MACOS:
            return Message("{problem} {remedy}", problem=problem, remedy=macos.folder_remedy())
        return problem
    except OSError:
        pass
    return None


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError:
        return []


def _is_model(path: Path) -> bool:
    """Also what was meant to be one, so that it is listed with its reason."""
    if os.path.islink(path) and not os.path.exists(path):
        return True
    if _denial(path):
        return True
    return any(child.name.endswith(MODEL_FILE_SUFFIXES) for child in _children(path))


def _find(folder: Path) -> Iterator[tuple[str, Path]]:
    if os.path.isfile(folder / "config.json"):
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
