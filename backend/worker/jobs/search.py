"""Find models on the Hub by words, each with the size of its download."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from huggingface_hub import HfApi, constants, errors, get_session

from ...portable import whisper_files
from ...wire.hub import HubFailed, Match, Matches
from ...wire.messages import Message
from .. import hub
from ..channel import Channel

MOST_CONVERSIONS = 15
MOST_MATCHES = 20
REQUESTS_AT_ONCE = 8
MLX_TAG = "mlx"


def main(words: str) -> None:
    channel = Channel()
    try:
        # Offline, this fails at once, where a search would try again for 20 seconds.
        get_session().head(constants.ENDPOINT)
        # The most downloaded are seldom conversions, so those are asked for apart.
        listed = _list(words, MLX_TAG, MOST_CONVERSIONS) | _list(words, None, MOST_MATCHES)
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            matches = list(pool.map(_match, list(listed.values())[:MOST_MATCHES]))
        channel.send(Matches(matches))
    except Exception as error:  # the Hub's client raises those of its HTTP library too
        message = Message("Hugging Face could not be searched: {cause}", cause=error)
        channel.send(HubFailed(message))


def _list(words: str, tag: str | None, limit: int) -> dict[str, Any]:
    found = HfApi().list_models(
        search=words,
        filter=tag,
        sort="downloads",
        limit=limit,
        expand=["downloads", "library_name", "safetensors", "siblings", "tags"],
    )
    return {info.id: info for info in found}


def _match(listed: Any) -> Match:
    """A search gives no sizes of files, so each model is asked for them."""
    info = listed
    # Past the Hub's rate limit, a model is still shown, with what the search has said of it.
    with contextlib.suppress(errors.HfHubHTTPError):
        info = hub.describe(listed.id)
    files = hub.wanted_files(info, set())
    if not hub.weights_among(files):  # MLX's conversions of Whisper have the older format
        files += [one for one in info.siblings or [] if one.rfilename == whisper_files.NPZ_WEIGHTS]
    has_weights = not info.siblings or bool(hub.weights_among(files))
    total = _total_bytes(info, files) if has_weights else None
    return Match(
        id=listed.id,
        downloads=listed.downloads,
        is_mlx=listed.library_name == MLX_TAG or MLX_TAG in (listed.tags or []),
        has_weights=has_weights,
        total_bytes=total,
        half_precision_bytes=hub.half_precision_bytes(info, total or 0),
    )


def _total_bytes(info: Any, files: list[Any]) -> int | None:
    if files and all(file.size is not None for file in files):
        return sum(file.size for file in files)
    if info.safetensors is None:
        return None
    counts = info.safetensors.parameters.items()
    return sum(count * _bits_of(dtype) for dtype, count in counts) // 8


def _bits_of(dtype: str) -> int:
    """Such as 16 for BF16, and 8 for F8_E4M3 and BOOL."""
    digits = re.search(r"\d+", dtype)
    return int(digits[0]) if digits else 8
