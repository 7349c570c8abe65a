"""The front page: who is writing, who is waiting, and what reuse has saved."""

from snapreg._common import activity
from snapreg.v1 import registry_pb2 as rpc
from snapreg_server.registry import finding
from snapreg_server.registry.activity import get_status
from snapreg_server.store.session import Session
from snapreg_server.web.dashboard.inputs import PAGE_SIZE, Inputs
from snapreg_server.web.dashboard.rendering import Context

_RECENT = 5


def view(db: Session, inputs: Inputs) -> Context:
    recent = rpc.ListSnapshotsRequest(page_size=_RECENT, without_parts=True)
    status = get_status(db, rpc.GetStatusRequest())
    return {
        "refreshes": True,
        "status": status,
        "builds": activity.builds(status),
        "waits": activity.waits(status)[:PAGE_SIZE],
        "recent": finding.listed(db, recent).snapshots,
    }
