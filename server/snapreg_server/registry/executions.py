"""Starting, renewing and ending executions."""

import secrets

from snapreg._common import limits
from snapreg.errors import AlreadyExists
from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1.resources_pb2 import Snapshot
from snapreg_server.registry import claims, leases, states
from snapreg_server.store import executions, runs, snapshots, uses, waiters
from snapreg_server.store.executions import Lease
from snapreg_server.store.session import SECOND
from snapreg_server.store.transaction import Transaction


def start(tx: Transaction, request: rpc.StartExecutionRequest) -> rpc.StartExecutionResponse:
    if known := executions.get(tx, request.execution_id):
        if known.run_id != request.run_id:
            raise AlreadyExists(f"execution_id: {known.id!r} belongs to run {known.run_id!r}")
        lease = executions.renew(tx, leases.require_open(tx, known.id))
    else:
        runs.add(tx, [request.run_id])
        lease = Lease(
            started_at=tx.stamp(),
            id=request.execution_id or secrets.token_hex(16),
            run_id=request.run_id,
            host=request.host,
            pid=request.pid,
            lease=round((request.lease_seconds or limits.DEFAULT_LEASE_SECONDS) * SECOND),
            renewed_at=tx.status.now,
            ended_at=0,
        )
        executions.add(tx, lease)
    execution = leases.describe(lease, tx.status)
    return rpc.StartExecutionResponse(execution=execution, epoch=tx.status.epoch)


def heartbeat(tx: Transaction, request: rpc.HeartbeatRequest) -> rpc.HeartbeatResponse:
    lease = executions.renew(tx, leases.require_open(tx, request.execution_id))
    in_force: dict[str, list[Snapshot]] = {}
    if request.held or request.given_up:
        for claim in snapshots.claims_of_execution(tx, lease.id):
            in_force.setdefault(claim.id, []).append(claim.snapshot)
    for given_up in request.given_up:
        claims.refuse_later(tx, lease.id, given_up.claim_id)
        waiters.stop(tx, lease.id, given_up.claim_id)
        for snapshot in in_force.pop(given_up.claim_id, []):
            snapshot.writer.failed = given_up.failed
            states.move(tx, snapshot, states.ABANDONED, given_up.reason or "given up")
    for claim_id, progress in {held.claim_id: held.progress for held in request.held}.items():
        for snapshot in in_force.get(claim_id, []):
            if progress != snapshot.writer.progress:
                snapshot.writer.progress.CopyFrom(progress)
                snapshot.writer.progressed_at = tx.status.now
                snapshots.save(tx, snapshot)
    unknown = uses.pin_ids(tx, list(request.pin_snapshot_ids), lease.id)
    lost = [held.claim_id for held in request.held if held.claim_id not in in_force]
    return rpc.HeartbeatResponse(
        lost_claim_ids=lost, epoch=tx.status.epoch, unknown_snapshot_ids=unknown
    )


def release_pins(tx: Transaction, request: rpc.ReleasePinsRequest) -> rpc.ReleasePinsResponse:
    uses.unpin_ids(tx, list(request.snapshot_ids), request.execution_id)
    return rpc.ReleasePinsResponse()


def end(tx: Transaction, request: rpc.EndExecutionRequest) -> rpc.EndExecutionResponse:
    lease = executions.get(tx, request.execution_id)
    if lease and not lease.ended_at:
        close(tx, lease, "its process ended")
    return rpc.EndExecutionResponse()


def close(tx: Transaction, lease: Lease, reason: str) -> None:
    for claim in snapshots.claims_of_execution(tx, lease.id):
        states.move(tx, claim.snapshot, states.ABANDONED, reason)
    uses.unpin_all(tx, lease.id)
    waiters.drop_all(tx, lease.id)
    executions.end(tx, lease)
