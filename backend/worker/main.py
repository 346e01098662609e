"""Entry point, started by path: `python -P main.py JOB [ARGUMENT]...`."""

import importlib
import importlib.util
import sys
from pathlib import Path

PACKAGE = "mlx_console_worker"


def main() -> None:
    # The console is not installed in an engine's environment, so this folder stands in for it.
    spec = importlib.util.spec_from_file_location(PACKAGE, Path(__file__).with_name("__init__.py"))
    assert spec is not None
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    importlib.import_module(f"{PACKAGE}.jobs.{sys.argv[1]}").main(*sys.argv[2:])


if __name__ == "__main__":
    main()
