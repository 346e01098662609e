"""What is really in effect, read from the running engine."""

import sys
from typing import Any

from .hooks import Setup
from .probe import package_versions


def _runtime() -> Any:
    return getattr(sys.modules.get("mlx_vlm.server.runtime"), "runtime", None)


def load_state() -> dict[str, Any]:
    runtime = _runtime()
    progress = getattr(runtime, "model_load_progress", None) or {}
    return {
        "loading": bool(getattr(runtime, "preload_in_progress", False)),
        "stage": progress.get("stage"),
        "percent": progress.get("stage_percent"),
    }


def report(setup: Setup) -> dict[str, Any]:
    """Asked for after the first token, so that the caches have been seen at work."""
    facts, notes = dict(setup.facts), dict(setup.notes)
    observed: dict[str, Any] = {"cpu_float32": facts["cpu_path"]["float32"]}
    generator = getattr(_runtime(), "response_generator", None)
    if generator is not None:
        observed |= _caches(generator, setup, notes)
        facts["weights"] = _weights(generator.model)
        if setup.settings["weight_bits"]:
            observed["weight_bits"] = min(facts["weights"]["bits"], default=None)
        for name in ("kv_bits", "kv_group_size", "prefill_step_size"):
            if hasattr(generator, name):
                observed[name] = getattr(generator, name)
        if not setup.config["corrections"] and getattr(generator, "draft_model", None) is None:
            observed["speculation"] = "off"
    observed |= facts.pop("observed", {})
    return {"packages": package_versions(), "observed": observed, "notes": notes, "facts": facts}


def _caches(generator: Any, setup: Setup, notes: dict[str, str]) -> dict[str, Any]:
    manager = getattr(generator, "apc_manager", None)
    in_ram = manager is not None and getattr(generator, "apc_mode", "") is not None
    on_disk = in_ram and getattr(manager, "disk", None) is not None
    if setup.settings["prefix_cache"] and not in_ram:
        notes["prefix_cache"] = "The engine cannot restore this model's kind of cache."
    if setup.settings["ssd_cache"] and not on_disk:
        notes.setdefault("ssd_cache", "It needs the prefix cache, which is not in effect.")
    return {"prefix_cache": in_ram, "ssd_cache": on_disk}


def _weights(model: Any) -> dict[str, Any]:
    from mlx.utils import tree_flatten

    arrays = [array for _, array in tree_flatten(model.parameters())]
    quantized = [layer for layer in model.modules() if hasattr(layer, "scales")]
    return {
        "bytes": sum(array.nbytes for array in arrays),
        "dtypes": sorted({str(array.dtype).removeprefix("mlx.core.") for array in arrays}),
        "bits": sorted({layer.bits for layer in quantized if hasattr(layer, "bits")}),
    }
