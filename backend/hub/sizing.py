"""What a model that is not on disk would take here, alone and with the default settings."""

from ..catalog.checkpoint import Model
from ..engines.registry import Engine
from ..planning import forecasts
from ..planning.launch import Launch
from ..settings.saved import DEFAULTS
from ..settings.schema import BUILTIN_ENGINE


def loaded_bytes(model: Model) -> int:
    return _launch(model).estimate()


def context_that_fits(model: Model, limit: int) -> int | None:
    """0 if the model does not fit. Only a model that generates has a forecast: others get their window."""
    if loaded_bytes(model) > limit:
        return 0
    if model.generates:
        return forecasts.forecast_of(_launch(model)).longest(limit)
    return model.context_length


def _launch(model: Model) -> Launch:
    return Launch(
        model=model,
        fingerprint="",
        engine=Engine(BUILTIN_ENGINE, "builtin"),
        asked=DEFAULTS,
        settings=DEFAULTS,
        notes={},
        weights=model.path,
        drafter=None,
        engine_code=None,
    )
