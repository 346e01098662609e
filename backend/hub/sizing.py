"""What a model that is not on disk would take here, alone on this machine."""

from ..catalog.checkpoint import Model
from ..engines.registry import Engine
from ..planning import forecasts
from ..planning.launch import Launch
from ..settings.schema import BUILTIN_ENGINE, ModelSettings


def loaded_bytes(model: Model, settings: ModelSettings) -> int:
    return _launch(model, settings).estimate()


def widened_bytes(model: Model, settings: ModelSettings) -> int:
    """What float32 on a CPU adds to that."""
    narrow = settings.changed({"cpu_float32": False})
    return loaded_bytes(model, settings) - loaded_bytes(model, narrow)


def context_that_fits(model: Model, settings: ModelSettings, limit: int) -> int | None:
    """0 if the model does not fit. Only a model that generates has a forecast: others get their window."""
    if loaded_bytes(model, settings) > limit:
        return 0
    if model.generates:
        return forecasts.forecast_of(_launch(model, settings)).longest(limit)
    return model.context_length


def _launch(model: Model, settings: ModelSettings) -> Launch:
    return Launch(
        model=model,
        fingerprint="",
        engine=Engine(BUILTIN_ENGINE, "builtin"),
        asked=settings,
        settings=settings,
        notes={},
        weights=model.path,
        drafter=None,
        engine_code=None,
    )
