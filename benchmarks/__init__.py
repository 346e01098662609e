"""`uv run --group bench python -m benchmarks [NAME]...`: see docs/benchmarks.md."""

import os
import sys
from pathlib import Path

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
# The benchmarks drive a console with the same helpers as the tests.
sys.path.append(str(Path(__file__).parent.parent / "tests"))
