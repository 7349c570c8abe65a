"""Aborting, invalidating, recovering and deleting snapshots."""

from snapreg.errors import InUse, WrongState
from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1.resources_pb2 import EXECUTION_STATE_LIVE, Snapshot
from snapreg_server.registry import leases, lineage, states
from snapreg_server.registry.states import (
    ABANDONED,
    DELETED,
    DUPLICATE,
    FINALIZED,
    INVALID,
    WRITING,
)
from snapreg_server.store import executions, snapshots, uses
from snapreg_server.store.restore import STAND_IN
from snapreg_server.store.session import SECOND
from snapreg_server.store.transaction import Transaction


def abort(tx: Transaction, request: rpc.AbortSnapshotRequest) -> rpc.AbortSnapshotResponse:
    snapshot = states.require(tx, request.snapshot_id)
    if snapshot.state == WRITING:
        states.move(tx, snapshot, ABANDONED, request.reason or "aborted")
    elif snapshot.finalized_at:
        raise WrongState(f"{states.explain(snapshot)}: it has finished, so invalidate it instead")
    return rpc.AbortSnapshotResponse(snapshot=snapshot)


def invalidate(
    tx: Transaction, request: rpc.InvalidateSnapshotRequest
) -> rpc.InvalidateSnapshotResponse:
    snapshot = states.require(tx, request.snapshot_id)
    if snapshot.state in (WRITING, ABANDONED):
        raise WrongState(f"{states.explain(snapshot)}: only a finished one can be invalidated")
    reason = request.reason or "invalidated"
    if not request.recoverable:
        _retire(tx, snapshot, reason)
    elif snapshot.state in (FINALIZED, DUPLICATE):
        states.move(tx, snapshot, INVALID, reason, recoverable=True)
    return rpc.InvalidateSnapshotResponse(snapshot=snapshot)


def _retire(tx: Transaction, snapshot: Snapshot, reason: str) -> None:
    """For good. The next job must build, and must not get the same data by another way."""

    def retire(each: Snapshot, why: str) -> None:
        if each.state in (FINALIZED, DUPLICATE):
            states.move(tx, each, INVALID, why)
        elif each.recoverable:
            states.move(tx, each, each.state, why)

    was_the_answer = snapshot.state == FINALIZED
    retire(snapshot, reason)
    for dependent in lineage.dependents(tx, snapshot):
        retire(dependent, f"it was made from snapshot {snapshot.id}, which was invalidated")
    if was_the_answer:
        for other in lineage.matching(
            tx,
            rpc.ListSnapshotsRequest(graph_hash=snapshot.record.graph_hash, volume=snapshot.volume),
        ):
            if other.recoverable and other.volume == snapshot.volume:
                retire(other, f"snapshot {snapshot.id} replaced it, and was invalidated")


def recover(tx: Transaction, request: rpc.RecoverSnapshotRequest) -> rpc.RecoverSnapshotResponse:
    snapshot = states.require(tx, request.snapshot_id)
    if not (snapshot.recoverable or snapshot.state == DUPLICATE):
        raise WrongState(f"{states.explain(snapshot)}, and cannot be recovered")
    # A collection may have begun since the caller looked.
    if snapshot.revision != request.if_revision:
        raise WrongState(f"{states.explain(snapshot)}, and has changed since `if_revision`")
    taken = snapshots.finalized(tx, snapshot.record.graph_hash, snapshot.volume)
    snapshot.used_at += 1  # so that a plan to delete it, made before now, lapses
    states.move(tx, snapshot, DUPLICATE if taken else FINALIZED)
    return rpc.RecoverSnapshotResponse(snapshot=snapshot)


def delete(tx: Transaction, request: rpc.DeleteSnapshotRequest) -> rpc.DeleteSnapshotResponse:
    snapshot = states.require(tx, request.snapshot_id)
    if snapshot.state == WRITING:
        raise InUse(f"{states.explain(snapshot)}; abort it first")
    if snapshot.state != DELETED:
        if pinned_by := uses.pinned_by(tx, snapshot):
            raise InUse(f"snapshot {snapshot.id} is pinned by run {pinned_by[0].run_id!r}")
        for dependent in lineage.dependents(tx, snapshot):
            if dependent.state == FINALIZED or uses.pinned_by(tx, dependent):
                raise InUse(f"snapshot {snapshot.id} is needed by snapshot {dependent.id}")
        stand_in = executions.get(tx, STAND_IN)
        if stand_in and leases.state_of(stand_in, tx.status) == EXECUTION_STATE_LIVE:
            left = leases.time_left(stand_in, tx.status)
            raise InUse(
                f"the registry was restored, and jobs have {left / SECOND:.0f} s more to pin again"
            )
        if request.HasField("if_unused_since") and snapshot.used_at > request.if_unused_since:
            raise InUse(f"snapshot {snapshot.id} has just been used")
        sound = snapshot.recoverable or snapshot.state in (FINALIZED, DUPLICATE)
        recoverable = request.recoverable and sound
        states.move(tx, snapshot, DELETED, request.reason or "deleted", recoverable=recoverable)
    elif snapshot.recoverable and request.recoverable:
        # A new revision, which stops a recovery by whoever saw the files that are about to go.
        states.move(tx, snapshot, DELETED, snapshot.reason, recoverable=True)
    return rpc.DeleteSnapshotResponse(snapshot=snapshot)
