"""Two like checkpoints with few weights, 16 heads and 32 kB of KV for each token. Run as a script.

python -m support.wide FOLDER
"""

import sys
from pathlib import Path

from support import architectures, checkpoints

heads = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128}
for name in ("wide", "twin"):
    config = checkpoints.decoder(2, model_type="llama", **heads)
    architectures.write(Path(sys.argv[1]) / name, config)
