"""Every setting, declared once."""

import re
import sys
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue

from ..common.units import GB
from ..common.validation import check_template_variables
from ..errors import InvalidSetting, about_field
from ..wire import STEP_LOOP, CacheLimits
from ..wire.embedding import POOLINGS
from ..wire.messages import Message
from .options import Option, Settings

BUILTIN_ENGINE = "builtin"

UNIFORM_BITS = (2, 3, 4, 5, 6, 8)
TURBOQUANT_BITS = (1, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 8)
# mode: the bits and group size that it fixes
FIXED_WEIGHT_MODES = {"mxfp4": (4, 32), "mxfp8": (8, 32), "nvfp4": (4, 16)}
ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", re.ASCII)
PROFILE_NAME = re.compile(r"[\w.-]{1,50}")

CACHE = "Cache"
KV = "KV quantization"
WEIGHTS = "Weights"
SPECULATION = "Speculative decoding"
ENGINE = "Engine"
REPLIES = "Reply defaults"
SERVING = "Serving"
LIMITS = "Limits"
LOG = "Request log"
ACCESS = "Access"


class ModelSettings(Settings):
    # fmt: off
    prefix_cache: Annotated[bool, Option(
        CACHE, "Prefix cache", "Reuse the computed start of a prompt that was seen before.",
        variable="APC_ENABLED", off=False)] = True
    ssd_cache: Annotated[bool, Option(
        CACHE, "SSD cache", "Also keep it on disk, where it outlives reloads and restarts.",
        variable="APC_DISK_ENABLED", needs=STEP_LOOP, off=False, under="prefix_cache")] = True
    hot_cache_gb: Annotated[float | None, Field(ge=0, le=4096), Option(
        CACHE, "RAM for the cache (GB)", "Automatic is what the memory limit leaves, given back on demand.",
        needs="APC_MEMORY_MAX_GB", under="prefix_cache", unset="automatic")] = None
    image_cache_mb: Annotated[int, Field(ge=0, le=100_000), Option(
        CACHE, "RAM for encoded images (MB)", "An image that is held here is not encoded again.",
        needs=STEP_LOOP, off=0)] = 512
    image_cache_minutes: Annotated[float, Field(gt=0, le=100_000), Option(
        CACHE, "Keep encoded images (minutes)", "An image that is unused for this long is dropped.",
        under="image_cache_mb")] = 30

    kv_bits: Annotated[float | None, Option(
        KV, "KV bits", "Fewer bits save memory on long prompts. Below 4, models tend to loop.",
        choices=TURBOQUANT_BITS, variable="KV_BITS")] = None
    kv_scheme: Annotated[str, Option(
        KV, "Scheme", "Uniform takes 2 to 8 whole bits. TurboQuant is very slow without a GPU.",
        choices=("uniform", "turboquant"), variable="KV_QUANT_SCHEME",
        under="kv_bits")] = "uniform"
    kv_group_size: Annotated[int, Option(
        KV, "Group size", "Values that share a scale, in the uniform scheme. Smaller is more exact.",
        choices=(32, 64, 128), variable="KV_GROUP_SIZE",
        under="kv_bits")] = 64
    kv_key_bits: Annotated[int | None, Option(
        KV, "Key bits", "Bits for keys alone. TurboQuant only.", choices=(1, *UNIFORM_BITS),
        variable="KV_KEY_BITS", under="kv_bits", unset="as KV bits")] = None
    kv_value_bits: Annotated[int | None, Option(
        KV, "Value bits", "Bits for values alone. TurboQuant only.", choices=(1, *UNIFORM_BITS),
        variable="KV_VALUE_BITS", needs="KV_KEY_BITS", under="kv_bits", unset="as KV bits")] = None
    kv_start: Annotated[int, Field(ge=0, le=100_000_000), Option(
        KV, "Starting length (tokens)", "Shorter prompts are not quantized, in either scheme.",
        needs=STEP_LOOP, under="kv_bits")] = 0

    weight_bits: Annotated[int | None, Option(
        WEIGHTS, "Weight bits", "Make a quantized copy once, and run on it. The original stays.",
        choices=UNIFORM_BITS)] = None
    weight_mode: Annotated[str, Option(
        WEIGHTS, "Mode", "mxfp4 needs 4 bits in groups of 32, mxfp8 8 in 32, and nvfp4 4 in 16.",
        choices=("affine", *FIXED_WEIGHT_MODES), under="weight_bits")] = "affine"
    weight_group_size: Annotated[int, Option(
        WEIGHTS, "Group size", "Weights that share a scale. Smaller is more exact, and larger on disk.",
        choices=(16, 32, 64, 128), under="weight_bits")] = 64
    adapter: Annotated[str | None, Field(min_length=1, max_length=4096), Option(
        WEIGHTS, "LoRA adapter", "An id or an absolute path, in mlx-lm's layout or PEFT's.",
        needs=STEP_LOOP, unset="none")] = None
    w8a8: Annotated[str, Option(
        WEIGHTS, "W8A8 prefill", "INT8 prefill on an Apple M5 or newer. With on, a load fails without it.",
        choices=("auto", "on", "off"), needs=STEP_LOOP, off="off")] = "auto"

    speculation: Annotated[str, Option(
        SPECULATION, "Method",
        "Lookup drafts from the prompt and from earlier replies. DFlash and MTP need a draft model.",
        choices=("off", "lookup", "dflash", "mtp"))] = "off"
    draft_model: Annotated[str | None, Field(min_length=1, max_length=4096), Option(
        SPECULATION, "Draft model", "An id or an absolute path. The list has those that fit this model.",
        under="speculation", unset="none")] = None
    draft_tokens: Annotated[int | None, Field(ge=1, le=31), Option(
        SPECULATION, "Tokens per draft", "The most tokens that are guessed in one step.",
        needs="MLX_VLM_DRAFT_BLOCK_SIZE", under="speculation", unset="automatic")] = None

    engine: Annotated[str, Field(min_length=1, max_length=100), Option(
        ENGINE, "Engine", "The mlx-vlm version, or other server, that runs this model.",
    )] = BUILTIN_ENGINE
    machines: Annotated[list[str], Field(max_length=15), Option(
        ENGINE, "Machines", "Those that join this one, each with a share of the model.",
        unset="this one alone")] = Field(default_factory=list)
    kind: Annotated[Literal["text", "vision", "embedding", "reranker", "transcription"] | None, Option(
        ENGINE, "Kind", "Set it if the model was taken for the wrong kind.",
        choices=("text", "vision", "embedding", "reranker", "transcription"), unset="as detected")] = None
    pooling: Annotated[str | None, Option(
        ENGINE, "Pooling", "How an embedding model makes one vector, if its files do not say.",
        choices=POOLINGS, needs=STEP_LOOP, unset="the model's")] = None
    max_concurrent: Annotated[int, Field(ge=1, le=256), Option(
        ENGINE, "Concurrent requests", "Further requests wait in the queue.")] = 16
    prefill_step_size: Annotated[int, Field(ge=16, le=65536), Option(
        ENGINE, "Prefill step (tokens)", "Smaller steps need less memory and stop sooner on Cancel.",
        variable="PREFILL_STEP_SIZE",
    )] = 2048 if sys.platform == "darwin" else 256
    context_length: Annotated[int | None, Field(ge=16, le=100_000_000), Option(
        ENGINE, "Context window (tokens)", "Longer prompts are refused, never cut.",
        needs=STEP_LOOP, unset="the model's")] = None
    cpu_float32: Annotated[bool, Option(
        ENGINE, "Float32 on a Linux CPU", "Many times faster, for twice the memory of 16-bit weights.",
        off=False)] = True

    temperature: Annotated[float | None, Field(ge=0, le=2), Option(
        REPLIES, "Temperature", "For requests that give none. 0 always takes the likeliest token.",
        live=True, unset="the model's")] = None
    top_p: Annotated[float | None, Field(gt=0, le=1), Option(
        REPLIES, "Top p", "Sample from the likeliest tokens that add up to this share.",
        live=True, unset="the model's")] = None
    top_k: Annotated[int | None, Field(ge=0, le=1000), Option(
        REPLIES, "Top k", "Sample from this many of the likeliest tokens. 0 means all.",
        live=True, unset="the model's")] = None
    min_p: Annotated[float | None, Field(ge=0, le=1), Option(
        REPLIES, "Min p", "Leave out the tokens below this share of the likeliest one's probability.",
        live=True, unset="the model's")] = None
    repetition_penalty: Annotated[float | None, Field(gt=0, le=10), Option(
        REPLIES, "Repetition penalty", "Above 1 discourages each token of the prompt and the reply so far.",
        live=True, unset="the model's")] = None
    presence_penalty: Annotated[float | None, Field(ge=-2, le=2), Option(
        REPLIES, "Presence penalty", "Above 0 discourages each token that the reply has used.",
        live=True, unset="the model's")] = None
    frequency_penalty: Annotated[float | None, Field(ge=-2, le=2), Option(
        REPLIES, "Frequency penalty", "Above 0 discourages a token more, each time that the reply uses it.",
        live=True, unset="the model's")] = None
    max_tokens: Annotated[int | None, Field(ge=1, le=10_000_000), Option(
        REPLIES, "Output limit (tokens)", "For requests that give none. With no limit, a loop ends at 8,192.",
        live=True, unset="the room that is left")] = None
    thinking: Annotated[str, Option(
        REPLIES, "Thinking",
        "For requests that do not say. Auto is the template's default. Forced opens the reasoning tag.",
        choices=("auto", "off", "on", "forced"), live=True)] = "auto"
    thinking_budget: Annotated[int | None, Field(ge=0, le=10_000_000), Option(
        REPLIES, "Thinking budget (tokens)", "Reasoning is closed after this many tokens.",
        live=True, unset="no limit")] = None
    template_variables: Annotated[dict[str, JsonValue], Field(max_length=100), Option(
        REPLIES, "Template variables", "Defaults for chat_template_kwargs, as a JSON object.",
        live=True, unset="none")] = Field(default_factory=dict)
    max_image_pixels: Annotated[int | None, Field(ge=256, le=1_000_000_000), Option(
        REPLIES, "Largest image (pixels)",
        "Width times height, such as 1000000. A larger image is scaled down. Most models then take fewer tokens.",
        live=True, unset="no limit")] = None
    rescue_loops: Annotated[str, Option(
        REPLIES, "Rescue looping replies",
        "Take the repeats out and go on differently. All includes answers and tool calls. "
        "Unless off, a turn with nothing but reasoning is continued.",
        choices=("off", "reasoning", "all"), live=True)] = "reasoning"
    stop_loops: Annotated[bool, Option(
        REPLIES, "Stop looping replies", "End those that are not rescued, with the finish reason 'repetition'.",
        live=True)] = False

    aliases: Annotated[list[str], Field(max_length=100), Option(
        SERVING, "Aliases", "Other names for this model, with commas between. A * matches anything.",
        live=True, unset="none")] = Field(default_factory=list)
    profiles: Annotated[dict[str, dict[str, JsonValue]], Field(max_length=50), Option(
        SERVING, "Profiles", "Other reply defaults, by name. ID:name serves them from the same worker.",
        live=True, unset="none")] = Field(default_factory=dict)
    pinned: Annotated[bool, Option(
        SERVING, "Pinned", "Load at start, and never unload to make room or when idle.",
        live=True)] = False
    idle_unload_minutes: Annotated[float | None, Field(gt=0, le=1_000_000), Option(
        SERVING, "Unload when idle (minutes)", "The next request loads it again.",
        live=True, unset="never")] = None
    # fmt: on

    def check_together(self) -> None:
        if self.kv_bits and self.kv_scheme == "uniform":
            if self.kv_bits not in UNIFORM_BITS:
                raise InvalidSetting(
                    Message(
                        "The uniform scheme takes 2, 3, 4, 5, 6 or 8 bits. Choose turboquant for "
                        "others."
                    ),
                    "kv_bits",
                )
            for name in ("kv_key_bits", "kv_value_bits"):
                if getattr(self, name) not in (None, self.kv_bits):
                    raise InvalidSetting(
                        Message(
                            "The engine runs {name} only with kv_scheme=turboquant.", name=name
                        ),
                        name,
                    )
        if self.weight_bits:
            self._check_weight_mode()
        if self.uses_draft_model and not self.draft_model:
            raise InvalidSetting(
                Message("{speculation} needs a draft_model.", speculation=self.speculation),
                "draft_model",
            )
        if len(set(self.machines)) < len(self.machines):
            raise InvalidSetting(
                Message("A machine is named twice, and each runs one rank of a model."), "machines"
            )
        problem = check_template_variables(self.template_variables)
        if problem:
            raise InvalidSetting(about_field("template_variables", problem), "template_variables")
        if any(not 0 < len(alias.strip()) <= 200 or "," in alias for alias in self.aliases):
            raise InvalidSetting(
                Message("An alias has 1 to 200 characters and no comma."), "aliases"
            )
        for name, values in self.profiles.items():
            self._check_profile(name, values)

    def _check_profile(self, name: str, values: dict[str, Any]) -> None:
        if not PROFILE_NAME.fullmatch(name):
            raise InvalidSetting(
                Message(
                    "A profile's name has 1 to 50 letters, digits, dots, dashes or underscores, "
                    "and '{name}' does not.",
                    name=name[:60],
                ),
                "profiles",
            )
        try:
            allowed = self.reply_defaults()
            for setting in values:
                if setting not in allowed:
                    raise InvalidSetting(
                        Message(
                            "'{setting}' is not a reply default. Those are {allowed}.",
                            setting=setting[:60],
                            allowed=allowed,
                        )
                    )
            self.under_profile(values)
        except InvalidSetting as error:
            raise InvalidSetting(
                Message("In the profile '{name}': {problem}", name=name, problem=error.message),
                "profiles",
            ) from error

    @classmethod
    def reply_defaults(cls) -> list[str]:
        return [name for name, option in cls.options.items() if option.group == REPLIES]

    def under_profile(self, values: dict[str, Any]) -> Self:
        if not values:
            return self
        variables = dict(self.template_variables)
        if "thinking" in values:  # the model's variable would overrule it
            variables.pop("enable_thinking", None)
        return self.changed({"profiles": {}, "template_variables": variables} | values)

    def _check_weight_mode(self) -> None:
        if self.weight_mode not in FIXED_WEIGHT_MODES:
            if self.weight_group_size == 16:
                raise InvalidSetting(
                    Message("affine takes groups of 32, 64 or 128."), "weight_group_size"
                )
            return
        names = ("weight_bits", "weight_group_size")
        for name, fixed in zip(names, FIXED_WEIGHT_MODES[self.weight_mode], strict=True):
            if getattr(self, name) != fixed:
                raise InvalidSetting(
                    Message(
                        "{weight_mode} needs {name}={fixed}.",
                        weight_mode=self.weight_mode,
                        name=name,
                        fixed=fixed,
                    ),
                    name,
                )

    @property
    def uses_draft_model(self) -> bool:
        return self.speculation in ("dflash", "mtp")

    @classmethod
    def off_value(cls, name: str) -> Any:
        off = cls.options[name].off
        return cls.model_fields[name].default if off is ... else off

    def matters(self, name: str) -> bool:
        """False for an option whose parent is off."""
        parent = self.options[name].under
        return parent is None or getattr(self, parent) != self.off_value(parent)

    def at_load(self) -> dict[str, Any]:
        """The values that a worker is started with."""
        return {name: getattr(self, name) for name, o in self.options.items() if not o.live}


class ConsoleSettings(Settings):
    # fmt: off
    memory_limit_gb: Annotated[float | None, Field(gt=0, le=100_000), Option(
        LIMITS, "Memory limit (GB)", "For all models. Automatic is Metal's working set, or 80% of a Linux machine.",
        live=True, unset="automatic")] = None
    ssd_cache_gb: Annotated[float, Field(ge=0, le=1_000_000), Option(
        LIMITS, "SSD cache size (GB)", "For all models together. The least recently used goes first.",
        live=True)] = 20
    min_free_disk_gb: Annotated[float, Field(ge=0, le=1_000_000), Option(
        LIMITS, "Keep free on disk (GB)", "The SSD cache gives way to keep this much free.",
        live=True)] = 2
    max_queue: Annotated[int, Field(ge=0, le=100_000), Option(
        LIMITS, "Queue length", "Requests that may wait for each model. Any more get a 429.",
        live=True)] = 64
    keep_alive_seconds: Annotated[float, Field(ge=0.05, le=600), Option(
        LIMITS, "Keep-alive (seconds)", "How often a waiting stream is told that work goes on.",
        live=True)] = 5
    stall_seconds: Annotated[float, Field(gt=0, le=1_000_000), Option(
        LIMITS, "Stall time (seconds)", "A worker with work and no progress for this long is replaced.",
        live=True)] = 300
    spare_worker: Annotated[bool, Option(
        LIMITS, "Spare worker", "While a model is loaded, hold a process ready for quick reloads.",
        live=True)] = True

    store_bodies: Annotated[bool, Option(
        LOG, "Store prompts and replies", "Off keeps only figures: no search, replay or diagnosis.",
        live=True)] = True
    retention_days: Annotated[float, Field(gt=0, le=36_500), Option(
        LOG, "Keep for (days)", "Older requests, worker logs and memory samples are deleted.",
        live=True)] = 30
    retention_mb: Annotated[float, Field(ge=1, le=10_000_000), Option(
        LOG, "Database size (MB)", "Above it, the key that takes most loses its oldest requests.",
        live=True)] = 2000

    allow_remote_images: Annotated[bool, Option(
        ACCESS, "Fetch image URLs", "Lets any client make this machine fetch any http(s) address.",
        live=True)] = False
    allowed_origins: Annotated[list[str], Field(max_length=100), Option(
        ACCESS, "Allowed origins", "Web pages that may call /v1 and /ollama, such as http://localhost:3000.",
        live=True, unset="none")] = Field(default_factory=list)
    # fmt: on

    def cache_limits(self) -> CacheLimits:
        return CacheLimits(cap=self.ssd_cache_gb * GB, floor=self.min_free_disk_gb * GB)

    def check_together(self) -> None:
        for origin in self.allowed_origins:
            if not ORIGIN.fullmatch(origin):
                raise InvalidSetting(
                    Message(
                        "'{origin}' is not an origin. Give a scheme and host with no path, such as "
                        "http://localhost:3000.",
                        origin=origin,
                    ),
                    "allowed_origins",
                )
