"""Who reads and pins a snapshot, and each volume's totals."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import ClauseElement, bindparam, delete, select, text, update

from snapreg._common import limits
from snapreg.v1.resources_pb2 import SNAPSHOT_STATE_DELETED, Reader, Snapshot
from snapreg_server.store import search
from snapreg_server.store.dialects import InsertIfNew, among
from snapreg_server.store.executions import Lease
from snapreg_server.store.session import Session
from snapreg_server.store.tables import executions, pins, readers, snapshots, volumes
from snapreg_server.store.transaction import Transaction

_PIN = InsertIfNew(pins)
_PINNABLE = select(snapshots.c.created_at, snapshots.c.id).where(
    among(snapshots.c.id, "ids"), snapshots.c.state != SNAPSHOT_STATE_DELETED
)
_UNPIN = delete(pins).where(pins.c.execution_id == bindparam("execution_id"))
_UNPIN_ONE = _UNPIN.where(pins.c.snapshot == bindparam("snapshot"))
_PINNED_BY = (
    select(executions)
    .where(pins.c.snapshot == bindparam("snapshot"), executions.c.id == pins.c.execution_id)
    .order_by(pins.c.execution_id)
    .limit(limits.BATCH)
)
_ADD_READER = text(
    "INSERT INTO readers VALUES (:snapshot, :run_id, :first_read_at, 1) "
    "ON CONFLICT (snapshot, run_id) DO UPDATE SET reuses = readers.reuses + 1"
)
_THIS_READER = [column == bindparam(column.name) for column in readers.primary_key]
_REUSES = select(readers.c.reuses).where(*_THIS_READER)
_UNDO_READ = update(readers).where(*_THIS_READER).values(reuses=readers.c.reuses - 1)
_DROP_READER = delete(readers).where(*_THIS_READER)
_READERS = (
    select(readers.c.run_id, readers.c.first_read_at)
    .where(readers.c.snapshot == bindparam("snapshot"))
    .order_by(readers.c.run_id)
    .limit(limits.BATCH)
)
_TOTALS = select(volumes).order_by(volumes.c.volume)


class Totals(NamedTuple):
    volume: str
    finalized: int
    bytes: float  # of every finished snapshot that has not been deleted
    hits: int  # claims answered with reuse
    misses: int  # claims granted
    saved_seconds: float  # the build time of each reused snapshot, once for each reuse


def pin(tx: Transaction, snapshot: Snapshot, execution_id: str) -> None:
    tx.write(_PIN, snapshot=snapshot.created_at, execution_id=execution_id)


def pin_ids(tx: Transaction, ids: Sequence[str], execution_id: str) -> list[str]:
    """Skips those that are unknown or deleted, and returns them."""
    found = _write_pins(tx, _PIN, ids, execution_id)
    return [snapshot_id for snapshot_id in ids if snapshot_id not in found]


def unpin_ids(tx: Transaction, ids: Sequence[str], execution_id: str) -> None:
    _write_pins(tx, _UNPIN_ONE, ids, execution_id)


def _write_pins(
    tx: Transaction, statement: ClauseElement, ids: Sequence[str], execution_id: str
) -> set[str]:
    rows = tx.all(_PINNABLE, ids=tx.dialect.values(ids)) if ids else []
    tx.write_many(statement, [{"snapshot": row[0], "execution_id": execution_id} for row in rows])
    return {row[1] for row in rows}


def unpin_all(tx: Transaction, execution_id: str) -> None:
    tx.write(_UNPIN, execution_id=execution_id)


def pinned_by(db: Session, snapshot: Snapshot) -> list[Lease]:
    return [Lease(*row) for row in db.all(_PINNED_BY, snapshot=snapshot.created_at)]


def add_reader(tx: Transaction, snapshot: Snapshot, run_id: str) -> None:
    tx.write(_ADD_READER, snapshot=snapshot.created_at, run_id=run_id, first_read_at=tx.status.now)
    search.index_reader(tx, snapshot, run_id)


def undo_read(tx: Transaction, snapshot: Snapshot, run_id: str) -> bool:
    """False if the run is no reader. It stays one if it has reused the snapshot another time."""
    reader = {"snapshot": snapshot.created_at, "run_id": run_id}
    if not (row := tx.one(_REUSES, **reader)):
        return False
    if row[0] > 1:
        tx.write(_UNDO_READ, **reader)
    else:
        tx.write(_DROP_READER, **reader)
        search.unindex_reader(tx, snapshot, run_id)
    return True


def readers_of(db: Session, snapshot: Snapshot) -> list[Reader]:
    rows = db.all(_READERS, snapshot=snapshot.created_at)
    return [Reader(run_id=run_id, first_read_at=at) for run_id, at in rows]


def totals(db: Session) -> list[Totals]:
    return [Totals(*row) for row in db.all(_TOTALS)]
