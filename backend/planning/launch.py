"""Everything that a worker is started with, and the memory that it will take."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from .. import wire
from ..catalog import engine_support
from ..catalog.adapters import Adapter
from ..catalog.checkpoint import Model
from ..common.units import GB, MB
from ..conversation import families
from ..conversation.families.family import PLAIN
from ..engines.registry import SERVER_FEATURES, Engine
from ..machines.registry import Machine
from ..machines.seats import Seat
from ..settings.options import as_text
from ..settings.saved import DEFAULTS
from ..settings.schema import KV, WEIGHTS, ConsoleSettings, ModelSettings
from ..store.tables import Run
from ..wire.messages import Message
from . import memory
from .copies import expected_bytes

# The interpreter and the engine's imports, before any weights.
PROCESS_BYTES = 200 * MB
# What Whisper's process was measured to hold beyond that, on a CPU.
SPEECH_BYTES = 100 * MB
# What MLX's ring keeps in each rank, for its sums.
RING_BYTES = 34 * MB
MAX_TOP_LOGPROBS = 20
DIFFUSION_TYPES = ("diffusion_gemma", "llada2_moe", "nemotron_labs_diffusion")
# Of the limit, what the cache in RAM keeps free on the machine.
RESERVE_SHARE = 0.02
# While these stay the same, a model takes as much memory when loaded as it did last time.
SIZE_SETTINGS = (
    "engine",
    "weight_bits",
    "weight_group_size",
    "adapter",
    "cpu_float32",
    "speculation",
    "draft_model",
    "w8a8",
    "machines",
)


@dataclass(frozen=True)
class Launch:
    model: Model
    # Of its weights, with the adapter's.
    fingerprint: str
    engine: Engine
    asked: ModelSettings
    # As asked, less the defaults that the engine cannot run.
    settings: ModelSettings
    notes: dict[str, Message]
    weights: Path
    drafter: Model | None
    # For an engine of the user's, whose code can change under the same version.
    engine_code: str | None
    adapter: Adapter | None = None
    # Those that join this one, and the share of the weights that each rank then holds.
    machines: tuple[Machine, ...] = ()
    share: float = 1
    # One for each rank, once the machines have been made ready.
    seats: tuple[Seat, ...] = ()

    @property
    def runs_loop(self) -> bool:
        """A diffusion model is left to the engine's own server, which has a loop for it."""
        return self.engine.runs_loop and self.model.config.get("model_type") not in DIFFUSION_TYPES

    @property
    def features(self) -> list[str]:
        if self.engine.runs_loop and not self.runs_loop:
            return SERVER_FEATURES
        return self.engine.features

    @property
    def remote_machines(self) -> list[Machine]:
        return [machine for machine in self.machines if not machine.is_local]

    @property
    def local_ranks(self) -> int:
        return 1 + len(self.machines) - len(self.remote_machines)

    def ranks_on(self, machine: Machine | None) -> int:
        """None is this machine. An attached server is in no machine's budget."""
        if self.engine.is_attached:
            return 0
        return self.remote_machines.count(machine) if machine else self.local_ranks

    def room_for_rank(self, room_on: Callable[[Machine | None], int]) -> int:
        """Ranks grow alike, so the machine with the least room decides."""
        machines = [None, *self.remote_machines]
        return min(room_on(machine) // self.ranks_on(machine) for machine in machines)

    @property
    def context_length(self) -> int | None:
        return self.settings.context_length or self.model.context_length

    @property
    def folders(self) -> list[Path]:
        if self.engine.is_attached:
            return []
        folders = [model.path for model in (self.model, self.drafter) if model]
        return [*folders, self.adapter.file.parent] if self.adapter else folders

    @property
    def is_float32_on_cpu(self) -> bool:
        return not memory.ON_MACOS and not self.engine.is_foreign and self.settings.cpu_float32

    @property
    def config_overrides(self) -> dict[str, Any]:
        if not self.runs_loop:
            return {}
        return engine_support.config_overrides(self.model.config, self.model.kind)

    def cache_identity(self) -> dict[str, Any]:
        """All that decides what a prompt's KV entries hold."""
        settings = self.settings
        shaping = {
            name: getattr(settings, name)
            for name, option in settings.options.items()
            if (option.group in (KV, WEIGHTS) or name == "cpu_float32") and settings.matters(name)
        }
        del shaping["adapter"]  # its content counts, in the fingerprint
        versions = {name: self.engine.packages.get(name) for name in ("mlx-vlm", "mlx")}
        if self.machines:
            shaping["ranks"] = 1 + len(self.machines)
        if self.config_overrides:
            shaping["config_overrides"] = self.config_overrides
        return {
            "model": self.model.id,
            "weights": self.fingerprint,
            "engine": self.engine.name,
            "engine_code": self.engine_code,
            **versions,
            **shaping,
        }

    def cache_names(self) -> list[str]:
        """The folder of each rank's SSD cache."""
        name = hashlib.sha256(json.dumps(self.cache_identity()).encode()).hexdigest()[:16]
        return [name, *(f"{name}-{rank}" for rank in range(1, len(self.machines) + 1))]

    def worker_config(
        self, cache_root: Path, console: ConsoleSettings, rank: int = 0
    ) -> wire.Config:
        limit = memory.limit(console)
        values = {one.name: getattr(self.settings, one.name) for one in fields(wire.WorkerSettings)}
        cache = wire.CacheConfig(
            folder=str(cache_root / self.cache_names()[rank]),
            identity=self.cache_identity(),
            limits=console.cache_limits(),
            ram_bytes=int(self.hot_cache_bytes(limit) / self.local_ranks),
            reserve_bytes=int(RESERVE_SHARE * limit),
            is_automatic=self.settings.hot_cache_gb is None,
        )
        return wire.Config(
            weights=str(self.weights),
            kind=str(self.model.kind),
            generates=self.model.generates,
            context_length=self.context_length,
            settings=wire.WorkerSettings(**values),
            cache=cache,
            drafter=str(self.drafter.path) if self.drafter else None,
            adapter=self.adapter.config if self.adapter else None,
            reasoning_close=(families.recognise(self.model.chat_template) or PLAIN).reasoning.close,
            recipe=self.model.embedding,
            config_overrides=self.config_overrides,
        )

    def server_environment(self, memory_limit: int) -> dict[str, str]:
        """The settings, as mlx-vlm's own server takes them."""
        settings = self.settings
        kind = "MODEL" if self.model.generates else f"{self.model.kind}_MODEL".upper()
        variables: dict[str, Any] = {
            f"MLX_VLM_PRELOAD_{kind}": str(self.weights),
            "MLX_VLM_MAX_NUM_SEQS": settings.max_concurrent,
            "MLX_VLM_TOKEN_QUEUE_TIMEOUT": 0,  # a long prefill is no fault
            "MLX_VLM_LOG_PROGRESS_INTERVAL": 0,
            "TOP_LOGPROBS_K": MAX_TOP_LOGPROBS,
            "QUANTIZED_KV_START": 0,  # its default is 5,000
        }
        for name, option in settings.options.items():
            if option.variable and settings.matters(name):
                variables[option.variable] = getattr(settings, name)
        variables["APC_MEMORY_MAX_GB"] = self.hot_cache_bytes(memory_limit) / 2**30
        variables["APC_MEMORY_RESERVE_GB"] = RESERVE_SHARE * memory_limit / 2**30
        if self.drafter:
            variables["MLX_VLM_DRAFT_MODEL"] = str(self.drafter.path)
            variables["MLX_VLM_DRAFT_KIND"] = settings.speculation
            if settings.draft_tokens:
                variables["MLX_VLM_DRAFT_BLOCK_SIZE"] = settings.draft_tokens + 1
        return {name: as_text(value) for name, value in variables.items() if value is not None}

    def hot_cache_bytes(self, memory_limit: int) -> float:
        """The most that the prefix cache may hold in RAM where no guard takes it back on demand."""
        if self.settings.hot_cache_gb is not None:
            return self.settings.hot_cache_gb * GB
        return min(8 * GB, memory.MACHINE_BYTES / 10, max(0, memory_limit - self.estimate()) / 4)

    def without(self, notes: dict[str, Message]) -> "Launch":
        """With the named options switched off, each for the reason given."""
        settings = self.settings.changed({name: self.settings.off_value(name) for name in notes})
        return replace(self, settings=settings, notes=notes | self.notes)

    def fallback(self) -> "Launch | None":
        """What to try when this fails: some old versions cannot cache some models."""
        if self.engine.kind == "builtin" or not self.settings.prefix_cache:
            return None
        note = Message(
            "Switched off: with it, the engine {engine} fails on this model.",
            engine=self.engine.name,
        )
        return self.without({"prefix_cache": note})

    def estimate(self, earlier: Run | None = None) -> int:
        """The memory that the loaded model will take on this machine."""
        return self.local_ranks * self.rank_estimate(earlier)

    def rank_estimate(self, earlier: Run | None = None) -> int:
        """For one process: as it did before, or else by its weights."""
        if self.engine.is_attached:
            return 0
        if earlier and earlier.loaded_bytes and self._has_size_of(earlier):
            return earlier.loaded_bytes // self.local_ranks
        if self.settings.weight_bits:
            weights = int(expected_bytes(self.model, self.settings))
        else:
            weights = self._weight_bytes(self.model)
        if self.drafter:
            weights += self._weight_bytes(self.drafter)
        if self.adapter:
            weights += self._weight_bytes(self.adapter)
        if self.machines:
            weights = RING_BYTES + int(self.share * weights)
        if self.model.kind == "transcription":
            weights += SPEECH_BYTES
        return PROCESS_BYTES + weights

    def _has_size_of(self, earlier: Run) -> bool:
        asked_then = DEFAULTS.at_load() | earlier.asked
        return earlier.fingerprint == self.fingerprint and all(
            asked_then[name] == getattr(self.asked, name) for name in SIZE_SETTINGS
        )

    def _weight_bytes(self, weights: Model | Adapter) -> int:
        if self.is_float32_on_cpu:
            return weights.size_bytes + weights.half_precision_bytes
        return weights.size_bytes
