"""A request's key, its conversation, and usage by day."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def _counters(*names: str) -> list[sa.Column[int]]:
    return [sa.Column(name, sa.Integer(), nullable=False) for name in names]


def upgrade() -> None:
    op.add_column("request", sa.Column("key", sa.String(), nullable=True))
    op.create_index("ix_request_key", "request", ["key"], sqlite_where=sa.text("key IS NOT NULL"))
    op.create_table(
        "link",
        sa.Column("request_id", sa.Integer(), primary_key=True),
        sa.Column("conversation_id", sa.Integer(), nullable=True, index=True),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("parent_id", sa.Integer(), nullable=True, index=True),
        sa.Column("relation", sa.String(), nullable=False),
        sa.Column("in_sub_agent", sa.Boolean(), nullable=False),
        sa.Column("is_tallied", sa.Boolean(), nullable=False),
        sa.Column("history", sa.Integer(), nullable=True, index=True),
        sa.Column("instructions", sa.Integer(), nullable=True),
        sa.Column("reply", sa.Integer(), nullable=True),
    )
    op.create_table(
        "mark",
        sa.Column("digest", sa.Integer(), primary_key=True),
        sa.Column("request_id", sa.Integer(), primary_key=True, index=True),
        sqlite_with_rowid=False,
    )
    figures = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
    op.create_table(
        "conversation",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("last_request_id", sa.Integer(), nullable=False, index=True),
        sa.Column("last_at", sa.Float(), nullable=False),
        sa.Column("client", sa.String(), nullable=False),
        sa.Column("key", sa.String(), nullable=True),
        sa.Column("model", sa.String(), nullable=False),
        *_counters(*figures, "flagged", "cache_misses"),
        sa.Column("stages", sa.JSON(), nullable=False),
    )
    op.create_table(
        "daily_usage",
        sa.Column("date", sa.String(), primary_key=True),
        sa.Column("model", sa.String(), primary_key=True),
        sa.Column("key", sa.String(), primary_key=True),
        *_counters(*figures),
        sqlite_with_rowid=False,
    )
    # Those still in flight are counted when the console marks them as interrupted.
    op.execute(
        "INSERT INTO daily_usage SELECT date(created_at, 'unixepoch', 'localtime'), "
        "CASE WHEN model IN (SELECT model FROM run) THEN model ELSE '' END, '', count(*), "
        + ", ".join(f"total({name} * (route != 'messages/count_tokens'))" for name in figures[1:])
        + " FROM request "
        "WHERE status NOT IN ('queued', 'prefill', 'decode') GROUP BY 1, 2"
    )
    # Grouping reads every body, so the console does it once it runs.
    op.execute(
        "INSERT INTO link (request_id, number, relation, in_sub_agent, is_tallied) "
        "SELECT id, 0, 'start', 0, 0 FROM request"
    )
