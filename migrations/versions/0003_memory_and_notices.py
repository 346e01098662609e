"""What forecasts have measured, what notices compare, and which were dismissed."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("request", sa.Column("peak_bytes", sa.Integer(), nullable=True))
    op.add_column("run", sa.Column("engine_code", sa.String(), nullable=True))
    op.add_column("run", sa.Column("console", sa.String(), nullable=True))
    op.create_table(
        "memory_profile",
        sa.Column("id", sa.String(), primary_key=True),
        sa.Column("model", sa.String(), nullable=False),
        sa.Column("updated_at", sa.Float(), nullable=False),
        sa.Column("loaded_bytes", sa.Integer(), nullable=False),
        sa.Column("kv_bytes_per_token", sa.Integer(), nullable=True),
        sa.Column("kv_fixed_bytes", sa.Integer(), nullable=True),
        sa.Column("readings", sa.JSON(), nullable=False),
    )
    op.create_table(
        "dismissal",
        sa.Column("id", sa.String(), primary_key=True),
        sa.Column("created_at", sa.Float(), nullable=False),
    )
