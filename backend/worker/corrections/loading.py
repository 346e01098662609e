"""Load checkpoints as they are saved today.

The engine misses the RoPE values where Transformers 5 writes them, and fails on a conversion that has
kept its vision config and none of the files for images.
"""

import json
from pathlib import Path
from typing import Any

from mlx_vlm import utils
from transformers import AutoTokenizer

from ..hooks import Function, Setup, wrap

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def install(setup: Setup) -> None:
    own_folder = setup.config.environment.get("MLX_VLM_PRELOAD_MODEL")

    @wrap(utils, "load_config")
    def override(original: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        config = original(path, *args, **kwargs)
        is_own = str(path) == own_folder  # and not a drafter's
        return config | setup.config.config_overrides if is_own else config

    if not setup.config.is_vision_model:
        _do_without_image_files()


def _do_without_image_files() -> None:
    @wrap(utils, "load_processor")
    def load_tokenizer_alone(original: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        folder = Path(path)
        has_tower = json.loads((folder / "config.json").read_bytes()).get("vision_config")
        if not has_tower or any((folder / name).is_file() for name in PROCESSOR_FILES):
            return original(path, *args, **kwargs)
        utils.AutoProcessor = AutoTokenizer
        tokenizer = original(path, *args, **kwargs)
        processors_template = folder / "chat_template.json"
        if not tokenizer.chat_template and processors_template.is_file():
            tokenizer.chat_template = json.loads(processors_template.read_bytes())["chat_template"]
        return tokenizer
