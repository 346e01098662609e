"""Checkpoints with few weights and 16 wide heads, so that a prompt decides most of their memory.

python -m benchmarks.wide_models FOLDER
"""

import sys
from pathlib import Path

from support import architectures, checkpoints

heads = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128}
experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
experts |= {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
window = {"sliding_window": 512, "sliding_window_pattern": 2}
hybrid = checkpoints.hybrid_decoder() | heads | {"num_hidden_layers": 6}
hybrid["rope_parameters"] |= {"mrope_section": [6, 5, 5]}
latent = {"num_attention_heads": 16, "num_key_value_heads": 16, "kv_lora_rank": 512}
for name, config in {
    "plain": checkpoints.decoder(model_type="llama", **heads),
    "hybrid": checkpoints.with_vision("qwen3_5", hybrid),
    "sliding": checkpoints.decoder(6, model_type="gemma3_text", **window, **heads),
    "moe": checkpoints.decoder(model_type="qwen3_moe", **experts, **heads),
    "mla": architectures.latent("deepseek_v3") | latent,
}.items():
    architectures.write(Path(sys.argv[1]) / name, config)
