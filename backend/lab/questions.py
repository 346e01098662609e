"""The usual questions, each as variants that start from a model's saved settings."""

import contextlib
from typing import Any

from ..catalog.checkpoint import Model
from ..errors import ConsoleError
from ..planning import drafters
from ..settings.saved import DEFAULTS
from ..wire.messages import Message
from ..workspace import Workspace
from . import checkpoints

QUESTIONS = {
    "version": Message("Is this version worse than that one?"),
    "bits": Message("Is 4-bit good enough?"),
    "kv": Message("What does KV quantization cost me?"),
    "speculation": Message("Does speculation help here?"),
    "adapter": Message("What does this adapter change?"),
    "models": Message("Which of these two models?"),
    "machines": Message("One machine, or several?"),
}
MOST_DRAFTERS = 2


def generating(workspace: Workspace) -> list[Model]:
    return [m for m in workspace.catalog.scan_if_stale() if m.generates]


def _other_engines(workspace: Workspace, model: Model) -> list[str]:
    chosen = workspace.engines.find(workspace.settings.of(model.id).engine)
    return [engine.name for engine in workspace.engines.for_local_models() if engine != chosen]


def offered(workspace: Workspace, model: Model) -> dict[str, Message]:
    if model.is_attached:  # its server has its own settings
        return {"models": QUESTIONS["models"]}
    can_be_asked = {
        "machines": bool(workspace.machines.all()),
        "adapter": bool(_fitting_adapter(workspace, model)),
    }
    return {name: text for name, text in QUESTIONS.items() if can_be_asked.get(name, True)}


def _fitting_adapter(workspace: Workspace, model: Model) -> str | None:
    """The saved one, or else the first that fits."""
    if saved := workspace.settings.of(model.id).adapter:
        return saved
    for listed in workspace.catalog.scan_if_stale():
        if listed.kind == "adapter":
            with contextlib.suppress(ConsoleError):
                workspace.planner.plan(model.id, DEFAULTS.changed({"adapter": listed.id}))
                return listed.id
    return None


def first(workspace: Workspace, model: Model) -> str:
    """One that can be run as it stands."""
    if model.is_attached:
        return "models"
    return "version" if _other_engines(workspace, model) else "kv"


def variants_for(question: str, workspace: Workspace, model: Model) -> list[dict[str, Any]]:
    """Each variant's changes, the baseline's first. An empty text is for the user to fill in."""
    saved = workspace.settings.of(model.id)
    if question == "version":
        engine = next(reversed(_other_engines(workspace, model)), "")
        return [{"engine": saved.engine}, {"engine": engine}]
    if question == "bits":
        return _finer_and_coarser(model, generating(workspace))
    if question == "kv":
        tried = [saved.kv_bits] if saved.kv_bits else [8, 4]
        return [{"kv_bits": bits} for bits in (None, *tried)]
    if question == "speculation":
        fitting = drafters.fitting(model, workspace.catalog.scan_if_stale())[:MOST_DRAFTERS]
        drafting = [{"speculation": one.draft_kind, "draft_model": one.id} for one in fitting]
        return [{"speculation": "off"}, {"speculation": "lookup"}, *drafting]
    if question == "adapter":
        return [{"adapter": None}, {"adapter": _fitting_adapter(workspace, model)}]
    if question == "machines":
        joining = saved.machines or [machine.name for machine in workspace.machines.all()[:1]]
        return [{"machines": []}, {"machines": joining}]
    models = generating(workspace)
    others = [one.id for one in checkpoints.alike(model, models) + models if one.id != model.id]
    return [{"model": model.id}, {"model": next(iter(others), "")}]


def _finer_and_coarser(model: Model, models: list[Model]) -> list[dict[str, Any]]:
    """Quantized weights cannot be quantized again, so they need another conversion beside them."""
    if not model.quantization:
        return [{"weight_bits": None}, {"weight_bits": 4}]
    alike = checkpoints.alike(model, models)
    if not alike:
        return [{"model": ""}, {"model": model.id}]
    if alike[0].size_bytes > model.size_bytes:
        return [{"model": alike[0].id}, {"model": model.id}]
    return [{"model": model.id}, {"model": alike[-1].id}]
