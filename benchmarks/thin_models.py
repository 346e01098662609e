"""Checkpoints with SmolLM2's tokenizer and so few layers that a turn is mostly bookkeeping.

python -m benchmarks.thin_models SMOLLM2_FOLDER FOLDER
"""

import sys
from pathlib import Path

from support import architectures, checkpoints  # first, since they load the BLAS ahead of mlx

# isort: split
import mlx.core as mx
from transformers import AutoTokenizer

source, root = map(Path, sys.argv[1:])
words = AutoTokenizer.from_pretrained(source, model_max_length=262_144)
words.chat_template = checkpoints.PLAIN_TEMPLATE
spelled = words.convert_ids_to_tokens(range(len(words)))
writes = mx.array([token.isascii() and token.isalpha() for token in spelled])
# One layer attends to the whole prompt, with 1 kB of KV for each token. It is the last, and the
# engine computes that layer's attention only for a prompt's last token, so a cold prefill is quick.
shape = {"vocab_size": len(words), "num_key_value_heads": 2, "max_position_embeddings": 262_144}
shape["eos_token_id"] = words.eos_token_id

recurrent = checkpoints.hybrid_decoder() | shape | {"num_hidden_layers": 2}
hybrid = checkpoints.with_vision("qwen3_5", recurrent) | {"vocab_size": len(words)}
window = {"sliding_window": 1024, "sliding_window_pattern": 2}
for name, config in {
    "plain": checkpoints.decoder(1, model_type="llama", **shape),
    "hybrid": hybrid,
    "sliding": checkpoints.decoder(2, model_type="gemma3_text", **window, **shape),
}.items():
    architectures.write(root / name, config, words, writes)
