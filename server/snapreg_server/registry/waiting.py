"""Who waits for a claim. A wait is written as it begins and ends, and not at each round."""

from collections import defaultdict
from collections.abc import Sequence

from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1.resources_pb2 import EXECUTION_STATE_LIVE, Snapshot, Waiter
from snapreg_server.registry import leases
from snapreg_server.store import executions, waiters
from snapreg_server.store.session import SECOND, Session
from snapreg_server.store.status import Status
from snapreg_server.store.transaction import Transaction

_PAUSE = 60 * SECOND  # a job may leave a wait this long, to look at other keys, and carry it on


def begin(tx: Transaction, request: rpc.ClaimSnapshotRequest) -> None:
    key = (request.graph_hash, request.volume, request.execution_id)
    began_at = tx.status.now
    if known := waiters.get(tx, *key):
        if known.claim_id == request.claim_id:
            return
        if not known.stopped_at or tx.status.now - known.stopped_at < _PAUSE:
            began_at = known.began_at
        waiters.drop(tx, *key)
    waiters.add(tx, waiters.Wait(*key, request.claim_id, began_at, stopped_at=0))


def end(tx: Transaction, request: rpc.ClaimSnapshotRequest) -> None:
    waiters.drop(tx, request.graph_hash, request.volume, request.execution_id)


def for_claims(db: Session, claims: Sequence[Snapshot], now: Status) -> list[list[Waiter]]:
    """Each claim's live waiters, longest first."""
    waits = waiters.of_hashes(db, list({claim.record.graph_hash for claim in claims}))
    found = executions.get_many(db, list({wait.execution_id for wait in waits}))
    described = {lease.id: leases.describe(lease, now) for lease in found}
    by_key = defaultdict(list)
    for wait in sorted(waits, key=lambda wait: wait.began_at):
        execution = described.get(wait.execution_id)
        if execution and execution.state == EXECUTION_STATE_LIVE:
            waiter = Waiter(execution=execution, began_at=wait.began_at)
            by_key[wait.graph_hash, wait.volume].append(waiter)
    return [by_key[claim.record.graph_hash, claim.volume] for claim in claims]
