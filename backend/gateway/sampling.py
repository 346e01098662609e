"""A request's sampling values, with the defaults of its model's settings and checkpoint."""

import secrets

from ..catalog.checkpoint import Model
from ..conversation.turns import Json
from ..settings.schema import ModelSettings

# The engine derives its random keys from 32 bits.
SEED_RANGE = 2**31


def complete(given: Json, model: Model, settings: ModelSettings) -> Json:
    values = _defaults(model, settings) | given
    if values.get("top_k") == -1:
        values["top_k"] = 0
    if values.get("top_p") == 0:  # the likeliest token alone; the engine would keep them all
        values["temperature"], values["top_p"] = 0, 1
    if "seed" in values:
        values["seed"] %= 2 * SEED_RANGE
    elif values["temperature"] > 0:
        values["seed"] = secrets.randbelow(SEED_RANGE)
    return values


def _defaults(model: Model, settings: ModelSettings) -> Json:
    samples = model.generation.get("do_sample")
    # Transformers leaves a temperature of 1.0 out of the file, as it is the default there.
    defaults: Json = {"temperature": 1.0 if samples is True else 0}
    if samples is not False:
        for name in ("temperature", "top_p", "top_k"):
            if isinstance(model.generation.get(name), int | float):
                defaults[name] = model.generation[name]
    for name in ("temperature", "top_p", "top_k", "repetition_penalty"):
        if getattr(settings, name) is not None:
            defaults[name] = getattr(settings, name)
    if defaults.get("top_k", 0) >= (model.text_value("vocab_size") or SEED_RANGE):
        defaults["top_k"] = 0  # the same thing, in the form that the engine takes
    return defaults
