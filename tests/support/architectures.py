"""Tiny random checkpoints of the architectures that people run. Run as a script: it imports mlx.

python -m support.architectures FOLDER
"""

import sys
from pathlib import Path

from support import checkpoints  # first, since it loads the BLAS ahead of mlx

# isort: split
import mlx.core as mx
from mlx.utils import tree_flatten

from support.checkpoints import TOKENS, decoder

WINDOW = {"sliding_window": 48, "sliding_window_pattern": 2}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
EXPERTS |= {"moe_intermediate_size": 64, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
EXPERTS |= {"routed_scaling_factor": 1.0, "norm_topk_prob": True}
LATENT = {"kv_lora_rank": 128, "q_lora_rank": 64, "num_key_value_heads": 2, "v_head_dim": 64}
LATENT |= {"qk_nope_head_dim": 64, "qk_rope_head_dim": 64}


def gemma4(**changes):
    own = {"global_head_dim": 128, "vocab_size_per_layer_input": len(TOKENS)}
    own |= {"use_double_wide_mlp": False, "tie_word_embeddings": True}
    return decoder(6, model_type="gemma4_text", **WINDOW, **own, **changes)


def latent(model_type, **changes):
    config = decoder(model_type=model_type, **EXPERTS, **LATENT, **changes)
    del config["head_dim"]
    return config


def qwen_experts():
    text = checkpoints.hybrid_decoder() | {"model_type": "qwen3_5_moe_text", "num_experts": 4}
    text |= {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
    return checkpoints.with_vision("qwen3_5_moe", text | {"shared_expert_intermediate_size": 64})


def lfm2():
    blocks = {"block_dim": 128, "block_ff_dim": 128, "block_multiple_of": 32}
    blocks |= {"block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": False}
    layers = {"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": [1, 3]}
    own = {"conv_L_cache": 3, "conv_bias": False, "norm_eps": 1e-5, "tie_word_embeddings": True}
    return decoder(model_type="lfm2", **blocks, **layers, **own)


def nemotron():
    mamba = {"mamba_num_heads": 4, "mamba_head_dim": 32, "ssm_state_size": 32, "n_groups": 1}
    mamba |= {"conv_kernel": 4, "use_conv_bias": True, "hybrid_override_pattern": "M*M*M-"}
    unbiased = dict.fromkeys(("attention_bias", "mamba_proj_bias", "mlp_bias", "use_bias"), False)
    return decoder(6, model_type="nemotron_h", layer_norm_epsilon=1e-5, **mamba, **unbiased)


def configs():
    scaled = {"rope_type": "default", "rope_theta": 10000.0, "llama_4_scaling_beta": 0.1}
    scaled["original_max_position_embeddings"] = 256
    alternating = {"sliding_window": 48, "layer_types": ["sliding_attention", "full_attention"] * 2}
    glm = {"use_qk_norm": True, "attention_bias": True, "partial_rotary_factor": 0.5}
    return {
        "llama": decoder(model_type="llama"),
        "gemma3": decoder(model_type="gemma3_text", **WINDOW),
        "gemma4": gemma4(num_kv_shared_layers=0, hidden_size_per_layer_input=0),
        "gemma4-shared": gemma4(num_kv_shared_layers=2, hidden_size_per_layer_input=32),
        "gpt-oss": decoder(
            model_type="gpt_oss", num_local_experts=4, num_experts_per_tok=2, **alternating
        ),
        "qwen3.5-moe": qwen_experts(),
        "glm4-moe": decoder(model_type="glm4_moe", rope_scaling=None, **EXPERTS, **glm),
        "glm4-moe-lite": latent("glm4_moe_lite"),
        "deepseek-v3": latent("deepseek_v3"),
        "ministral3": decoder(model_type="ministral3", rope_parameters=scaled),
        "lfm2": lfm2(),
        "nemotron-h": nemotron(),
    }


def write(folder, config, words=None, writes=None):
    """The model writes only the tokens in the mask `writes`: by default, so few that it repeats itself."""
    if writes is None:
        writes = mx.array([token in set("abcde") for token in TOKENS])
    model = checkpoints.build(f"models.{config['model_type']}", config)
    weights = dict(tree_flatten(model.parameters()))
    for name, array in weights.items():
        if name.endswith("lm_head.weight"):
            weights[name] = array * writes[:, None]
        elif name.endswith("embed_tokens.weight") and config.get("tie_word_embeddings"):
            weights[name] = array * mx.where(writes, 0.3, 0.03)[:, None]
        elif name.endswith("gate.weight") and not array.any():  # a router would tie
            weights[name] = 0.1 * mx.random.normal(array.shape)
    checkpoints.save(folder, config, weights, words)


if __name__ == "__main__":
    for name, config in configs().items():
        write(Path(sys.argv[1]) / name, config)
