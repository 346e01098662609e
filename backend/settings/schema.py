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
from .options import GENERATING, Option, Settings

BUILTIN_ENGINE = "builtin"

UNIFORM_BITS = (2, 3, 4, 5, 6, 8)
TURBOQUANT_BITS = (1, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 8)
# mode: the bits and group size that it fixes
FIXED_WEIGHT_MODES = {"mxfp4": (4, 32), "mxfp8": (8, 32), "nvfp4": (4, 16)}
ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", re.ASCII)
PROFILE_NAME = re.compile(r"[\w.-]{1,50}")

READING_TEXT = (*GENERATING, "embedding", "reranker")
EVERY_KIND = (*READING_TEXT, "transcription")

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
        CACHE, "Prefix cache",
        "Reuses the KV cache of a prompt's start, so that a conversation's next turn prefills only what is new.",
        variable="APC_ENABLED", off=False)] = True
    ssd_cache: Annotated[bool, Option(
        CACHE, "SSD cache", "Also writes cached prompts to disk, so that they survive reloads and restarts.",
        variable="APC_DISK_ENABLED", needs=STEP_LOOP, off=False, under="prefix_cache")] = True
    hot_cache_gb: Annotated[float | None, Field(ge=0, le=4096), Option(
        CACHE, "RAM for the cache (GB)",
        "The most RAM that cached prompts may take. Automatic uses what is free under the memory limit, "
        "and releases it when a request or another model needs it.",
        needs="APC_MEMORY_MAX_GB", under="prefix_cache", unset="automatic")] = None
    image_cache_mb: Annotated[int, Field(ge=0, le=100_000), Option(
        CACHE, "RAM for encoded images (MB)",
        "Keeps the vision encoder's output, so that an image that is sent again is not encoded again. 0 keeps none.",
        needs=STEP_LOOP, off=0, kinds=("vision",))] = 512
    image_cache_minutes: Annotated[float, Field(gt=0, le=100_000), Option(
        CACHE, "Keep encoded images (minutes)", "An encoded image is dropped once it has been unused for this long.",
        under="image_cache_mb", kinds=("vision",))] = 30

    kv_bits: Annotated[float | None, Option(
        KV, "KV bits",
        "Quantizes the KV cache, so that long prompts take less memory. Below 4 bits, replies tend to loop.",
        choices=TURBOQUANT_BITS, variable="KV_BITS", common=True)] = None
    kv_scheme: Annotated[str, Option(
        KV, "KV scheme",
        "Uniform takes 2, 3, 4, 5, 6 or 8 bits. TurboQuant also takes 1 bit and half bits, "
        "and is very slow without a GPU.",
        choices=("uniform", "turboquant"), variable="KV_QUANT_SCHEME",
        under="kv_bits")] = "uniform"
    kv_group_size: Annotated[int, Option(
        KV, "KV group size",
        "How many values share one scale in the uniform scheme. Smaller groups are more exact, and take more memory.",
        choices=(32, 64, 128), variable="KV_GROUP_SIZE",
        under="kv_bits", idle_when=("kv_scheme", "turboquant"))] = 64
    kv_key_bits: Annotated[int | None, Option(
        KV, "KV key bits", "With TurboQuant, gives the cache's keys their own number of bits.",
        choices=(1, *UNIFORM_BITS), variable="KV_KEY_BITS",
        under="kv_bits", idle_when=("kv_scheme", "uniform"), unset="as KV bits")] = None
    kv_value_bits: Annotated[int | None, Option(
        KV, "KV value bits", "With TurboQuant, gives the cache's values their own number of bits.",
        choices=(1, *UNIFORM_BITS), variable="KV_VALUE_BITS", needs="KV_KEY_BITS",
        under="kv_bits", idle_when=("kv_scheme", "uniform"), unset="as KV bits")] = None
    kv_start: Annotated[int, Field(ge=0, le=100_000_000), Option(
        KV, "KV starting length (tokens)",
        "Only a prompt of at least this length has its KV cache quantized. 0 quantizes every prompt's.",
        needs=STEP_LOOP, under="kv_bits")] = 0

    weight_bits: Annotated[int | None, Option(
        WEIGHTS, "Weight bits",
        "Runs the model from a quantized copy, which is made at the next load. The original files are not changed.",
        choices=UNIFORM_BITS, common=True)] = None
    weight_mode: Annotated[str, Option(
        WEIGHTS, "Weight mode",
        "The copy's number format. Affine takes any bits. mxfp4 needs 4 bits and a group size of 32, "
        "mxfp8 needs 8 and 32, and nvfp4 needs 4 and 16.",
        choices=("affine", *FIXED_WEIGHT_MODES), under="weight_bits")] = "affine"
    weight_group_size: Annotated[int, Option(
        WEIGHTS, "Weight group size",
        "How many weights share one scale. Smaller groups are more exact, and make a larger copy.",
        choices=(16, 32, 64, 128), under="weight_bits")] = 64
    adapter: Annotated[str | None, Field(min_length=1, max_length=4096), Option(
        WEIGHTS, "LoRA adapter",
        "The id or the absolute path of an adapter to apply to this model, as saved by mlx-lm or PEFT.",
        needs=STEP_LOOP, unset="none")] = None
    w8a8: Annotated[str, Option(
        WEIGHTS, "W8A8 prefill",
        "Prefills in INT8, which needs the w8a8 extra and an Apple M5 or newer. Auto uses it where it is "
        "available. On makes the load fail where it is not.",
        choices=("auto", "on", "off"), needs=STEP_LOOP, off="off", platform="darwin")] = "auto"

    speculation: Annotated[str, Option(
        SPECULATION, "Speculation method",
        "Drafts several tokens and verifies them in one step, to decode faster. Lookup copies its drafts from "
        "the prompt and earlier replies. DFlash and MTP need a draft model.",
        choices=("off", "lookup", "dflash", "mtp"), common=True, engines="mlx-vlm")] = "off"
    draft_model: Annotated[str | None, Field(min_length=1, max_length=4096), Option(
        SPECULATION, "Draft model",
        "The id or the absolute path of a DFlash or MTP model that was made for this model.",
        under="speculation", idle_when=("speculation", "lookup"), unset="none")] = None
    draft_tokens: Annotated[int | None, Field(ge=1, le=31), Option(
        SPECULATION, "Tokens per draft",
        "The most tokens to draft in one step. Automatic allows 31 for lookup, or the draft model's block size.",
        needs="MLX_VLM_DRAFT_BLOCK_SIZE", under="speculation", unset="automatic")] = None

    engine: Annotated[str, Field(min_length=1, max_length=100), Option(
        ENGINE, "Engine", "The mlx-vlm version, or other server, that runs this model.",
        kinds=READING_TEXT)] = BUILTIN_ENGINE
    machines: Annotated[list[str], Field(max_length=15), Option(
        ENGINE, "Machines", "Other machines to split the model across. This machine always runs a share too.",
        engines="builtin", unset="this one alone")] = Field(default_factory=list)
    kind: Annotated[Literal["text", "vision", "embedding", "reranker", "transcription"] | None, Option(
        ENGINE, "Kind", "What the model is used for. Set this only if the console has detected the wrong kind.",
        choices=EVERY_KIND, kinds=EVERY_KIND, unset="as detected")] = None
    pooling: Annotated[str | None, Option(
        ENGINE, "Pooling",
        "How an embedding model combines its tokens' vectors into one. Set this if the model's files do not say.",
        choices=POOLINGS, needs=STEP_LOOP, kinds=("embedding",), unset="the model's own")] = None
    max_concurrent: Annotated[int, Field(ge=1, le=256), Option(
        ENGINE, "Concurrent requests",
        "How many requests the model works on at once. Further requests wait in a queue.",
        common=True, kinds=EVERY_KIND)] = 16
    prefill_step_size: Annotated[int, Field(ge=16, le=65536), Option(
        ENGINE, "Prefill step (tokens)",
        "How much of a prompt is computed in one step. Smaller steps take less memory, "
        "and let a cancelled request stop sooner.",
        variable="PREFILL_STEP_SIZE",
    )] = 2048 if sys.platform == "darwin" else 256
    context_length: Annotated[int | None, Field(ge=16, le=100_000_000), Option(
        ENGINE, "Context window (tokens)",
        "The most tokens that a request may have, with its reply. A longer chat or completion prompt is refused, "
        "never truncated.",
        needs=STEP_LOOP, common=True, kinds=READING_TEXT, unset="the model's own")] = None
    cpu_float32: Annotated[bool, Option(
        ENGINE, "Float32 on a Linux CPU",
        "Converts 16-bit weights to float32 at load. A CPU runs them many times faster, in twice the memory.",
        off=False, kinds=EVERY_KIND, engines="mlx-vlm", platform="linux")] = True

    temperature: Annotated[float | None, Field(ge=0, le=2), Option(
        REPLIES, "Temperature",
        "Higher values make replies more varied, and 0 always takes the likeliest token. "
        "A request's own value overrides this and the other sampling values.",
        live=True, common=True, unset="the model's own")] = None
    top_p: Annotated[float | None, Field(gt=0, le=1), Option(
        REPLIES, "Top p", "Samples only from the likeliest tokens whose probabilities add up to this value.",
        live=True, common=True, unset="the model's own")] = None
    top_k: Annotated[int | None, Field(ge=0, le=1000), Option(
        REPLIES, "Top k", "Samples only from this many of the likeliest tokens. 0 means all tokens.",
        live=True, common=True, unset="the model's own")] = None
    min_p: Annotated[float | None, Field(ge=0, le=1), Option(
        REPLIES, "Min p", "Leaves out each token whose probability is below this fraction of the likeliest token's.",
        live=True, unset="the model's own")] = None
    repetition_penalty: Annotated[float | None, Field(gt=0, le=10), Option(
        REPLIES, "Repetition penalty",
        "A value above 1 discourages tokens that are already in the prompt or the reply.",
        live=True, unset="the model's own")] = None
    presence_penalty: Annotated[float | None, Field(ge=-2, le=2), Option(
        REPLIES, "Presence penalty", "A value above 0 discourages tokens that are already in the reply.",
        live=True, unset="the model's own")] = None
    frequency_penalty: Annotated[float | None, Field(ge=-2, le=2), Option(
        REPLIES, "Frequency penalty", "A value above 0 discourages a token more each time that the reply uses it.",
        live=True, unset="the model's own")] = None
    max_tokens: Annotated[int | None, Field(ge=1, le=10_000_000), Option(
        REPLIES, "Output limit (tokens)",
        "The longest reply, for requests that set no limit. Without any limit, a reply may fill the context "
        "window, but is stopped after 8,192 tokens if it is looping.",
        live=True, common=True, unset="remaining context")] = None
    thinking: Annotated[str, Option(
        REPLIES, "Thinking",
        "Whether the model reasons before it answers, for requests that do not say. Auto leaves that to the "
        "chat template. Forced also starts the reply with the reasoning tag.",
        choices=("auto", "off", "on", "forced"), live=True, common=True)] = "auto"
    thinking_budget: Annotated[int | None, Field(ge=0, le=10_000_000), Option(
        REPLIES, "Thinking budget (tokens)", "After this many tokens of reasoning, the model is made to answer.",
        live=True, unset="no limit")] = None
    template_variables: Annotated[dict[str, JsonValue], Field(max_length=100), Option(
        REPLIES, "Template variables",
        "Variables for the chat template, as a JSON object. A request's chat_template_kwargs override them.",
        live=True, unset="none", example='{"reasoning_effort": "high"}')] = Field(default_factory=dict)
    max_image_pixels: Annotated[int | None, Field(ge=256, le=1_000_000_000), Option(
        REPLIES, "Largest image (pixels)",
        "Width times height, such as 1000000. A larger image is scaled down, and then takes fewer tokens "
        "in most models.",
        live=True, kinds=("vision",), unset="no limit")] = None
    rescue_loops: Annotated[str, Option(
        REPLIES, "Rescue looping replies",
        "When a reply starts to repeat itself, removes the repeats and continues it differently. Reasoning "
        "rescues only the model's reasoning, and all also rescues answers and tool calls. Both continue a "
        "reply that ends with reasoning and no answer.",
        choices=("off", "reasoning", "all"), live=True, engines="step loop")] = "reasoning"
    stop_loops: Annotated[bool, Option(
        REPLIES, "Stop looping replies",
        "Ends a looping reply that is not rescued, with the finish reason 'repetition'.",
        live=True)] = False

    aliases: Annotated[list[str], Field(max_length=100), Option(
        SERVING, "Aliases",
        "Other names by which requests can ask for this model, separated by commas. "
        "A * matches any text, as in claude-*.",
        live=True, kinds=EVERY_KIND, unset="none")] = Field(default_factory=list)
    profiles: Annotated[dict[str, dict[str, JsonValue]], Field(max_length=50), Option(
        SERVING, "Profiles",
        "Named sets of reply defaults. A request for the model ID:name gets that set, with no second load.",
        live=True, unset="none", example='{"think": {"thinking": "on"}}')] = Field(default_factory=dict)
    pinned: Annotated[bool, Option(
        SERVING, "Pinned",
        "Loads the model when the console starts, and never unloads it for being idle or to make room for another.",
        live=True, common=True, kinds=EVERY_KIND)] = False
    idle_unload_minutes: Annotated[float | None, Field(gt=0, le=1_000_000), Option(
        SERVING, "Unload when idle (minutes)",
        "Frees the model's memory after this long without a request. The next request loads the model again.",
        live=True, common=True, kinds=EVERY_KIND, idle_when=("pinned", True), unset="never")] = None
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
        LIMITS, "Memory limit (GB)",
        "The most memory that all loaded models may take together. Automatic is the working set that Metal "
        "recommends on a Mac, and 80% of the RAM on Linux.",
        live=True, common=True, unset="automatic")] = None
    ssd_cache_gb: Annotated[float, Field(ge=0, le=1_000_000), Option(
        LIMITS, "SSD cache size (GB)",
        "The most disk space for the cached prompts of all models. The least recently used are deleted first.",
        live=True, common=True)] = 20
    min_free_disk_gb: Annotated[float, Field(ge=0, le=1_000_000), Option(
        LIMITS, "Keep free on disk (GB)",
        "The SSD cache shrinks, or stops writing, to leave this much of the disk free.",
        live=True)] = 2
    max_queue: Annotated[int, Field(ge=0, le=100_000), Option(
        LIMITS, "Queue length", "How many requests may wait for each model. Further requests get the status 429.",
        live=True, common=True)] = 64
    keep_alive_seconds: Annotated[float, Field(ge=0.05, le=600), Option(
        LIMITS, "Keep-alive (seconds)",
        "How often a stream with no tokens to send gets a keep-alive event, so that its client does not time out.",
        live=True)] = 5
    stall_seconds: Annotated[float, Field(gt=0, le=1_000_000), Option(
        LIMITS, "Stall time (seconds)",
        "A model's process is restarted if it has work to do and makes no progress for this long.",
        live=True)] = 300
    spare_worker: Annotated[bool, Option(
        LIMITS, "Spare worker",
        "While a model is loaded, keeps an idle process ready, so that the next load or reload starts sooner.",
        live=True)] = True

    store_bodies: Annotated[bool, Option(
        LOG, "Store prompts and replies",
        "When this is off, the log keeps only counts and timings, so requests cannot be searched, "
        "replayed or diagnosed.",
        live=True, common=True)] = True
    retention_days: Annotated[float, Field(gt=0, le=36_500), Option(
        LOG, "Keep for (days)", "Requests, worker logs and memory samples are deleted once they are this old.",
        live=True, common=True)] = 30
    retention_mb: Annotated[float, Field(ge=1, le=10_000_000), Option(
        LOG, "Database size (MB)",
        "Above this size, the oldest requests are deleted, starting with the API key whose requests take most space.",
        live=True)] = 2000

    allow_remote_images: Annotated[bool, Option(
        ACCESS, "Fetch image URLs",
        "Lets a request give an image by its URL. Any client can then make this machine fetch any http(s) address.",
        live=True)] = False
    allowed_origins: Annotated[list[str], Field(max_length=100), Option(
        ACCESS, "Allowed origins",
        "The web pages that may call /v1 and /ollama from a browser (CORS), separated by commas, "
        "such as http://localhost:3000.",
        live=True, common=True, unset="none")] = Field(default_factory=list)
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
