"""What a model on the Hub is, and whether it can be served here, before its weights are downloaded."""

import asyncio
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from ..catalog import checkpoint, downloads
from ..catalog.checkpoint import Kind, Model
from ..common import units
from ..errors import BadRequest
from ..planning import memory
from ..settings.saved import SavedSettings
from ..wire.hub import Outlined
from ..wire.messages import Message
from . import sizing


@dataclass(frozen=True)
class Preview:
    """None is unknown."""

    id: str
    size_bytes: int | None
    is_gated: bool
    # Why it cannot be served here.
    problem: Message | None
    # Another engine, another setting or several machines may serve a model that has a problem.
    can_be_downloaded: bool
    kind: Kind | None = None
    calls_tools: bool | None = None
    loaded_bytes: int | None = None
    # The longest prompt that fits under the memory limit, and the model's own window.
    context_tokens: int | None = None
    context_length: int | None = None

    @property
    def sees_images(self) -> bool | None:
        return self.kind == "vision" if self.kind else None


async def preview(name: str, saved: SavedSettings) -> Preview:
    """The catalog inspects an outline of the repository, as it would the downloaded folder."""
    model_id = downloads.hub_id(name)
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["outline", model_id, folder]
        outlined = await downloads.ask_hub(arguments, Outlined, saved.console.stall_seconds)
        if outlined.problem:
            return Preview(
                model_id,
                outlined.total_bytes,
                outlined.is_gated,
                outlined.problem,
                can_be_downloaded=False,
            )
        return await asyncio.to_thread(_judge, model_id, Path(folder), outlined, saved)


async def check_before_download(model_id: str, folder: Path, saved: SavedSettings) -> None:
    """Raises if the model could not be served. A download that has begun in `folder` may go on."""
    if (folder / downloads.hub_id(model_id)).exists():
        return
    found = await preview(model_id, saved)
    if found.problem and not found.can_be_downloaded:
        raise BadRequest(
            Message("{model} was not downloaded. {problem}", model=model_id, problem=found.problem),
            "model",
        )
    if found.problem:
        raise BadRequest(
            Message(
                "{model} was not downloaded, since it cannot be served here. {problem} "
                "While a console runs, this gets it anyway: mlx-console download --force {model}",
                model=model_id,
                problem=found.problem,
            ),
            "model",
        )


def _judge(model_id: str, folder: Path, outlined: Outlined, saved: SavedSettings) -> Preview:
    settings = saved.of(model_id)  # a model that was here before may still have some
    model = checkpoint.inspect(model_id, folder, "").under(settings)
    found = Preview(
        model_id,
        outlined.total_bytes,
        outlined.is_gated,
        model.problem,
        can_be_downloaded=True,
        kind=model.kind,
        calls_tools=model.calls_tools if model.kind else None,
    )
    if model.problem or model.is_accessory or settings.machines:
        return found
    model = _with_sizes(model, outlined)
    limit, needed = memory.limit(saved.console), sizing.loaded_bytes(model, settings)
    tokens = sizing.context_that_fits(model, settings, limit)
    problem = None
    if tokens == 0:
        problem = _too_large(needed, limit, sizing.widened_bytes(model, settings))
    return replace(
        found,
        problem=problem,
        loaded_bytes=needed,
        context_tokens=tokens,
        context_length=model.context_length,
    )


def _with_sizes(model: Model, outlined: Outlined) -> Model:
    """The outline's weights are empty. Where the Hub does not count their types, the config tells."""
    size, half = outlined.weights_bytes, outlined.half_precision_bytes
    dtype = model.text_value("dtype") or model.text_value("torch_dtype")
    if half is None and model.quantization:
        half = size // 8  # the scales and biases, at 4 bits in groups of 64
    elif half is None:
        half = 0 if dtype == "float32" else size
    is_float32 = not half and not model.quantization
    return replace(
        model, size_bytes=size, half_precision_bytes=half, dtype="f32" if is_float32 else "bf16"
    )


def _too_large(needed: int, limit: int, widened: int) -> Message:
    if needed > limit:
        problem = Message(
            "Loaded, it needs about {needed}, which is over the memory limit of {limit}.",
            needed=units.size(needed),
            limit=units.size(limit),
        )
    else:
        problem = Message(
            "Loaded, it needs about {needed}, which leaves no room for a prompt under the memory "
            "limit of {limit}.",
            needed=units.size(needed),
            limit=units.size(limit),
        )
    if not widened:
        return problem
    return Message(
        "{problem} That counts {size} for running its 16-bit weights in float32 on a CPU (cpu_float32).",
        problem=problem,
        size=units.size(widened),
    )
