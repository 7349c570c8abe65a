"""Records the wall clock's steps, and stores file lists as answers carry them."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_FILES_TAG = 14 << 3 | 2  # of Snapshot.files

_lists = sa.table("file_lists", sa.column("snapshot", sa.BigInteger), sa.column("body"))


def upgrade() -> None:
    number = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    op.add_column("status", sa.Column("skew", number, nullable=False, server_default="0"))
    connection = op.get_bind()
    for snapshot in connection.scalars(sa.select(_lists.c.snapshot)).all():
        this = _lists.c.snapshot == snapshot
        body = connection.scalars(sa.select(_lists.c.body).where(this)).one()
        connection.execute(sa.update(_lists).where(this).values(body=_retagged(body)))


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
