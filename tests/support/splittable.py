"""Random checkpoints whose heads divide by two and by four. Run as a script: it imports mlx.

python -m support.splittable FOLDER [large]
"""

import sys
from pathlib import Path

from support import architectures, checkpoints  # first, since they load the BLAS ahead of mlx

# isort: split
import mlx.core as mx

HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 32}
HEADS |= {"intermediate_size": 256, "num_hidden_layers": 4}
# 400 MB.
LARGE = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 8}
LARGE |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 64}
# As Llama 3's does, it writes the time into every prompt.
DATED = "{{ strftime_now('%H') }}" + checkpoints.TOOL_TEMPLATE


def write(folder, config, template=checkpoints.TOOL_TEMPLATE):
    """It writes any letter, so that a wrong sum soon shows in its text."""
    letters = mx.array([token.isascii() and token.isalpha() for token in checkpoints.TOKENS])
    mx.random.seed(0)
    architectures.write(folder, config, checkpoints.tokenizer(template), letters)


def main(root, size="tiny"):
    qwen = checkpoints.decoder(model_type="qwen3")
    if size == "large":
        write(root / "large", qwen | LARGE)
        return
    known = architectures.configs()
    write(root / "qwen3", qwen | HEADS)
    write(root / "dated", qwen | HEADS, DATED)
    for name in ("llama", "gpt-oss", "glm4-moe"):
        write(root / name, known[name] | HEADS)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
