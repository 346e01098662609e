"""Embedding models of each kind, and their vectors by sentence-transformers on PyTorch.

The tests do not install PyTorch. To make `data/embedding_vectors.json` again, in an environment with
sentence-transformers, from `tests/`: `python -m support.embedders > data/embedding_vectors.json`.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy
from safetensors.numpy import save_file

from . import public_models

TEXTS = [
    "A quiet Harbour.",
    "data:image/svg+xml;utf8,<svg width='4'/> is its address.",
    "柏林是德国的首都。",
    " ".join(f"Crate {number} holds {number * 37 % 90} red apples." for number in range(9)),
    " ".join(f"Tram {number} leaves at {number * 7 % 24} for the coast." for number in range(90)),
]
# The file keeps this many values of each vector, and its length.
KEPT_VALUES = 32
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
WIDTH, INNER, HEADS, VOCABULARY = 64, 96, 2, 30522
TINY = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_attention_heads": HEADS}
TINY |= {"vocab_size": VOCABULARY, "num_hidden_layers": 3, "pad_token_id": 0}
DECODER = TINY | {"num_key_value_heads": HEADS, "head_dim": WIDTH // HEADS, "rms_norm_eps": 1e-6}
DECODER |= {"max_position_embeddings": 400, "rope_theta": 10000.0, "tie_word_embeddings": True}
QWEN_NORMS = ("input", "post_attention")


def write_json(file, value):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink(missing_ok=True)  # it may be a link into the Hugging Face cache
    file.write_text(json.dumps(value))


def write_weights(file, shapes, norms_at=1.0):
    chance, weights = numpy.random.default_rng(0), {}
    for name, shape in shapes.items():
        centre = norms_at if "norm" in name.lower() and name.endswith("weight") else 0
        weights[name] = chance.normal(centre, 0.15, shape).astype("float32")
    save_file(weights, file, {"format": "pt"})


def write_modules(folder, width, pooling, dense=(), normalize=True):
    """`dense` has each module's output width and activation."""
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": width} | pooling)
    for outputs, activation in dense:
        path, has_bias = f"{len(modules)}_Dense", activation != "linear.Identity"
        config = {"in_features": width, "out_features": outputs, "bias": has_bias}
        config["activation_function"] = f"torch.nn.modules.{activation}"
        write_json(folder / path / "config.json", config)
        shapes = {"linear.weight": (outputs, width)} | (
            {"linear.bias": outputs} if has_bias else {}
        )
        write_weights(folder / path / "model.safetensors", shapes)
        modules.append((path, "Dense"))
        width = outputs
    if normalize:
        modules.append((f"{len(modules)}_Normalize", "Normalize"))
    listed = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (path, kind) in enumerate(modules)
    ]
    write_json(folder / "modules.json", listed)


def write_tiny(folder, config, shapes, layer, layers="layers", norms_at=1.0):
    """With MiniLM's tokenizer."""
    write_json(folder / "config.json", config)
    for number in range(config["num_hidden_layers"]):
        shapes = shapes | {f"{layers}.{number}.{name}": shape for name, shape in layer.items()}
    shapes.pop("layers.0.attn_norm.weight", None)  # ModernBERT's first layer has none
    write_weights(folder / "model.safetensors", shapes, norms_at)
    for name in TOKENIZER_FILES:
        shutil.copy(folder.parent / "mean" / name, folder)
    words = json.loads((folder / "tokenizer_config.json").read_text())
    words |= {"tokenizer_class": "PreTrainedTokenizerFast"}
    words |= {"model_input_names": ["input_ids", "attention_mask"]}
    write_json(folder / "tokenizer_config.json", words)


def write_decoder(folder, config, norms, norms_at=1.0):
    layer = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    layer |= {f"self_attn.{name}_norm": WIDTH // HEADS for name in "qk"}
    layer |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (INNER, WIDTH))
    layer |= {"mlp.down_proj": (WIDTH, INNER)} | {f"{name}_layernorm": WIDTH for name in norms}
    shapes = {"embed_tokens.weight": (VOCABULARY, WIDTH), "norm.weight": WIDTH}
    layer = {f"{name}.weight": shape for name, shape in layer.items()}
    config = DECODER | config
    if "rope_parameters" in config:
        del config["rope_theta"]
    write_tiny(folder, config, shapes, layer, norms_at=norms_at)


def write_gemma(folder, is_bidirectional):
    config = {"model_type": "gemma3_text", "sliding_window": 16, "sliding_window_pattern": 3}
    config |= {"query_pre_attn_scalar": 32, "rope_local_base_freq": 10000.0}
    config["use_bidirectional_attention"] = is_bidirectional
    norms = ("input", "post_attention", "pre_feedforward", "post_feedforward")
    write_decoder(folder, config, norms, norms_at=0)


def write_modernbert(folder):
    config = TINY | {"model_type": "modernbert", "local_attention": 16}
    shapes = {"embeddings.tok_embeddings.weight": (VOCABULARY, WIDTH)}
    shapes |= dict.fromkeys(("embeddings.norm.weight", "final_norm.weight"), WIDTH)
    layer = {"attn.Wqkv": (3 * WIDTH, WIDTH), "attn.Wo": (WIDTH, WIDTH), "attn_norm": WIDTH}
    layer |= {"mlp.Wi": (2 * INNER, WIDTH), "mlp.Wo": (WIDTH, INNER), "mlp_norm": WIDTH}
    layer = {f"{name}.weight": shape for name, shape in layer.items()}
    write_tiny(folder, config | {"max_position_embeddings": 400}, shapes, layer)


def write_roberta(folder):
    config = TINY | {"model_type": "roberta", "max_position_embeddings": 514, "type_vocab_size": 1}
    tables = {"word": VOCABULARY, "position": 514, "token_type": 1}
    shapes = {f"embeddings.{name}_embeddings.weight": (n, WIDTH) for name, n in tables.items()}
    shapes |= {f"embeddings.LayerNorm.{part}": WIDTH for part in ("weight", "bias")}
    square = ("self.query", "self.key", "self.value", "output.dense")
    parts = {f"attention.{name}": (WIDTH, WIDTH) for name in square}
    parts |= {"intermediate.dense": (INNER, WIDTH), "output.dense": (WIDTH, INNER)}
    parts |= dict.fromkeys(("attention.output.LayerNorm", "output.LayerNorm"), (WIDTH,))
    layer = {f"{name}.weight": shape for name, shape in parts.items()}
    layer |= {f"{name}.bias": shape[0] for name, shape in parts.items()}
    write_tiny(folder, config | {"layer_norm_eps": 1e-5}, shapes, layer, "encoder.layer")


def write_all(root):
    """Returns the models' names."""
    for name in ("mean", "cls", "dense", "prompted"):
        public_models.link_model("minilm", root / name)
    write_modules(root / "cls", 384, {"pooling_mode_cls_token": True}, normalize=False)
    write_modules(root / "dense", 384, {"pooling_mode": "mean"}, [(96, "activation.Tanh")])
    write_json(root / "dense/sentence_bert_config.json", {"max_seq_length": 48})
    several = {"pooling_mode": ["max", "weightedmean", "mean_sqrt_len_tokens"]}
    write_modules(root / "prompted", 384, several | {"include_prompt": False}, normalize=False)
    prompts = {"prompts": {"query": "Find this: "}, "default_prompt_name": "query"}
    write_json(root / "prompted/config_sentence_transformers.json", prompts)

    mean, last = {"pooling_mode_mean_tokens": True}, {"pooling_mode_lasttoken": True}
    write_decoder(root / "last-token", {"model_type": "qwen3"}, QWEN_NORMS)
    write_modules(root / "last-token", WIDTH, last)
    # As Transformers 5 saves them.
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
    sliding = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}
    for name, config in (("sliding", sliding), ("bidirectional", sliding | {"is_causal": False})):
        write_decoder(root / name, {"model_type": "qwen3"} | rope | config, QWEN_NORMS)
        write_modules(root / name, WIDTH, mean)
    write_gemma(root / "gemma", is_bidirectional=True)
    write_modules(root / "gemma", WIDTH, mean, [(n * WIDTH, "linear.Identity") for n in (4, 1)])
    write_gemma(root / "causal-gemma", is_bidirectional=False)
    write_modules(root / "causal-gemma", WIDTH, last)
    write_modernbert(root / "modernbert")
    write_modules(root / "modernbert", WIDTH, mean)
    write_roberta(root / "plain-roberta")
    tiny = [
        "last-token",
        "sliding",
        "bidirectional",
        "gemma",
        "causal-gemma",
        "modernbert",
        "plain-roberta",
    ]
    return ["mean", "cls", "dense", "prompted", *tiny]


def summary(vector):
    values = [*vector[:KEPT_VALUES], *vector[-KEPT_VALUES // 4 :], numpy.linalg.norm(vector)]
    return [round(float(value), 5) for value in values]


if __name__ == "__main__":
    from sentence_transformers import SentenceTransformer

    with tempfile.TemporaryDirectory() as scratch:
        lines = []
        for name in write_all(Path(scratch)):
            model = SentenceTransformer(str(Path(scratch, name)))
            vectors = [summary(vector) for vector in model.encode(TEXTS)]
            lines.append(f"{json.dumps(name)}: {json.dumps(vectors)}")
    print("{" + ",\n".join(lines) + "}")
