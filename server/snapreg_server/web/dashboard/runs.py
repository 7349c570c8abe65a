"""The list of runs, and the page of one."""

from typing import Any

from snapreg._common import limits
from snapreg.v1 import registry_pb2 as rpc
from snapreg_server.registry import activity, finding, leases, lineage, runs
from snapreg_server.store import browse, executions, status
from snapreg_server.store.runs import get as get_run
from snapreg_server.store.session import Session
from snapreg_server.web.dashboard.inputs import PAGE_SIZE, Inputs
from snapreg_server.web.dashboard.plot import plot
from snapreg_server.web.dashboard.rendering import Context


def recent(db: Session, inputs: Inputs) -> Context:
    request = rpc.ListRunsRequest(page_size=PAGE_SIZE, page_token=inputs.page("page"))
    page = runs.list_runs(db, request)
    now = status.read(db)
    # A run is as alive as its most alive process.
    still_open = browse.open_executions(db, [run.id for run in page.runs])
    still_open.sort(key=lambda lease: (leases.time_left(lease, now) > 0, lease.started_at))
    shown = {lease.run_id: lease for lease in still_open}
    for run in page.runs:
        if run.id not in shown and (latest := executions.of_run(db, run.id, 1)):
            shown[run.id] = latest[0]
    return {
        "page": page,
        "processes": {run_id: leases.describe(lease, now) for run_id, lease in shown.items()},
    }


def one(db: Session, inputs: Inputs) -> Context:
    run_id = inputs.required("id", limits.KEY_BYTES)
    if not get_run(db, run_id):
        run_id = run_id.strip()  # it may have been pasted with a space
    details = runs.get(db, rpc.GetRunRequest(run_id=run_id))

    def listed(page: str, **filters: Any) -> finding.Found:
        request = rpc.ListSnapshotsRequest(
            **filters, without_parts=True, page_size=PAGE_SIZE, page_token=inputs.page(page)
        )
        return finding.listed(db, request)

    written, read = listed("written", run_id=run_id), listed("read", read_by=run_id)
    used = {s.id: s for s in (*written.snapshots, *read.snapshots) if s.finalized_at}
    handles = rpc.ListResourceHandlesRequest(
        run_id=run_id, page_size=PAGE_SIZE, page_token=inputs.page("handles")
    )
    return {
        "run": details.run,
        "executions": details.executions,
        "plot": plot(details.memory, details.timelines) if details.memory else None,
        "written": written,
        "read": read,
        "datasets": [
            dataset
            for dataset in activity.unfinished_datasets(db)
            if any(build.snapshot.run_id == run_id for build in dataset.builds)
        ],
        "ancestry": [
            tree for tree in lineage.ancestry(db, used.values()) if tree.branches or tree.cut
        ],
        "handles": runs.list_handles(db, handles),
    }
