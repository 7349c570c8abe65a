"""What a lease means at a given moment."""

from snapreg.errors import ExecutionEnded
from snapreg.v1 import resources_pb2 as pb
from snapreg_server.store import executions
from snapreg_server.store.executions import Lease
from snapreg_server.store.session import SECOND, Session
from snapreg_server.store.status import Status


def time_left(lease: Lease, status: Status) -> int:
    return lease.lease - status.time_since(lease.renewed_at)


def state_of(lease: Lease, status: Status) -> pb.ExecutionState.ValueType:
    if lease.ended_at:
        return pb.EXECUTION_STATE_ENDED
    return pb.EXECUTION_STATE_LIVE if time_left(lease, status) > 0 else pb.EXECUTION_STATE_LAPSED


def describe(lease: Lease, status: Status) -> pb.Execution:
    fields = lease._asdict()
    seconds = fields.pop("lease") / SECOND
    return pb.Execution(state=state_of(lease, status), lease_seconds=seconds, **fields)


def require_open(db: Session, execution_id: str) -> Lease:
    lease = executions.get(db, execution_id)
    if lease is None or lease.ended_at:
        raise ended(execution_id)
    return lease


def ended(execution_id: str) -> ExecutionEnded:
    return ExecutionEnded(f"execution {execution_id!r} has ended or is unknown; start another")
