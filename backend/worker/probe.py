"""Describe the engine in this interpreter's environment."""

import importlib
import importlib.metadata
import platform
from pathlib import Path

from .channel import Channel

PACKAGES = (
    "mlx-vlm",
    "mlx",
    "mlx-lm",
    "transformers",
    "tokenizers",
    "numpy",
    "fastapi",
    "mininglamp-cider",
)
# Text whose presence in the engine's source shows that it has a feature.
MARKERS = (
    "APC_ENABLED",
    "APC_MEMORY_MAX_GB",
    "KV_BITS",
    "KV_GROUP_SIZE",
    "KV_KEY_BITS",
    "KV_QUANT_SCHEME",
    "MLX_VLM_DRAFT_BLOCK_SIZE",
    "PREFILL_STEP_SIZE",
    "TOP_LOGPROBS_K",
    '"dflash"',
    '"mtp"',
)


def package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions


def main() -> None:
    channel = Channel()
    importlib.import_module("mlx_vlm.server")
    engine = importlib.import_module("mlx_vlm")
    folder = Path(engine.__path__[0])
    files = [
        path for path in folder.rglob("*.py") if "models" not in path.relative_to(folder).parts
    ]
    source = "".join(path.read_text(errors="replace") for path in files)
    channel.send(
        "result",
        packages={"mlx-vlm": getattr(engine, "__version__", "unknown"), **package_versions()},
        code=[str(folder), *importlib.import_module("mlx").__path__],
        features=[marker.strip('"') for marker in MARKERS if marker in source],
    )
