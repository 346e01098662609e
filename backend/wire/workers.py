"""How a child process is set up, and what it reports of itself."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from .adapters import AdapterConfig
from .embedding import Recipe
from .group import Membership
from .messages import Message

# Where mlx-vlm's own server answers with a `Report`.
REPORT_PATH = "/console/report"
# Among a run's `additions`, and an engine's `corrections`.
STEP_LOOP = "step_loop"
# In a model's folder from the first byte to the last, so that the catalog lists it as unfinished.
DOWNLOAD_MARKER = "download.incomplete"
# The engine's code that verifies these architectures' drafts fails on a quantized cache.
UNQUANTIZED_ONLY = ("lfm2", "lfm2_moe", "lfm2_vl", "lfm2-vl", "nemotron_h", "nemotron_h_nano_omni")

# The settings that a worker reports on.
SettingName = Literal[
    "cpu_float32",
    "image_cache_mb",
    "kv_bits",
    "kv_group_size",
    "kv_key_bits",
    "kv_scheme",
    "kv_value_bits",
    "prefill_step_size",
    "prefix_cache",
    "speculation",
    "ssd_cache",
    "w8a8",
    "weight_bits",
]


def download_record(folder: Path) -> Path:
    """Beside a model's folder: the names of the files that the latest download fetched."""
    return folder.with_name(f".{folder.name}.files")


# From the console.


@dataclass(frozen=True)
class WorkerSettings:
    """The model's settings that the step loop reads."""

    cpu_float32: bool = True
    draft_tokens: int | None = None
    image_cache_mb: int = 0
    image_cache_minutes: float = 0
    kv_bits: float | None = None
    kv_group_size: int = 64
    kv_key_bits: int | None = None
    kv_scheme: str = "uniform"
    kv_start: int = 0
    kv_value_bits: int | None = None
    max_concurrent: int = 1
    prefill_step_size: int = 256
    prefix_cache: bool = True
    speculation: str = "off"
    ssd_cache: bool = False
    w8a8: str = "off"
    weight_bits: int | None = None


@dataclass(frozen=True)
class CacheLimits:
    """In bytes: the size of all models' SSD caches together, and the disk to keep free."""

    cap: float
    floor: float


@dataclass(frozen=True)
class CacheConfig:
    folder: str
    # What the folder's entries were made with, to be written beside them.
    identity: dict[str, Any]
    limits: CacheLimits
    ram_bytes: int
    # Entries in RAM give way to keep this much of the machine's memory free.
    reserve_bytes: int
    # Under an `Allowance`, the cache in RAM may take all that this leaves, not only `ram_bytes`.
    is_automatic: bool = False


@dataclass(frozen=True)
class Config:
    """The first command that the step loop gets."""

    weights: str
    kind: str
    # Some rerankers are language models.
    generates: bool
    context_length: int | None
    settings: WorkerSettings
    cache: CacheConfig
    drafter: str | None = None
    adapter: AdapterConfig | None = None
    # The marker that closes the family's reasoning. It never ends a reply.
    reasoning_close: str = ""
    recipe: Recipe | None = None
    # Values that the engine is to read as if the model's config.json had them.
    config_overrides: dict[str, Any] = field(default_factory=dict)
    membership: Membership | None = None


@dataclass(frozen=True)
class ServerConfig:
    """The first command that mlx-vlm's own server gets. It takes its options from the environment."""

    socket: str
    environment: dict[str, str]
    cpu_float32: bool


@dataclass(frozen=True)
class ClearCache:
    # For a rank on another machine. The console deletes the files on its own.
    on_ssd: bool = False


Command = Config | ServerConfig | CacheLimits | ClearCache


# From a worker, about itself.


@dataclass(frozen=True)
class Status:
    """Sent whenever it changes. Memory is in bytes, and None is unknown."""

    active: int | None = None
    cached: int | None = None
    peak: int | None = None
    hot_cache: int | None = None
    image_cache: int | None = None
    live_kv: int | None = None
    # The engine's own account of its load.
    stage: str | None = None
    percent: float | None = None


@dataclass(frozen=True)
class CacheChange:
    written_bytes: int = 0
    evicted_entries: int = 0
    found_damage: bool = False
    folder_vanished: bool = False
    warning: Message | None = None


@dataclass(frozen=True)
class CacheCleared:
    """The answer to `ClearCache`: what was queued for the disk has been written."""


@dataclass(frozen=True)
class Replayed:
    """A reply that was decoded without speculation, and what lookup would have made of it."""

    plain_steps: int
    # An estimate, in plain steps.
    cost: float

    @property
    def saved_steps(self) -> float:
        return self.plain_steps - self.cost


@dataclass(frozen=True)
class CpuPath:
    active: bool
    # Why it is not active, or not as fast as it could be.
    reason: Message | None = None
    blas: str | None = None
    blas_version: str | None = None
    # The processor family whose code OpenBLAS has chosen.
    blas_kernel: str | None = None
    decode_kernel: bool | None = None
    fused_kernels: bool | None = None
    float32: bool = False
    device: Literal["CPU", "GPU"] = "CPU"


@dataclass(frozen=True)
class KvSize:
    bytes_per_token: int
    fixed_bytes: int
    layers: int
    quantized_layers: int
    # The shortest prefill step in which MLX fuses attention. 0 if all steps are alike in that.
    fused_from: int = 0


@dataclass(frozen=True)
class Weights:
    bytes: int
    dtypes: list[str]
    bits: list[int]


@dataclass(frozen=True)
class ToolFormat:
    """What the engine can read of a model's replies. None: it cannot parse its calls."""

    parser: str | None
    call_start: str | None
    # The checkpoint itself says how its reasoning is marked.
    own_reasoning: bool = False
    # Its opening and closing marker, if its config names them.
    markers: list[str] = field(default_factory=list)


@dataclass
class Facts:
    """What a worker has measured of itself. None is unknown, as much is on a server."""

    cpu_path: CpuPath | None = None
    runs_loop: bool = False
    kv: KvSize | None = None
    weights: Weights | None = None
    tools: ToolFormat | None = None
    w8a8_layers: int | None = None
    drafter_bytes: int | None = None

    def additions(self) -> list[str]:
        """What the console has put between the engine and its requests."""
        has_cpu_path = bool(self.cpu_path and self.cpu_path.active)
        present = {"cpu_path": has_cpu_path, STEP_LOOP: self.runs_loop}
        return [name for name, is_present in present.items() if is_present]


@dataclass(frozen=True)
class Report:
    """Sent once the model has answered for the first time."""

    packages: dict[str, str] = field(default_factory=dict)
    # The values that are really in effect, and why any differs from what was asked.
    observed: dict[SettingName, object] = field(default_factory=dict)
    notes: dict[SettingName, Message] = field(default_factory=dict)
    facts: Facts = field(default_factory=Facts)
    # The control tokens and image placeholders, which a message quotes with `texts.QUOTE_MARK`.
    control_tokens: list[str] = field(default_factory=list)
    # The variables of a `ServerConfig` that the server has never read.
    unread: list[str] = field(default_factory=list)


# How a job ends.


@dataclass(frozen=True)
class Probed:
    packages: dict[str, str]
    # The folder of mlx-vlm, then those of mlx.
    code: list[str]
    # Why the step loop cannot run on it, why lookup cannot, and why the CPU path is off.
    loop_problem: Message | None = None
    lookup_problem: Message | None = None
    cpu_problem: Message | None = None


@dataclass(frozen=True)
class Quantized:
    pass


@dataclass(frozen=True)
class Failed:
    message: Message


Event = Report | Status | CacheChange | CacheCleared | Replayed | Probed | Quantized | Failed
