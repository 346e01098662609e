"""What an mlx-vlm engine can run, judged by the names that appear in its source."""

import functools
import os
from pathlib import Path

from ..settings.schema import CORRECTED, ModelSettings


def _markers() -> dict[str, str]:
    """Each feature, with the text that shows it. Most are the variables that settings pass."""
    variables = {option.feature for option in ModelSettings.options.values() if option.feature}
    variables = {name for name in variables if not name.startswith(CORRECTED)} | {"TOP_LOGPROBS_K"}
    return {name: name for name in sorted(variables)} | {"dflash": '"dflash"', "mtp": '"mtp"'}


MARKERS = _markers()


@functools.cache
def find(package: Path, version: str | None) -> list[str]:
    """`package` is mlx-vlm's folder. With `version` in the cache's key, an upgrade is read anew."""
    files = [
        path for path in package.rglob("*.py") if "models" not in path.relative_to(package).parts
    ]
    source = b"".join(path.read_bytes() for path in files if os.access(path, os.R_OK))
    return [name for name, marker in MARKERS.items() if marker.encode() in source]
