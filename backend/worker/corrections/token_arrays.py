"""Embed arrays of token ids. The console sends each as the object {"tokens": [...]}."""

from typing import Any

from mlx_vlm.server import embeddings

from ..hooks import Function, Setup, wrap


class AlreadyTokenized:
    """Stands in for a tokenizer, where the texts are lists of ids."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.model_max_length = tokenizer.model_max_length

    def __call__(self, rows: list[list[int]], return_tensors: str | None = None, **_: Any) -> Any:
        return self._tokenizer.pad({"input_ids": rows}, return_tensors=return_tensors)


def install(setup: Setup) -> None:
    @wrap(embeddings, "_normalize_input")
    def read_input(original: Function, value: Any) -> Any:
        if isinstance(value, list) and isinstance(value[0], dict):
            return [("text", item["tokens"]) for item in value]
        return original(value)

    @wrap(embeddings, "_embed")
    def embed(original: Function, model: Any, processor: Any, texts: list[Any]) -> Any:
        if isinstance(texts[0], list):
            processor = AlreadyTokenized(getattr(processor, "tokenizer", processor))
        return original(model, processor, texts)
