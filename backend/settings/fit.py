"""Whether settings can run on a given model and engine, decided before any reload."""

from typing import Any

from ..catalog import drafters
from ..catalog.catalog import Catalog
from ..catalog.checkpoint import Model
from ..engines.registry import Engine
from ..errors import InvalidSetting, NotFound
from .options import as_text
from .schema import CORRECTIONS, ModelSettings

SPECULATION_NEEDS = {"lookup": CORRECTIONS, "dflash": "dflash", "mtp": "mtp"}
GENERATION_ONLY = ("kv_bits", "weight_bits", "speculation")


def check_model(settings: ModelSettings, model: Model, catalog: Catalog) -> Model | None:
    """Raise if the settings cannot run on this model. Returns the draft model, if any."""
    for name in GENERATION_ONLY:
        if model.kind == "embedding" and getattr(settings, name) != settings.off_value(name):
            raise InvalidSetting(f"{name} does not apply to an embedding model.", name)
    if settings.weight_bits and model.quantization:
        raise InvalidSetting(
            f"{model.id} is already quantized ({model.quantization}).", "weight_bits"
        )
    if settings.kv_bits and settings.kv_scheme == "uniform":
        _check_group_size(settings.kv_group_size, model)
    if not settings.uses_draft_model:
        return None
    try:
        drafter = catalog.by_id_or_path(settings.draft_model or "")
    except NotFound as error:
        raise InvalidSetting(
            f"There is no model '{settings.draft_model}'.", "draft_model"
        ) from error
    if problem := drafters.mismatch(model, drafter, settings.speculation):
        raise InvalidSetting(problem, "draft_model")
    return drafter


def _check_group_size(group_size: int, model: Model) -> None:
    hidden, heads = model.text_value("hidden_size"), model.text_value("num_attention_heads")
    head = model.text_value("head_dim") or (hidden and heads and hidden // heads)
    if head and head % group_size:
        raise InvalidSetting(
            f"kv_group_size must divide this model's head size, which is {head}.", "kv_group_size"
        )


def unsupported_defaults(settings: ModelSettings, engine: Engine) -> dict[str, str]:
    """The defaults that the engine cannot run, each with a note. Any other such value raises."""
    notes = {}
    for name, option in settings.options.items():
        value: Any = getattr(settings, name)
        needs = SPECULATION_NEEDS.get(value) if name == "speculation" else option.needs
        if not needs or needs in engine.features:
            continue
        if value == settings.off_value(name) or not settings.matters(name):
            continue
        if value != type(settings).model_fields[name].default:
            raise InvalidSetting(
                f"The engine {engine.name} cannot run {name}={as_text(value)}.", name
            )
        notes[name] = f"Switched off: the engine {engine.name} cannot run it."
    return notes


def lacking(engine: Engine) -> list[str]:
    """The settings that the engine cannot run, by name."""
    options = ModelSettings.options.items()
    needs = {name: option.needs for name, option in options if option.needs}
    needs |= {f"speculation={method}": need for method, need in SPECULATION_NEEDS.items()}
    return [name for name, need in needs.items() if need not in engine.features]


def switched_off(settings: ModelSettings, names: list[str]) -> ModelSettings:
    return settings.changed({name: settings.off_value(name) for name in names})
