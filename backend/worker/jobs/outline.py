"""Write an outline of a model on the Hub into a folder, for the catalog to inspect.

The files that describe the model are fetched. All others are there by name only, with no content.
"""

import contextlib
import json
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from ...wire.hub import Outlined
from .. import hub
from ..channel import Channel

DESCRIBES_MODEL = re.compile(r"(.*config.*|modules)\.json|chat_template\.(jinja|json)")
INDEX = "model.safetensors.index.json"


def main(model: str, target: str) -> None:
    channel = Channel()
    disable_progress_bars()
    info = None
    try:
        info = hub.describe(model)
        found = hub.repository(model, info)
        outlined = _sizes(found)
        if not outlined.problem:
            _write(model, found, Path(target))
    except errors.GatedRepoError as error:  # the Hub lists such a model's files, and serves none
        size = sum(file.size or 0 for file in hub.wanted_files(info, set())) if info else 0
        outlined = Outlined(size or None, is_gated=True, problem=hub.failure(model, error).message)
    except Exception as error:
        channel.send(hub.failure(model, error))
        return
    channel.send(outlined)


def _sizes(found: hub.Repository) -> Outlined:
    weights, is_gated = hub.weights_among(found.files), bool(found.info.gated)
    if not weights:
        return Outlined(is_gated=is_gated, problem=hub.NO_WEIGHTS)
    size = sum(file.size or 0 for file in weights)
    return Outlined(found.total_bytes, size, hub.half_precision_bytes(found.info, size), is_gated)


def _write(model: str, found: hub.Repository, folder: Path) -> None:
    own = {file.rfilename for file in found.info.siblings}
    for file in found.files:
        path = folder / file.rfilename
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".safetensors":
            path.write_bytes(_empty_tensors([]))
        elif path.suffix == ".npz":
            zipfile.ZipFile(path, "w").close()
        elif DESCRIBES_MODEL.fullmatch(path.name) and file.rfilename in own:
            path.write_bytes(hub.read(model, found.info, file.rfilename))
        else:
            path.write_bytes(b"{}")
    weights = sorted(folder.glob("*.safetensors"))
    if weights and _depends_on_tensor_names(folder / "config.json"):
        names = _tensor_names(model, found.info, [path.name for path in weights])
        weights[0].write_bytes(_empty_tensors(names))


def _depends_on_tensor_names(file: Path) -> bool:
    """A conversion can drop the vision tower. GPT-2 and EmbeddingGemma come in several layouts."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # the catalog names the fault
        config = json.loads(file.read_bytes())
        has_tower = config.get("vision_config") or config.get("vision_tower")
        return bool(has_tower) or config.get("model_type") in ("gpt2", "gemma3_text")
    return False


def _tensor_names(model: str, info: Any, weights: list[str]) -> list[str]:
    """Empty if they cannot be read. The catalog then goes by the config."""
    if any(file.rfilename == INDEX for file in info.siblings):
        data = hub.read(model, info, INDEX)
        # As in the engine, an index that is damaged or is the original model's is passed over.
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            index = json.loads(data)["weight_map"]
            if set(index.values()) == set(weights):
                return list(index)
    names: list[str] = []
    try:
        for name in weights:
            header = HfApi().parse_safetensors_file_metadata(model, name, revision=info.sha)
            names += header.tensors
    except errors.SafetensorsParsingError:
        return []
    return names


def _empty_tensors(names: Iterable[str]) -> bytes:
    tensor = {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}
    header = json.dumps(dict.fromkeys(names, tensor)).encode()
    return len(header).to_bytes(8, "little") + header
