"""The log tells keys of one name apart and can weigh their requests. What earlier releases deleted is erased."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

FIGURES = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")


def upgrade() -> None:
    """The ids are in keys.json, so the console fills them in when it starts."""
    op.add_column("request", sa.Column("key_id", sa.String(), nullable=False, server_default=""))
    has_missed = sa.text("cache_miss IS NOT NULL")
    op.create_index("ix_request_missed", "request", ["id"], sqlite_where=has_missed)
    first_request = sa.Column("first_request_id", sa.Integer(), nullable=False, server_default="0")
    op.add_column("part", first_request)
    op.add_column("content", sa.Column("words", sa.Integer(), nullable=True))
    op.rename_table("daily_usage", "usage_by_name")
    op.create_table(
        "daily_usage",
        sa.Column("date", sa.String(), primary_key=True),
        sa.Column("model", sa.String(), primary_key=True),
        sa.Column("key", sa.String(), primary_key=True),
        sa.Column("key_id", sa.String(), primary_key=True, server_default=""),
        *(sa.Column(name, sa.Integer(), nullable=False) for name in FIGURES),
        sqlite_with_rowid=False,
    )
    columns = ", ".join(("date", "model", "key", *FIGURES))
    op.execute(f"INSERT INTO daily_usage ({columns}) SELECT {columns} FROM usage_by_name")
    op.drop_table("usage_by_name")
    was_used = "SELECT EXISTS (SELECT 1 FROM sqlite_sequence) OR EXISTS (SELECT 1 FROM revision)"
    if op.get_bind().exec_driver_sql(was_used).scalar():
        op.execute("PRAGMA user_version = 1")  # which asks for the file to be rewritten
