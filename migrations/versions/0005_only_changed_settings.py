"""A revision keeps only the settings that were changed, so that new defaults reach the others."""

import sys
from collections import defaultdict

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

# The defaults up to format 0004, which stored them in every revision.
DEFAULTS = {
    "prefix_cache": True, "ssd_cache": True, "hot_cache_gb": None, "image_cache_mb": 512,
    "image_cache_minutes": 30, "kv_bits": None, "kv_scheme": "uniform", "kv_group_size": 64,
    "kv_key_bits": None, "kv_value_bits": None, "kv_start": 0, "weight_bits": None,
    "weight_mode": "affine", "weight_group_size": 64, "w8a8": "auto", "speculation": "off",
    "draft_model": None, "draft_tokens": None, "engine": "builtin", "machines": [], "kind": None,
    "max_concurrent": 16, "prefill_step_size": 2048 if sys.platform == "darwin" else 256,
    "context_length": None, "cpu_float32": True, "temperature": None, "top_p": None, "top_k": None,
    "repetition_penalty": None, "max_tokens": 8192, "thinking": "off", "thinking_budget": None,
    "template_variables": {}, "stop_loops": False, "aliases": [], "profiles": {}, "pinned": False,
    "idle_unload_minutes": None, "memory_limit_gb": None, "ssd_cache_gb": 20, "min_free_disk_gb": 2,
    "max_queue": 64, "keep_alive_seconds": 5, "stall_seconds": 300, "spare_worker": True,
    "store_bodies": True, "retention_days": 30, "retention_mb": 2000, "allow_remote_images": False,
    "allowed_origins": [],
}  # fmt: skip


def upgrade() -> None:
    """A value that was changed and then changed back was chosen, and stays."""
    table = sa.table("revision", sa.column("id"), sa.column("scope"), sa.column("values", sa.JSON))
    changed: dict[str, set[str]] = defaultdict(set)
    for number, scope, values in op.get_bind().execute(table.select().order_by(table.c.id)).all():
        changed[scope] |= {name for name in values if values[name] != DEFAULTS.get(name, ...)}
        kept = {name: value for name, value in values.items() if name in changed[scope]}
        op.execute(table.update().where(table.c.id == number).values({"values": kept}))
