"""Which draft models fit which target, judged from their configurations."""

from .checkpoint import Model

NAMES = {"dflash": "DFlash", "mtp": "MTP"}


def mismatch(target: Model, drafter: Model, kind: str) -> str | None:
    """Why the drafter cannot serve the target, or None if it can."""
    if drafter.problem:
        return f"{drafter.id} cannot be loaded. {drafter.problem}"
    if drafter.draft_kind != kind:
        return f"{drafter.id} is no {NAMES[kind]} draft model."
    config = drafter.config
    hidden = config.get("backbone_hidden_size") or config.get("target_hidden_size")
    sizes = {
        "hidden size": (hidden or drafter.text_value("hidden_size"), "hidden_size"),
        "vocabulary": (drafter.text_value("vocab_size"), "vocab_size"),
        "layer count": (config.get("num_target_layers"), "num_hidden_layers"),
    }
    for name, (expected, key) in sizes.items():
        actual = target.text_value(key)
        if expected and actual and expected != actual:
            return f"{drafter.id} was made for a {name} of {expected}; {target.id} has {actual}."
    family = str(config.get("model_type")).removesuffix("_mtp").removesuffix("_assistant")
    target_type = str(target.config.get("model_type"))
    if kind == "mtp" and not target_type.startswith(family):
        return f"{drafter.id} was made for {family} models; {target.id} is {target_type}."
    return None


def fitting(target: Model, models: list[Model]) -> list[Model]:
    return [
        model
        for model in models
        if model.draft_kind in NAMES and not mismatch(target, model, model.draft_kind)
    ]
