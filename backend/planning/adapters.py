"""Whether an adapter fits a model, as far as their files tell. The worker judges the rest."""

import os
import re
import threading
from pathlib import Path

import cachetools

from ..catalog import adapters
from ..catalog.adapters import Adapter
from ..catalog.catalog import Catalog
from ..catalog.checkpoint import Model
from ..catalog.files import Unusable, header_of
from ..errors import InvalidSetting
from ..settings.schema import ModelSettings
from ..wire.adapters import (
    EMBEDDINGS,
    HEAD,
    VISION,
    AdaptedLayer,
    no_such_layer,
    other_shape,
    plain_name,
)
from ..wire.messages import Message

# The engine rescales or reorders the weights of the layers that end so, and PEFT's tensors are
# for the weights as they were.
REWRITTEN_LAYERS = {
    "falcon_h1": "",
    "muse_spark": "",
    "baichuan_m1": HEAD,
    "bailing_moe": HEAD,
    "bailing_moe_linear": HEAD,
}
# The engine's code that verifies these architectures' drafts reads the weights past their layers.
NO_SPECULATION = ("lfm2", "lfm2_moe", "lfm2_vl", "lfm2-vl", "glm_moe_dsa", "mistral_large4")
BLOCK = re.compile(r".*?\.\d+\.")
# Where the first block has this name, the engine keeps the names of the blocks.
USUAL_BLOCK = "layers.0."
OTHER_TEMPLATE = Message("The model's chat template is used, and not the other one in this folder.")


def chosen(
    settings: ModelSettings, model: Model, fingerprint: str, catalog: Catalog
) -> Adapter | None:
    """Raises, naming the setting, if it cannot be applied. `fingerprint` is the model's."""
    if settings.adapter is None:
        return None
    try:
        adapter = adapters.read(_path_of(settings.adapter, catalog))
        problem = _misfit(model, fingerprint, adapter)
    except Unusable as error:
        problem = error.reason
    if problem:
        raise InvalidSetting(
            Message(
                "The adapter {adapter} cannot be applied to {model}. {problem}",
                adapter=settings.adapter,
                model=model.id,
                problem=problem,
            ),
            "adapter",
        )
    if settings.speculation != "off":
        _check_speculation(model, adapter)
    return adapter


def notes_on(adapter: Adapter | None, model: Model) -> dict[str, Message]:
    if adapter is None:
        return {}
    template = Model("", adapter.file.parent, "").chat_template.strip()
    if template and template != model.chat_template.strip():
        return {"adapter": OTHER_TEMPLATE}
    return {}


def _path_of(name: str, catalog: Catalog) -> Path:
    path = Path(os.path.expanduser(name))
    if path.is_absolute():
        return path
    listed = catalog.find(name)
    if listed is None:
        raise Unusable(
            Message("No adapter has that id. Download it first, or give its absolute path.")
        )
    if listed.kind != "adapter":
        raise Unusable(listed.problem or Message("It is a model, and not an adapter."))
    return listed.path


def _check_speculation(model: Model, adapter: Adapter) -> None:
    if model.config.get("model_type") in NO_SPECULATION:
        raise InvalidSetting(
            Message("On this architecture, speculation cannot run with an adapter."), "speculation"
        )
    names = {plain_name(layer.name) for layer in adapter.config.layers}
    if names & {EMBEDDINGS, HEAD}:
        raise InvalidSetting(
            Message(
                "Speculation cannot run with an adapter that changes the embeddings or the head."
            ),
            "speculation",
        )


@cachetools.cached(
    cachetools.LRUCache(64),
    key=lambda model, fingerprint, adapter: (fingerprint, adapter.fingerprint),
    lock=threading.Lock(),
)
def _misfit(model: Model, fingerprint: str, adapter: Adapter) -> Message | None:
    """The engine renames, splits and joins some weights as it loads, so a doubt is no refusal."""
    weights = _Weights(model)
    is_peft = adapter.config.is_peft
    rewritten = REWRITTEN_LAYERS.get(str(model.config.get("model_type")))
    for layer in adapter.config.layers:
        if is_peft and rewritten is not None and layer.name.endswith(rewritten):
            return Message(
                "The engine changes the weights of {layer} as it loads this architecture, so "
                "PEFT's tensors do not fit them. Merge it into the model first.",
                layer=layer.name,
            )
        if weights.lacks(layer, is_peft):
            return no_such_layer(layer)
        shape = weights.shape_of(layer)
        # The embeddings are stored with their inputs first, as are all of GPT-2's layers.
        if shape and sorted(shape) != sorted(layer.shape):
            return other_shape(layer, shape)
    return None


class _Weights:
    def __init__(self, model: Model) -> None:
        self._tensors = {
            plain_name(name): tensor
            for file in model.path.glob("*.safetensors")
            for name, tensor in header_of(file).items()
        }
        self._blocks = {found[0] for name in self._tensors if (found := BLOCK.match(name))}
        self._quantization = model.config.get("quantization")

    def lacks(self, layer: AdaptedLayer, is_peft: bool) -> bool:
        if is_peft and ".experts." in layer.name:
            return True
        block = BLOCK.match(plain_name(layer.name))
        if block is None or block[0].startswith(VISION) or USUAL_BLOCK not in self._blocks:
            return False
        return block[0] not in self._blocks

    def shape_of(self, layer: AdaptedLayer) -> list[int] | None:
        """None where the files do not tell."""
        name = plain_name(layer.name)
        weight = self._tensors.get(f"{name}.weight")
        if weight is None or len(weight.shape) != len(layer.shape):
            return None
        if weight.dtype in adapters.FLOATS:
            return weight.shape
        scales, scheme = self._tensors.get(f"{name}.scales"), self._quantization
        if scales is None or not isinstance(scheme, dict):
            return None
        # A layer may have a scheme of its own.
        schemes = [scheme, *(one for one in scheme.values() if isinstance(one, dict))]
        size = scheme.get("group_size")
        if not isinstance(size, int) or any(one.get("group_size") != size for one in schemes):
            return None
        return [*scales.shape[:-1], size * scales.shape[-1]]
