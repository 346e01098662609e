"""`uv run --group bench python -m benchmarks [NAME]...`: see docs/benchmarks.md."""

import sys
from pathlib import Path

# The benchmarks drive a console with the same helpers as the tests.
sys.path.append(str(Path(__file__).parent.parent / "tests"))
