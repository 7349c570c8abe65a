"""The one path by which a snapshot changes state."""

from snapreg._common.states import state_name
from snapreg.errors import NotFound
from snapreg.v1 import resources_pb2 as pb
from snapreg_server.store import snapshots
from snapreg_server.store.session import Session
from snapreg_server.store.transaction import Transaction

WRITING = pb.SNAPSHOT_STATE_WRITING
FINALIZED = pb.SNAPSHOT_STATE_FINALIZED
DUPLICATE = pb.SNAPSHOT_STATE_DUPLICATE
ABANDONED = pb.SNAPSHOT_STATE_ABANDONED
INVALID = pb.SNAPSHOT_STATE_INVALID
DELETED = pb.SNAPSHOT_STATE_DELETED

_TAKES_SPACE = (FINALIZED, DUPLICATE, INVALID)


def require(db: Session, snapshot_id: str) -> pb.Snapshot:
    snapshot = snapshots.get(db, snapshot_id)
    if snapshot is None:
        raise unknown(snapshot_id)
    return snapshot


def unknown(snapshot_id: str) -> NotFound:
    return NotFound(f"no snapshot has the id {snapshot_id!r}")


def move(
    tx: Transaction,
    snapshot: pb.Snapshot,
    state: pb.SnapshotState.ValueType,
    reason: str = "",
    *,
    recoverable: bool = False,
) -> None:
    snapshot.recoverable = recoverable
    before, snapshot.state, snapshot.reason = snapshot.state, state, reason
    snapshots.change(tx, snapshot)
    tx.tally(
        snapshot.volume,
        finalized=(state == FINALIZED) - (before == FINALIZED),
        bytes=((state in _TAKES_SPACE) - (before in _TAKES_SPACE)) * snapshot.total_bytes,
    )


def is_retired(snapshot: pb.Snapshot) -> bool:
    """Somebody has said that its data must not be used."""
    return snapshot.state in (INVALID, DELETED) and not snapshot.recoverable


def explain(snapshot: pb.Snapshot) -> str:
    """The opening of an error about a snapshot's state."""
    state = state_name(snapshot.state).upper()
    because = f" ({snapshot.reason})" if snapshot.reason else ""
    return f"snapshot {snapshot.id} is {state}{because}"
