"""Which checkpoints may be conversions of one model."""

from ..catalog.checkpoint import Model

SHAPE = ("model_type", "hidden_size", "num_hidden_layers", "vocab_size")


def alike(model: Model, models: list[Model]) -> list[Model]:
    """The others of its architecture and size, those with the most bytes of weights first."""
    shape = [model.text_value(key) for key in SHAPE]
    found = [
        other
        for other in models
        if other.kind == model.kind
        and other.path.resolve() != model.path.resolve()
        and [other.text_value(key) for key in SHAPE] == shape
    ]
    return sorted(found, key=lambda other: other.size_bytes, reverse=True)
