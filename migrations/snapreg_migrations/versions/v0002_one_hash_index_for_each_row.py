"""Leaves finalized snapshots out of the index by hash, since they have one of their own."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    condition = sa.text("state + 0 <> 2")
    op.drop_index("snapshots_by_hash")
    op.create_index(
        "unfinalized_by_hash",
        "snapshots",
        ["graph_hash", "created_at"],
        sqlite_where=condition,
        postgresql_where=condition,
    )
