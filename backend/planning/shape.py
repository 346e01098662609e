"""What a model's configuration says about the memory of a prompt, before anything is measured."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ..catalog.checkpoint import Model
from ..settings.schema import ModelSettings

# For a configuration that names its sizes in words that are not known here.
USUAL_HEAD_SIZE = 128
# Each recurrent layer's state has about this many values for each hidden unit.
STATE_PER_HIDDEN_UNIT = 128
# The engine leaves the last layer's KV unquantized, if there are more layers than this.
FEWEST_LAYERS_TO_SPARE_ONE = 2

FULL, SLIDING, RECURRENT, STATELESS = "full", "sliding", "recurrent", "stateless"


@dataclass(frozen=True)
class Shape:
    hidden: int
    heads: int
    head_size: int
    # The width of the feed-forward layers that one token passes through.
    inner: int
    layers: list[str]
    window: int
    # The values that one token adds to a full layer's cache, and to a sliding one's.
    full_values: int
    sliding_values: int
    # With latent attention (MLA), the values that a step expands each earlier token to.
    expanded_values: int

    def kv_bytes_per_token(self, value_bytes: int, settings: ModelSettings | None = None) -> float:
        """Unquantized without `settings`."""
        full = self.layers.count(FULL)
        if settings is None or not settings.kv_bits:
            return full * self.full_values * value_bytes
        bits = (settings.kv_key_bits or settings.kv_bits) + (
            settings.kv_value_bits or settings.kv_bits
        )
        group = settings.kv_group_size if settings.kv_scheme == "uniform" else self.head_size
        quantized_bytes = bits / 2 / 8 + 2 * value_bytes / group
        spared = int(len(self.layers) > FEWEST_LAYERS_TO_SPARE_ONE and self.layers[-1] == FULL)
        return self.full_values * ((full - spared) * quantized_bytes + spared * value_bytes)

    def for_one_of(self, ranks: int) -> "Shape":
        """Ranks divide the heads. A latent cache serves all heads, so each rank has it whole."""
        is_latent = bool(self.expanded_values)
        return replace(
            self,
            heads=max(1, self.heads // ranks),
            inner=self.inner // ranks,
            full_values=self.full_values if is_latent else self.full_values // ranks,
            sliding_values=self.sliding_values // ranks,
            expanded_values=self.expanded_values // ranks,
        )

    def fixed_bytes(self, value_bytes: int) -> int:
        windows = self.layers.count(SLIDING) * self.window * self.sliding_values * value_bytes
        return windows + self.layers.count(RECURRENT) * self.hidden * STATE_PER_HIDDEN_UNIT * 4


def shape_of(model: Model) -> Shape:
    def size(*keys: str) -> int:
        """The first that it has. Some models give a size for each layer."""
        for value in map(model.text_value, keys):
            sizes = value if isinstance(value, list) else [value]
            largest = max((one for one in sizes if isinstance(one, int)), default=0)
            if largest > 0:
                return largest
        return 0

    hidden = size("hidden_size", "d_model", "n_embd", "dim")
    heads = size("num_attention_heads", "n_heads", "n_head") or 1
    head_size = size("head_dim") or hidden // heads or USUAL_HEAD_SIZE
    kv_heads = size("num_key_value_heads", "n_kv_heads", "num_kv_heads")
    kv_heads = kv_heads or (1 if model.text_value("multi_query") else heads)
    full_heads = size("num_global_key_value_heads") or kv_heads
    full_values = 2 * full_heads * (size("global_head_dim") or head_size)
    expanded_values = 0
    if size("kv_lora_rank"):
        full_values = size("kv_lora_rank") + size("qk_rope_head_dim")
        expanded_values = heads * (size("qk_nope_head_dim") + size("v_head_dim"))
    experts = size("num_experts_per_tok", "top_k_experts") + size("n_shared_experts")
    expert_width = size("moe_intermediate_size", "intermediate_size")
    count = size("num_hidden_layers", "n_layers", "n_layer", "num_layers")
    layers = _layers(model, count, size)
    # A 0 here is meant, and must not give way to the architecture's default.
    nested = model.config.get("text_config")
    shared = (nested if isinstance(nested, dict) else model.config).get("num_kv_shared_layers")
    if not isinstance(shared, int):
        shared = size("num_kv_shared_layers")
    return Shape(
        hidden=hidden,
        heads=heads,
        head_size=size("global_head_dim") or head_size,
        inner=max(experts * expert_width, size("intermediate_size", "block_ff_dim") or 4 * hidden),
        layers=layers[: len(layers) - shared],
        window=size("sliding_window") if SLIDING in layers else 0,
        full_values=full_values,
        sliding_values=2 * kv_heads * head_size,
        expanded_values=expanded_values,
    )


def _layers(model: Model, count: int, size: Callable[[str], int]) -> list[str]:
    named = model.text_value("layer_types") or model.text_value("layers_block_type")
    if isinstance(named, list):
        return [_layer_named(str(name)) for name in named]
    letters = model.text_value("hybrid_override_pattern")
    if isinstance(letters, str | list):
        return [{"*": FULL, "M": RECURRENT}.get(str(letter), STATELESS) for letter in letters]
    full_ones = model.text_value("full_attn_idxs")
    if isinstance(full_ones, list):
        return [FULL if index in full_ones else RECURRENT for index in range(count)]
    for key, other in (("full_attention_interval", RECURRENT), ("sliding_window_pattern", SLIDING)):
        if size(key):
            return [other if (index + 1) % size(key) else FULL for index in range(count)]
    return [FULL] * count


def _layer_named(name: str) -> str:
    if "sliding" in name:
        return SLIDING
    if name in ("full_attention", "attention", "chunked_attention"):
        return FULL
    return STATELESS if name in ("mlp", "moe") else RECURRENT
