"""The ids of each row's messages, and which of a trial's steps are announcements."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

# In format 0001, these words were all that marked an announcement.
ANNOUNCEMENT = "Trying "


def upgrade() -> None:
    for table in ("revision", "run", "request", "trial"):
        op.add_column(table, sa.Column("message_ids", sa.JSON(), nullable=True))
    op.add_column("trial", sa.Column("announcements", sa.JSON(), nullable=True))

    trial = sa.table(
        "trial", sa.column("id"), sa.column("steps", sa.JSON), sa.column("announcements", sa.JSON)
    )
    for trial_id, steps in op.get_bind().execute(sa.select(trial.c.id, trial.c.steps)).all():
        positions = [index for index, step in enumerate(steps) if step.startswith(ANNOUNCEMENT)]
        op.execute(trial.update().where(trial.c.id == trial_id).values(announcements=positions))
