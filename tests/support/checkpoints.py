"""Tiny checkpoints that run on the real engine. Run as a script, since it imports mlx.

The random ones write nonsense letters and never stop. The `agent` is trained for a few seconds
to give scripted replies: reasoning, tool calls, loops.
"""

import copy
import importlib
import json
import random
import sys
import tempfile
from pathlib import Path

from mlx_console.backend.worker.cpu import libraries

libraries.preload(tempfile.gettempdir())

import mlx.core as mx  # noqa: E402
import mlx.nn as nn  # noqa: E402
import mlx.optimizers  # noqa: E402
from mlx.utils import tree_flatten  # noqa: E402
from tokenizers import Tokenizer, decoders, models, pre_tokenizers  # noqa: E402
from transformers import PreTrainedTokenizerFast  # noqa: E402

from support import script  # noqa: E402

CONTROL = ["<|pad|>", "<|im_start|>", "<|im_end|>", "<|mask|>", "<|vision_start|>"]
CONTROL += ["<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TOKENS = CONTROL + sorted(pre_tokenizers.ByteLevel.alphabet())
END = TOKENS.index("<|im_end|>")

TURNS = """
{%- for message in messages -%}
{%- if message.content == 'break the template' %}{{ raise_exception('no such turn') }}{% endif -%}
<|im_start|>{{ message.role }}{{ '\\n' }}
{%- if message.content is string %}{{ message.content }}
{%- else %}{% for part in message.content or [] %}
{%- if 'image' in part.type %}<|vision_start|><|image_pad|><|vision_end|>
{%- else %}{{ part.text }}{% endif %}{% endfor %}{% endif -%}
CALLS<|im_end|>{{ '\\n' }}
{%- endfor -%}
{%- if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif -%}
"""
PLAIN_TEMPLATE = TURNS.replace("CALLS", "")
# The engine picks its qwen3_coder parser by this format in the template.
TOOL_TEMPLATE = (
    "{%- if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool.function.name }}: "
    "{{ tool.function.description }}\n{% endfor %}<|im_end|>\n{% endif -%}"
) + TURNS.replace(
    "CALLS",
    "{% for call in message.tool_calls or [] %}<tool_call>\n<function={{ call.function.name }}>"
    "</function></tool_call>{% endfor %}",
)


def decoder(layers=4, **changes):
    return {
        "vocab_size": len(TOKENS),
        "num_hidden_layers": layers,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "max_position_embeddings": 16384,
        "rope_theta": 10000.0,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "eos_token_id": END,
    } | changes


def hybrid_decoder():
    rope = {"type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.25}
    linear = {f"linear_num_{side}_heads": 2 for side in ("key", "value")}
    linear |= {f"linear_{side}_head_dim": 32 for side in ("key", "value")}
    return decoder(
        model_type="qwen3_5_text",
        full_attention_interval=2,
        linear_conv_kernel_dim=4,
        rope_parameters=rope | {"mrope_section": [3, 3, 2]},
        **linear,
    )


def with_vision(model_type, text, **vision):
    names = ("vision_start", "vision_end", "image", "video")
    tower = {"depth": 2, "num_heads": 2, "hidden_size": 64, "intermediate_size": 64}
    tower |= {"out_hidden_size": 128, "patch_size": 16, "num_position_embeddings": 64}
    return {
        "model_type": model_type,
        "text_config": text,
        "vision_config": {"model_type": model_type, **tower, **vision},
        "vocab_size": len(TOKENS),
        "eos_token_id": [END],
        **{f"{name}_token_id": 4 + offset for offset, name in enumerate(names)},
    }


def vision_decoder():
    rope = {"type": "default", "mrope_section": [12, 10, 10]}
    seeing = decoder(model_type="qwen3_vl_text", rope_scaling=rope)
    return with_vision("qwen3_vl", seeing, deepstack_visual_indexes=[0])


def tokenizer(template=PLAIN_TEMPLATE, words=()):
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(TOKENS)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(CONTROL)
    core.add_tokens(list(words))
    return PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, eos_token="<|im_end|>", pad_token="<|pad|>"
    )


def build(module, config, seed=0):
    mx.random.seed(seed)
    package = importlib.import_module(f"mlx_vlm.{module}")
    return package.Model(package.ModelConfig.from_dict(copy.deepcopy(config)))


def random_weights(module, config, seed=0, damping=1.0):
    """Damped layers leave each token to decide the next, so that a drafter is often right."""
    weights = dict(tree_flatten(build(module, config, seed).parameters()))
    letters = mx.array([token.isascii() and token.isalpha() for token in TOKENS])
    for name, array in weights.items():
        if name.endswith("lm_head.weight"):
            weights[name] = array * letters[:, None]
        elif name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            weights[name] = array * damping
    return weights


def save(folder, config, weights, words=None):
    folder.mkdir(parents=True)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config))
    if "dflash_config" not in config and "mtp" not in config["model_type"]:
        (words or tokenizer()).save_pretrained(folder)
    if "vision_config" in config:
        processor = {"processor_class": "Qwen3VLProcessor", "patch_size": 16, "merge_size": 2}
        processor |= {"image_processor_type": "Qwen2VLImageProcessor", "temporal_patch_size": 2}
        processor |= {"min_pixels": 64 * 64, "max_pixels": 256 * 256}
        processor |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))


def write_random(root):
    plain = decoder(model_type="qwen3")
    hybrid = with_vision("qwen3_5", hybrid_decoder())
    for name, module, config, options in (
        ("text", "qwen3", plain, {}),
        ("other", "qwen3", plain, {"seed": 1}),
        ("hybrid", "qwen3_5", hybrid, {}),
        ("vision", "qwen3_vl", vision_decoder(), {}),
        ("damped", "qwen3", plain, {"damping": 0.05}),
        ("damped-hybrid", "qwen3_5", hybrid, {"damping": 0.05}),
    ):
        save(root / name, config, random_weights(f"models.{module}", config, **options))
    write_drafters(root)


def write_drafters(root):
    mtp = {"model_type": "qwen3_5_mtp", "block_size": 3}
    mtp["text_config"] = hybrid_decoder() | {"mtp_num_hidden_layers": 1}
    weights = random_weights("speculative.drafters.qwen3_5_mtp", mtp, damping=0.05)
    weights["fc.weight"] = mx.eye(128, 256)  # pass the token's embedding straight on
    save(root / "mtp", mtp, weights)

    dflash = decoder(1, model_type="qwen3", block_size=3, num_target_layers=4)
    dflash["layer_types"] = ["full_attention"]
    # It guesses what follows its mask token, so the mask is a letter that the target writes.
    for name, target in (("dflash", "damped"), ("dflash-hybrid", "damped-hybrid")):
        dflash["dflash_config"] = {"mask_token_id": cycling_token(root / target)}
        dflash["dflash_config"]["target_layer_ids"] = [0, 2]
        module = "speculative.drafters.qwen3_dflash"
        save(root / name, dflash, random_weights(module, dflash, damping=0.05))


def cycling_token(folder):
    from mlx_vlm import generate, load

    model, processor = load(str(folder))
    prompt = "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"
    return TOKENS.index(generate(model, processor, prompt, max_tokens=40).text[-1])


def write_agent(folder):
    words = tokenizer(TOOL_TEMPLATE, script.WORDS)
    config = decoder(2, model_type="qwen3", vocab_size=len(words), hidden_size=64)
    model = build("models.qwen3", config)
    shuffle = random.Random(0)

    def batch():
        rows = []
        for prompt, reply in script.lessons(shuffle, words):
            asked = words.encode(prompt)
            rows.append((asked + words.encode(reply), len(asked)))
        width = max(len(ids) for ids, _ in rows)
        taught = [[start <= i < len(ids) for i in range(1, width)] for ids, start in rows]
        return mx.array([ids + [0] * (width - len(ids)) for ids, _ in rows]), mx.array(taught)

    def loss(ids, taught):
        logits = model.language_model(ids[:, :-1]).logits
        return (nn.losses.cross_entropy(logits, ids[:, 1:]) * taught).sum() / taught.sum()

    steps = 250
    optimizer = mlx.optimizers.Adam(mlx.optimizers.cosine_decay(6e-3, steps, 3e-4))
    for _ in range(steps):
        error, gradients = nn.value_and_grad(model, loss)(*batch())
        optimizer.update(model, mlx.optimizers.clip_grad_norm(gradients, 1)[0])
        mx.eval(model.parameters(), optimizer.state)
    assert error < 0.02, f"the agent did not learn its script: loss {error}"
    save(folder, config, dict(tree_flatten(model.parameters())), words)
    # A second end token, which only generation_config.json names.
    ends = [END, words.convert_tokens_to_ids(script.SECOND_END)]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))


if __name__ == "__main__":
    write_random(Path(sys.argv[1]))
    write_agent(Path(sys.argv[1]) / "agent")
