"""The list of runs, and the page of one."""

from snapreg._common import limits
from snapreg.v1 import registry_pb2 as rpc
from snapreg_server.registry import finding, leases, runs
from snapreg_server.store import browse, status
from snapreg_server.store.session import Session
from snapreg_server.web.dashboard.inputs import PAGE_SIZE, Inputs
from snapreg_server.web.dashboard.plot import plot
from snapreg_server.web.dashboard.rendering import Context


def recent(db: Session, inputs: Inputs) -> Context:
    request = rpc.ListRunsRequest(page_size=PAGE_SIZE, page_token=inputs.text("page"))
    page = runs.list_runs(db, request)
    now = status.read(db)
    latest = [browse.latest_execution(db, run.id) for run in page.runs]
    return {
        "page": page,
        "latest": {lease.run_id: leases.describe(lease, now) for lease in latest if lease},
    }


def one(db: Session, inputs: Inputs) -> Context:
    run_id = inputs.required("id", limits.KEY_BYTES)
    details = runs.get(db, rpc.GetRunRequest(run_id=run_id))
    written = rpc.ListSnapshotsRequest(
        run_id=run_id, page_size=PAGE_SIZE, page_token=inputs.text("written")
    )
    read = rpc.ListSnapshotsRequest(
        read_by=run_id, page_size=PAGE_SIZE, page_token=inputs.text("read")
    )
    handles = rpc.ListResourceHandlesRequest(
        run_id=run_id, page_size=PAGE_SIZE, page_token=inputs.text("handles")
    )
    return {
        "run": details.run,
        "executions": details.executions,
        "plot": plot(details.memory) if details.memory else None,
        "written": finding.without_parts(db, written),
        "read": finding.without_parts(db, read),
        "handles": runs.list_handles(db, handles),
    }
