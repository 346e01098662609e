"""Two rerankers, and their scores by Transformers on PyTorch.

The tests do not install PyTorch. To make `data/rerank_scores.json` again, in an environment with
torch and transformers, from `tests/`: `python -m support.rerankers > data/rerank_scores.json`.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from . import public_models

QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "柏林是德国的首都。",
    "",
    "About half of the people in Berlin live alone.",
    "The people of Berlin are many. " + "Its trams and trains run through the night. " * 80,
    *(f"Berlin has {number} districts where people live." for number in range(2, 8)),
]
# The window of the tiny one, so that the long document is cut in both.
WINDOW = 512
INSTRUCTION = "Given a question, find the passage that answers it"
# Qwen3-Reranker's published prompt.
OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


def write(root):
    public_models.link_files(*public_models.CROSS_ENCODER, root / "cross")
    _write_judge(root / "Tiny-Reranker")


def _write_judge(folder):
    """Qwen3-Reranker's architecture, with random weights and SmolLM2's tokenizer."""
    width, vocabulary, noise = 64, 49152, numpy.random.RandomState(0)
    shapes = {"embed_tokens": (vocabulary, width), "norm": (width,)}
    for layer in ("layers.0", "layers.1"):
        for name in (
            "input_layernorm",
            "post_attention_layernorm",
            "self_attn.q_norm",
            "self_attn.k_norm",
        ):
            shapes[f"{layer}.{name}"] = (width,)
        for name in (
            "self_attn.q",
            "self_attn.k",
            "self_attn.v",
            "self_attn.o",
            "mlp.gate",
            "mlp.up",
            "mlp.down",
        ):
            shapes[f"{layer}.{name}_proj"] = (width, width)
    weights = {}
    for name, shape in shapes.items():
        mean = 1 if len(shape) == 1 else 0
        weights[f"model.{name}.weight"] = noise.normal(mean, 0.15, shape).astype("float32")
    folder.mkdir(parents=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = {
        "model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "vocab_size": vocabulary,
        "num_hidden_layers": 2, "hidden_size": width, "intermediate_size": width, "head_dim": width,
        "num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": WINDOW,
        "rope_theta": 1000000.0, "rms_norm_eps": 1e-6, "tie_word_embeddings": True, "eos_token_id": 2,
    }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(public_models.MODELS["smollm"][0], file), folder / file)


def _cross_encoder_scores(folder):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    for document in DOCUMENTS:
        pair = tokenizer([QUERY], [document], truncation=True, return_tensors="pt")
        yield model(**pair).logits.sigmoid().item()


def _judge_scores(folder):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    opening, closing = tokenizer.encode(OPENING), tokenizer.encode(CLOSING)
    answers = tokenizer.convert_tokens_to_ids(["no", "yes"])
    for document in DOCUMENTS:
        pair = f"<Instruct>: {INSTRUCTION}\n<Query>: {QUERY}\n<Document>: {document}"
        body = tokenizer.encode(pair)[: WINDOW - len(opening) - len(closing)]
        logits = model(torch.tensor([opening + body + closing])).logits[0, -1]
        yield logits[answers].softmax(0)[1].item()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch))
        scores = {
            "cross": list(_cross_encoder_scores(Path(scratch, "cross"))),
            "Tiny-Reranker": list(_judge_scores(Path(scratch, "Tiny-Reranker"))),
        }
    print(json.dumps(scores, indent=1))
