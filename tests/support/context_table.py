"""The table in docs/memory.md of the context that is forecast to fit on each Mac.

python -m support.context_table
"""

import functools
from pathlib import Path
from unittest import mock

from mlx_console.backend.engines.registry import Engine
from mlx_console.backend.planning import memory
from mlx_console.backend.planning.forecasts import forecast_of
from mlx_console.backend.planning.launch import Launch
from mlx_console.backend.settings.schema import ModelSettings

from . import real_models

GIB = 2**30
# Metal's working set, as a share of the memory in GiB. Those of 32 and 128 are reported, and the
# others are assumed.
MACS = {16: 2 / 3, 24: 2 / 3, 32: 2 / 3, 48: 0.75, 64: 0.75, 96: 0.75, 128: 0.84}
MAC_DEFAULTS = {"prefill_step_size": 2048}
NO_CACHES = {"prefix_cache": False, "ssd_cache": False}


@functools.cache
def weight_bytes(name):
    return real_models.bytes_at_4_bits(real_models.CONFIGS[name])


def forecast(name, earlier=None, **changes):
    """From its config alone, as a console on a Mac would make it."""
    model = real_models.as_listed(real_models.CONFIGS[name], Path(name), weight_bytes(name))
    settings = ModelSettings().changed(MAC_DEFAULTS | changes)
    engine = Engine("builtin", "builtin")
    launch = Launch(model, "", engine, settings, settings, {}, model.path, None, None)
    with mock.patch.object(memory, "ON_MACOS", True):
        return forecast_of(launch, earlier=earlier)


def longest(name, **changes):
    """On each Mac."""
    made = forecast(name, **changes)
    return [made.longest(int(size * GIB * share)) for size, share in MACS.items()]


def markdown():
    header = ["model", "weights", *(f"{size} GB" for size in MACS)]
    rows = [header, ["---"] * len(header)]
    for name, config in real_models.CONFIGS.items():
        window = config.get("text_config", config)["max_position_embeddings"]
        cells = [f"all {n:,}" if n == window else f"{n:,}" if n else "" for n in longest(name)]
        rows.append([name, f"{weight_bytes(name) / 1e9:.1f} GB", *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(markdown())
