"""What a request's `model` names: a model's id, its last part or an alias, with or without `:profile`."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from ..catalog.checkpoint import Model
from ..errors import NotFound, ServerUnavailable
from ..supervisor.attached_worker import AttachedWorker
from ..supervisor.supervisor import Supervisor
from ..wire.messages import Message
from ..workspace import Workspace

# Ollama's clients add this to a name that has no tag.
OLLAMA_TAG = "latest"


@dataclass(frozen=True)
class Named:
    model: Model
    profile: str | None = None
    # The profile's reply defaults, as they were when the name was looked up.
    values: dict[str, Any] = field(default_factory=dict)


class Names:
    def __init__(self, workspace: Workspace, supervisor: Supervisor) -> None:
        self._catalog = workspace.catalog
        self._listings = workspace.engines.listings
        self._settings = workspace.settings
        self._supervisor = supervisor

    def served(self) -> dict[str, Model]:
        """Every name that can be listed. It reads the disk."""
        found = self._catalog.scan_with_servers()
        models = {m.id: m for m in found if not m.problem and not m.is_accessory}
        for run in self._supervisor.runs():
            if not run.is_attached:  # its server says whether it still has it
                models.setdefault(run.row.model, run.worker.launch.model)
        names = dict(models)
        for alias, model_id in self._settings.aliases().items():
            if model_id in models and "*" not in alias:
                names[alias] = models[model_id]
        for model in models.values():
            for profile in self._settings.of(model.id).profiles:
                names.setdefault(f"{model.id}:{profile}", model)
        return names

    async def resolve(self, name: str) -> Named:
        """An id wins, then an exact alias, then a profile, then an alias with a *, then a short name.

        A model that is loaded is given as it was loaded, and answers even if its folder has gone.
        """
        base, _, profile = name.rpartition(":")
        base_id = self._id_of(base)
        profiles = self._settings.of(base_id).profiles
        server = self._catalog.server_of(name)
        if server and profile not in profiles and not self._is_known(name):
            await self._listings.fresh(server)  # it may have just got that model
        is_whole_name = self._is_known(name)
        if base and profile in profiles and not is_whole_name:
            return Named(await self._model(base_id), profile, profiles[profile])
        model_id = self._id_of(name)
        is_tagged = profile == OLLAMA_TAG and not (is_whole_name or base.endswith(f":{OLLAMA_TAG}"))
        if base and is_tagged and (model_id == name or self._is_known(base)):
            return await self.resolve(base)
        try:
            return Named(await self._model(model_id))
        except NotFound as error:
            if self._id_of(name) != model_id:  # the search has found new folders
                return await self.resolve(name)
            aliases = list(self._settings.aliases())
            namesakes = self._ending_in(name) or self._ending_in(base)
            if len(namesakes) > 1:
                error.message = Message(
                    "Several models have the name '{name}'. Give one of: {models}.",
                    name=namesakes[0].rpartition("/")[2],
                    models=namesakes,
                )
            elif base and self._is_id(base_id):
                error.message = Message(
                    "{model} has no profile '{profile}'. Its profiles: {profiles}.",
                    model=base_id,
                    profile=profile[:60],
                    profiles=list(profiles) or Message("none"),
                )
            elif aliases:
                error.message = Message(
                    "{problem} Aliases: {aliases}.", problem=error.message, aliases=aliases
                )
            raise

    def _is_id(self, name: str) -> bool:
        return name in self._catalog.models or self._loaded(name) is not None

    def _is_known(self, name: str) -> bool:
        return self._is_id(name) or name in self._settings.aliases()

    def _id_of(self, name: str) -> str:
        if self._is_id(name):
            return name
        namesakes = self._ending_in(name)
        only_one = namesakes[0] if len(namesakes) == 1 else None
        return self._settings.resolve_alias(name) or only_one or name

    def _ending_in(self, name: str) -> list[str]:
        """The ids with this after their organisation. One that cannot be served counts only alone."""
        if not name or "/" in name:
            return []
        models = [one for one in self._catalog.models.values() if one.id.endswith(f"/{name}")]
        return [one.id for one in models if not one.problem] or [one.id for one in models]

    def _loaded(self, model_id: str) -> Model | None:
        slot = self._supervisor.slots.get(model_id)
        if slot and slot.run and slot.state == "ready" and not slot.run.is_attached:
            return slot.run.worker.launch.model
        return None

    async def _attached_model(self, model_id: str, server: str) -> Model:
        """It waits on the event loop, so that a server that hangs takes no thread from others."""
        slot = self._supervisor.slots.get(model_id)
        worker = slot.run.worker if slot and slot.run else None
        if isinstance(worker, AttachedWorker) and worker.is_serving:
            await worker.look_again()
            if worker.is_serving:
                return worker.launch.model
        await self._listings.fresh(server)
        model = await asyncio.to_thread(self._catalog.get, model_id)
        if model.problem:
            raise ServerUnavailable(model.problem, "model")
        return model

    async def _model(self, model_id: str) -> Model:
        server = self._catalog.server_of(model_id)
        if server:
            return await self._attached_model(model_id, server)
        loaded, known = self._loaded(model_id), self._catalog.models.get(model_id)
        if loaded:
            return loaded
        if known and not known.problem:
            return known
        if known:  # its download may have ended since
            await asyncio.to_thread(self._catalog.scan_if_stale)
        return await asyncio.to_thread(self._catalog.get, model_id)
