"""The values that an architecture has where its config.json says nothing.

They are read from the source of the installed libraries, since importing those would load mlx.
"""

import ast
import functools
import importlib.util
from pathlib import Path
from typing import Any

# The engine only stores this one, and its default can be far too low: 4,096 for Gemma 3's 131,072.
# A config leaves out what equals the default of Transformers, which wrote it.
FROM_TRANSFORMERS = "max_position_embeddings"


def of(config: dict[str, Any]) -> dict[str, int]:
    """For its language model."""
    return _defaults(str(config.get("model_type")), "text_config" in config)


@functools.cache
def _defaults(model_type: str, is_nested: bool) -> dict[str, int]:
    if not model_type.isidentifier():
        return {}
    own_class = "TextConfig" if is_nested else "ModelConfig"
    # A family's language model may be an architecture of its own, defined in the family's file.
    family = model_type.removesuffix("_text")
    defaults = _fields("mlx_vlm", f"{model_type}/config.py", own_class)
    if not defaults and family != model_type:
        defaults = _fields("mlx_vlm", f"{family}/config.py", "TextConfig")
    suffix = "TextConfig" if is_nested or family != model_type else "Config"
    written = _fields("transformers", f"{family}/configuration_{family}.py", suffix)
    defaults.pop(FROM_TRANSFORMERS, None)
    if FROM_TRANSFORMERS in written:
        defaults[FROM_TRANSFORMERS] = written[FROM_TRANSFORMERS]
    return defaults


def package_folder(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin, f"{package} is a dependency"
    return Path(spec.origin).parent


def _fields(package: str, file: str, class_suffix: str) -> dict[str, int]:
    """The whole-number defaults of the first such class in a file of the package's models."""
    path = package_folder(package) / "models" / file
    if not path.is_file():
        return {}
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.ClassDef) and node.name.endswith(class_suffix):
            return {
                ast.unparse(line.target): line.value.value
                for line in node.body
                if isinstance(line, ast.AnnAssign)
                and isinstance(line.value, ast.Constant)
                and isinstance(line.value.value, int)
            }
    return {}
