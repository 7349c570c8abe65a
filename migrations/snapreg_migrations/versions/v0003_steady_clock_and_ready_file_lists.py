"""Records the clock's steps, waiters and parts, and stores file lists as answers carry them."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_FILES_TAG = 14 << 3 | 2  # of Snapshot.files

_lists = sa.table("file_lists", sa.column("snapshot", sa.BigInteger), sa.column("body"))


def upgrade() -> None:
    number = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    op.add_column("status", sa.Column("skew", number, nullable=False, server_default="0"))
    _add_activity(number)
    connection = op.get_bind()
    for snapshot in connection.scalars(sa.select(_lists.c.snapshot)).all():
        this = _lists.c.snapshot == snapshot
        body = connection.scalars(sa.select(_lists.c.body).where(this)).one()
        connection.execute(sa.update(_lists).where(this).values(body=_retagged(body)))


def _add_activity(number: sa.BigInteger) -> None:
    word = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    op.add_column("snapshots", sa.Column("is_part", number, nullable=False, server_default="0"))
    op.drop_index("snapshots_by_state", "snapshots")
    op.create_index("snapshots_by_state", "snapshots", ["state", "is_part", "created_at"])
    op.add_column("readers", sa.Column("reuses", number, nullable=False, server_default="1"))

    op.create_table(
        "waiters",
        *(sa.Column(n, word, primary_key=True) for n in ("graph_hash", "volume", "execution_id")),
        sa.Column("claim_id", word, nullable=False),
        *(sa.Column(name, number, nullable=False) for name in ("began_at", "stopped_at")),
        sqlite_with_rowid=False,
    )
    op.create_index("waiters_by_claim", "waiters", ["execution_id", "claim_id"])

    op.create_table(
        "part_plans",
        *(sa.Column(name, word, primary_key=True) for name in ("id", "volume")),
        sa.Column("name", word, nullable=False),
        *(sa.Column(n, number, nullable=False) for n in ("part_count", "complete", "updated_at")),
        sa.Column("done", sa.LargeBinary, nullable=False),
    )
    op.create_index("part_plans_by_update", "part_plans", ["complete", "updated_at"])

    # SQLite cannot change a primary key in place.
    op.drop_index("timelines_by_update", "timelines")
    op.rename_table("timelines", "old_timelines")
    op.create_table(
        "timelines",
        *(sa.Column(name, word, primary_key=True) for name in ("run_id", "process")),
        sa.Column("updated_at", number, nullable=False),
        sa.Column("body", sa.LargeBinary, nullable=False),
    )
    op.execute("INSERT INTO timelines SELECT run_id, '', updated_at, body FROM old_timelines")
    op.drop_table("old_timelines")
    op.create_index("timelines_by_update", "timelines", ["updated_at"])


def _retagged(file_list: bytes) -> bytes:
    """Each entry is a tag of one byte, a length as a varint, and that many bytes."""
    body, at = bytearray(file_list), 0
    while at < len(body):
        body[at] = _FILES_TAG
        size = shift = 0
        while True:
            at += 1
            size |= (body[at] & 0x7F) << shift
            shift += 7
            if body[at] < 0x80:
                break
        at += 1 + size
    return bytes(body)
