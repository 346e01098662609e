"""From a model and its settings to everything that a worker is started with."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..catalog.catalog import Catalog
from ..catalog.checkpoint import Model
from ..catalog.quantized import QuantizedCopies, expected_bytes
from ..engines.registry import Engine, Engines
from ..settings import fit
from ..settings.options import as_text
from ..settings.schema import CORRECTIONS, KV, WEIGHTS, ModelSettings
from ..store.tables import Run
from ..units import GB, MB
from .memory import MACHINE_BYTES, ON_MACOS

# The interpreter and the engine's imports, before any weights.
PROCESS_BYTES = 200 * MB
MAX_TOP_LOGPROBS = 20
CACHE_BLOCK_TOKENS = 16
SIZE_SETTINGS = ("engine", "weight_bits", "weight_group_size", "cpu_float32", "speculation", "w8a8")


@dataclass(frozen=True)
class Launch:
    model: Model
    fingerprint: str
    engine: Engine
    asked: ModelSettings
    # As asked, less the defaults that the engine cannot run.
    settings: ModelSettings
    notes: dict[str, str]
    weights: Path
    drafter: Model | None
    corrections: bool
    # For an engine of the user's, whose code can change under the same version.
    engine_code: str | None

    @property
    def context_length(self) -> int | None:
        return self.settings.context_length or self.model.context_length

    @property
    def folders(self) -> list[Path]:
        return [self.model.path, *([self.drafter.path] if self.drafter else [])]

    def cache_identity(self) -> dict[str, Any]:
        """All that decides what a prompt's KV entries hold."""
        settings = self.settings
        shaping = {
            name: getattr(settings, name)
            for name, option in settings.options.items()
            if (option.group in (KV, WEIGHTS) or name == "cpu_float32") and settings.matters(name)
        }
        versions = {name: self.engine.packages.get(name) for name in ("mlx-vlm", "mlx")}
        return {
            "model": self.model.id,
            "weights": self.fingerprint,
            "engine": self.engine.name,
            "engine_code": self.engine_code,
            **versions,
            **shaping,
        }

    def cache_name(self) -> str:
        return hashlib.sha256(json.dumps(self.cache_identity()).encode()).hexdigest()[:16]

    def environment(self, memory_limit: int) -> dict[str, str]:
        settings = self.settings
        kind = "EMBEDDING_MODEL" if self.model.kind == "embedding" else "MODEL"
        variables: dict[str, Any] = {
            f"MLX_VLM_PRELOAD_{kind}": str(self.weights),
            "MLX_VLM_MAX_NUM_SEQS": settings.max_concurrent,
            "MLX_VLM_TOKEN_QUEUE_TIMEOUT": 0,  # a long prefill is no fault
            "MLX_VLM_LOG_PROGRESS_INTERVAL": 0,
            "TOP_LOGPROBS_K": MAX_TOP_LOGPROBS,
            "QUANTIZED_KV_START": 0,  # see worker/kv_quantization.py
        }
        for name, option in settings.options.items():
            if option.variable and settings.matters(name):
                variables[option.variable] = getattr(settings, name)
        automatic = min(8 * GB, MACHINE_BYTES / 10, max(0, memory_limit - self.estimate()) / 4)
        hot_cache = automatic if settings.hot_cache_gb is None else settings.hot_cache_gb * GB
        variables["APC_MEMORY_MAX_GB"] = hot_cache / 2**30
        if self.corrections and self.context_length:
            # The engine's default pool ends at 32,768 tokens, however much RAM it may use.
            blocks = min(self.context_length, 262_144) // CACHE_BLOCK_TOKENS
            variables["APC_NUM_BLOCKS"] = max(2048, blocks)
        if self.drafter:
            variables["MLX_VLM_DRAFT_MODEL"] = str(self.drafter.path)
            variables["MLX_VLM_DRAFT_KIND"] = settings.speculation
            if settings.draft_tokens:
                variables["MLX_VLM_DRAFT_BLOCK_SIZE"] = settings.draft_tokens + 1
        return {name: as_text(value) for name, value in variables.items() if value is not None}

    def without(self, notes: dict[str, str]) -> "Launch":
        """With the named options switched off, each for the reason given."""
        settings = fit.switched_off(self.settings, list(notes))
        return replace(self, settings=settings, notes=notes | self.notes)

    def fallback(self) -> "Launch | None":
        """What to try when this fails: some old versions cannot cache some models."""
        if self.engine.kind == "builtin" or not self.settings.prefix_cache:
            return None
        note = f"Switched off: with it, the engine {self.engine.name} fails on this model."
        return self.without({"prefix_cache": note})

    def estimate(self, earlier: Run | None = None) -> int:
        """The memory that the loaded model will take: as it did before, or else by its weights."""
        same = (
            earlier is not None
            and earlier.fingerprint == self.fingerprint
            and all(earlier.asked.get(name) == getattr(self.asked, name) for name in SIZE_SETTINGS)
        )
        if same and earlier and earlier.loaded_bytes:
            return earlier.loaded_bytes
        widened = self.settings.cpu_float32 and not ON_MACOS and self.engine.kind != "command"
        if self.settings.weight_bits:
            weights = int(expected_bytes(self.model, self.settings))
        else:
            weights = weight_bytes(self.model, widened)
        return (
            PROCESS_BYTES + weights + (weight_bytes(self.drafter, widened) if self.drafter else 0)
        )


def weight_bytes(model: Model, as_float32: bool) -> int:
    return model.size_bytes + model.half_precision_bytes * as_float32


class Planner:
    def __init__(self, catalog: Catalog, engines: Engines, copies: QuantizedCopies) -> None:
        self.catalog = catalog
        self.engines = engines
        self.copies = copies

    def plan(self, model_id: str, asked: ModelSettings) -> Launch:
        """Raises, naming the setting, if these settings cannot run."""
        model = self.catalog.usable(model_id)
        engine = self.engines.get(asked.engine)
        drafter = fit.check_model(asked, model, self.catalog)
        launch = Launch(
            model=model,
            fingerprint=model.fingerprint(),
            engine=engine,
            asked=asked,
            settings=asked,
            notes={},
            weights=self.copies.path(model, asked) if asked.weight_bits else model.path,
            drafter=drafter,
            engine_code=engine.code_fingerprint(),
            corrections=CORRECTIONS in engine.features,
        )
        return launch.without(fit.unsupported_defaults(asked, engine))
