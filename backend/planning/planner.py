"""Turn a model's id and settings into a `Launch`."""

from ..catalog.catalog import Catalog
from ..catalog.fingerprints import Fingerprints
from ..engines.registry import Engines
from ..settings.schema import ModelSettings
from . import fit
from .copies import QuantizedCopies
from .launch import Launch


class LaunchPlanner:
    def __init__(
        self,
        catalog: Catalog,
        engines: Engines,
        copies: QuantizedCopies,
        fingerprints: Fingerprints,
    ) -> None:
        self.catalog = catalog
        self.engines = engines
        self.copies = copies
        self.fingerprints = fingerprints

    def plan(self, model_id: str, asked: ModelSettings) -> Launch:
        """Raises, naming the setting, if these settings cannot run."""
        model = self.catalog.usable(model_id, asked.kind)
        engine = self.engines.get(asked.engine)
        drafter = fit.check_model(asked, model, self.catalog)
        launch = Launch(
            model=model,
            fingerprint=self.fingerprints.of(model),
            engine=engine,
            asked=asked,
            settings=asked,
            notes={},
            weights=self.copies.path(model, asked) if asked.weight_bits else model.path,
            drafter=drafter,
            engine_code=engine.code_fingerprint(),
            corrections=engine.corrections,
        )
        return launch.without(fit.unsupported_defaults(asked, engine))
