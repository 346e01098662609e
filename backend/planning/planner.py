"""Turn a model's id and settings into a `Launch`."""

import hashlib
from dataclasses import dataclass, field, replace

from ..catalog.adapters import Adapter
from ..catalog.catalog import Catalog
from ..catalog.checkpoint import Model
from ..catalog.fingerprints import Fingerprints
from ..common.jobs import Progress
from ..engines.registry import Engines
from ..machines import seats
from ..machines.registry import Machines
from ..settings.schema import ModelSettings
from . import adapters, fit
from .copies import QuantizedCopies
from .launch import Launch
from .split import Splitter


@dataclass
class LaunchPlanner:
    catalog: Catalog
    engines: Engines
    copies: QuantizedCopies
    fingerprints: Fingerprints
    machines: Machines
    _splitter: Splitter = field(default_factory=Splitter, init=False)

    def plan(self, model_id: str, asked: ModelSettings) -> Launch:
        """Raises, naming the setting, if these settings cannot run."""
        model = self.catalog.usable(model_id, asked)
        if model.is_attached:
            return self._plan_attached(model, asked)
        engine = self.engines.tried(self.engines.get(asked.engine))
        fit.check_runs_local_models(engine)
        drafter = fit.check_model(asked, model, self.catalog)
        fingerprint = self.fingerprints.of(model)
        adapter = adapters.chosen(asked, model, fingerprint, self.catalog)
        launch = Launch(
            model=model,
            fingerprint=_joined(fingerprint, adapter) if adapter else fingerprint,
            engine=engine,
            asked=asked,
            settings=asked,
            notes=adapters.notes_on(adapter, model),
            weights=self.copies.path(model, asked) if asked.weight_bits else model.path,
            drafter=drafter,
            engine_code=engine.code_fingerprint(),
            adapter=adapter,
        )
        if asked.machines:
            return self._splitter.across(launch, tuple(map(self.machines.get, asked.machines)))
        return launch.without(fit.unsupported_defaults(asked, engine, launch.features))

    def _plan_attached(self, model: Model, asked: ModelSettings) -> Launch:
        fit.check_attached(asked, model.id, model.source)
        engine = self.engines.tried(self.engines.get(model.source))
        ours = [name for name in asked.options if name not in fit.FOR_ATTACHED]
        switched_off = {name: asked.off_value(name) for name in ours}
        return Launch(
            model=model,
            fingerprint=self.fingerprints.of(model),
            engine=engine,
            asked=asked,
            settings=asked.changed(switched_off | {"engine": engine.name}),
            notes={},
            weights=model.path,
            drafter=None,
            engine_code=None,
        )

    async def seated(self, launch: Launch, progress: Progress) -> Launch:
        """A group's launch, once its machines have been checked and have the weights."""
        ready = await seats.prepare(self.machines, launch.machines, launch.weights, progress)
        return replace(launch, seats=ready)


def _joined(fingerprint: str, adapter: Adapter) -> str:
    digest = hashlib.sha256(f"{fingerprint} {adapter.fingerprint}".encode())
    return digest.hexdigest()[: len(fingerprint)]
