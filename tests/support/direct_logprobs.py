"""A prompt's logprobs from one pass of the model in plain MLX, with no cache and no steps."""

import mlx.core as mx
from mlx_vlm import load


class Direct:
    def __init__(self, folder):
        model, processor = load(str(folder))
        model.set_dtype(mx.float32)
        self._language = getattr(model, "language_model", model)
        self.tokenizer = getattr(processor, "tokenizer", processor)

    def table(self, ids):
        """A row for what follows each token."""
        logits = self._language(mx.array([ids])).logits[0]
        return logits - mx.logsumexp(logits, axis=-1, keepdims=True)

    def of(self, ids):
        """For each token after the first."""
        return self.table(ids)[mx.arange(len(ids) - 1), mx.array(ids[1:])].tolist()
