"""What an engine can run is read from its source."""

import json

import pytest

from mlx_console.backend.engines.registry import Engines


@pytest.mark.parametrize("kind", ["release", "python"])
def test_an_engine_added_before_a_setting_existed_is_searched_for_it(tmp_path, kind):
    package = tmp_path / "old/venv/lib/python3.11/site-packages/mlx_vlm"
    (package / "models").mkdir(parents=True)
    (package / "server.py").write_text('os.environ.get("KV_GROUP_SIZE")')
    (package / "models/some.py").write_text("KV_QUANT_SCHEME = 1")
    record = {"name": "old", "kind": kind, "found": ["KV_BITS"]}
    if kind == "python":
        record["code"] = [str(package.rename(tmp_path / "checkout"))]
    (tmp_path / "old/engine.json").write_text(json.dumps(record))
    assert Engines(tmp_path).get("old").features == ["KV_BITS", "KV_GROUP_SIZE"]
