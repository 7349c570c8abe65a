"""Aborting, invalidating and deleting snapshots."""

from snapreg.errors import InUse, WrongState
from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1.resources_pb2 import EXECUTION_STATE_LIVE
from snapreg_server.registry import leases, states
from snapreg_server.registry.states import (
    ABANDONED,
    DELETED,
    DUPLICATE,
    FINALIZED,
    INVALID,
    WRITING,
)
from snapreg_server.store import executions, uses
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
    if snapshot.state in (FINALIZED, DUPLICATE):
        states.move(tx, snapshot, INVALID, request.reason or "invalidated")
    elif snapshot.state in (WRITING, ABANDONED):
        raise WrongState(f"{states.explain(snapshot)}: only a finished one can be invalidated")
    return rpc.InvalidateSnapshotResponse(snapshot=snapshot)


def delete(tx: Transaction, request: rpc.DeleteSnapshotRequest) -> rpc.DeleteSnapshotResponse:
    snapshot = states.require(tx, request.snapshot_id)
    if snapshot.state == WRITING:
        raise InUse(f"{states.explain(snapshot)}; abort it first")
    if snapshot.state != DELETED:
        if pinned_by := uses.pinned_by(tx, snapshot):
            raise InUse(f"snapshot {snapshot.id} is pinned by run {pinned_by[0].run_id!r}")
        stand_in = executions.get(tx, STAND_IN)
        if stand_in and leases.state_of(stand_in, tx.status) == EXECUTION_STATE_LIVE:
            left = leases.time_left(stand_in, tx.status)
            raise InUse(
                f"the registry was restored, and jobs have {left / SECOND:.0f} s more to pin again"
            )
        if request.HasField("if_unused_since") and snapshot.used_at > request.if_unused_since:
            raise InUse(f"snapshot {snapshot.id} has just been used")
        states.move(tx, snapshot, DELETED, request.reason or "deleted")
    return rpc.DeleteSnapshotResponse(snapshot=snapshot)
