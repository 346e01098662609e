"""Whether settings can run on a given model and engine, decided before any reload."""

from typing import Any

from ..catalog.catalog import Catalog
from ..catalog.checkpoint import Model
from ..catalog.engine_support import RERANKER_TYPES
from ..engines.registry import LOOKUP, Engine
from ..errors import InvalidSetting, NotFound
from ..settings.options import as_text
from ..settings.saved import DEFAULTS
from ..settings.schema import ModelSettings
from ..wire.messages import Message
from . import drafters, speech

# Each method, with the feature that an engine must have for it.
SPECULATION_NEEDS = {"lookup": LOOKUP, "dflash": "dflash", "mtp": "mtp"}
GENERATION_ONLY = ("kv_bits", "weight_bits", "adapter", "speculation")
# The settings that the console itself applies, and that so mean something for an attached server.
FOR_ATTACHED = (*ModelSettings.reply_defaults(), "aliases", "profiles", "kind", "context_length")


def check_attached(settings: ModelSettings, model_id: str, server_name: str) -> None:
    for name in settings.differences(DEFAULTS):
        if name not in FOR_ATTACHED:
            raise InvalidSetting(
                Message(
                    "{name} cannot be set for {model}: the server {server} runs it with options "
                    "of its own.",
                    name=name,
                    model=model_id,
                    server=server_name,
                ),
                name,
            )


def check_runs_local_models(engine: Engine) -> None:
    if engine.is_attached:
        raise InvalidSetting(
            Message(
                "{name} is an attached server, which runs only its own models. Ask for one of "
                "those as the model {name}/ID.",
                name=engine.name,
            ),
            "engine",
        )


def check_model(settings: ModelSettings, model: Model, catalog: Catalog) -> Model | None:
    """Raise if the settings cannot run on this model. Returns the draft model, if any."""
    speech.check(settings, model)
    if settings.kind == "vision" and not any("vision" in key for key in model.config):
        raise InvalidSetting(
            Message("{model} has no vision tower in its config.json.", model=model.id), "kind"
        )
    if settings.kind == "reranker" and model.config.get("model_type") not in RERANKER_TYPES:
        raise InvalidSetting(
            Message(
                "The engine reranks only with these architectures: {types}.", types=RERANKER_TYPES
            ),
            "kind",
        )
    if settings.pooling and model.kind != "embedding":
        raise InvalidSetting(Message("pooling applies only to an embedding model."), "pooling")
    for name in GENERATION_ONLY:
        if not model.generates and getattr(settings, name) != settings.off_value(name):
            raise InvalidSetting(
                Message("{name} does not apply to an embedding model or a reranker.", name=name),
                name,
            )
    if settings.weight_bits and model.quantization:
        raise InvalidSetting(
            Message(
                "{model} is already quantized ({quantization}).",
                model=model.id,
                quantization=model.quantization,
            ),
            "weight_bits",
        )
    if settings.kv_bits and model.text_value("kv_lora_rank"):
        raise InvalidSetting(
            Message(
                "The engine cannot quantize the KV cache of {model}, whose attention is latent "
                "(MLA). That cache is compressed already.",
                model=model.id,
            ),
            "kv_bits",
        )
    if settings.kv_bits and settings.kv_scheme == "uniform":
        _check_group_size(settings.kv_group_size, model)
    if not settings.uses_draft_model:
        return None
    try:
        drafter = catalog.by_id_or_path(settings.draft_model or "")
    except NotFound as error:
        raise InvalidSetting(
            Message("There is no model '{draft_model}'.", draft_model=settings.draft_model),
            "draft_model",
        ) from error
    problem = drafters.mismatch(model, drafter, settings.speculation)
    if problem:
        raise InvalidSetting(problem, "draft_model")
    return drafter


def _check_group_size(group_size: int, model: Model) -> None:
    hidden, heads = model.text_value("hidden_size"), model.text_value("num_attention_heads")
    head = model.text_value("head_dim")
    if not head and hidden and heads:
        head = hidden // heads
    if head and head % group_size:
        raise InvalidSetting(
            Message(
                "kv_group_size must divide this model's head size, which is {head}.", head=head
            ),
            "kv_group_size",
        )


def unsupported_defaults(
    settings: ModelSettings, engine: Engine, features: list[str]
) -> dict[str, Message]:
    """The defaults that need other features, each with a note. Any other such value raises."""
    notes = {}
    for name, option in settings.options.items():
        value: Any = getattr(settings, name)
        needs = SPECULATION_NEEDS.get(value) if name == "speculation" else option.feature
        if not needs or needs in features:
            continue
        if value == settings.off_value(name) or not settings.matters(name):
            continue
        if value != type(settings).model_fields[name].default:
            raise InvalidSetting(
                Message(
                    "The engine {engine} cannot run {name}={value}.",
                    engine=engine.name,
                    name=name,
                    value=as_text(value),
                ),
                name,
            )
        notes[name] = Message(
            "Switched off: the engine {engine} cannot run it.", engine=engine.name
        )
    return notes


def lacking(engine: Engine) -> list[str]:
    """The settings that the engine cannot run, by name."""
    options = ModelSettings.options.items()
    needs = {name: option.feature for name, option in options if option.feature}
    needs |= {f"speculation={method}": need for method, need in SPECULATION_NEEDS.items()}
    features = engine.features
    return [name for name, need in needs.items() if need not in features]


def check_weight_groups(settings: ModelSettings, model: Model) -> None:
    """The converter skips, without a word, every layer whose width the group does not divide."""
    if not settings.weight_bits:
        return
    inner = model.text_value("moe_intermediate_size") or model.text_value("intermediate_size")
    widths = [width for width in (model.text_value("hidden_size"), inner) if isinstance(width, int)]
    for width in widths:
        if width % settings.weight_group_size:
            sizes = [size for size in (32, 64, 128) if not any(one % size for one in widths)]
            raise InvalidSetting(
                Message(
                    "weight_group_size must divide the width of this model's layers, and {size} "
                    "does not divide {width}. Sizes that do: {sizes}.",
                    size=settings.weight_group_size,
                    width=width,
                    sizes=sizes or Message("none"),
                ),
                "weight_group_size",
            )
