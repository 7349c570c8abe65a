"""Runs, with their resource handles and memory timelines."""

from collections.abc import Iterable
from functools import partial
from itertools import groupby

from snapreg._common import limits
from snapreg.errors import InvalidArgument, NotFound
from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1.resources_pb2 import EXECUTION_STATE_LIVE, ResourceHandle, Run
from snapreg.v1.tensorflow_pb2 import ResourceHandleProto, SnapShot
from snapreg_server.registry import leases, pages
from snapreg_server.store import executions, runs, status
from snapreg_server.store.session import Session
from snapreg_server.store.transaction import Transaction


def put_handles(
    tx: Transaction, request: rpc.PutResourceHandlesRequest
) -> rpc.PutResourceHandlesResponse:
    if request.execution_id:
        owner = leases.require_open(tx, request.execution_id)
        if owner.run_id != request.run_id:
            raise InvalidArgument(f"execution_id: it belongs to run {owner.run_id!r}")
    runs.add(tx, [request.run_id])
    runs.put_handles(tx, request.run_id, request.execution_id, request.handles)
    return rpc.PutResourceHandlesResponse()


def list_handles(
    db: Session, request: rpc.ListResourceHandlesRequest
) -> rpc.ListResourceHandlesResponse:
    rows, token = pages.read(request, 0, partial(runs.page_of_handles, db, request.run_id))
    now = status.read(db)
    owners = executions.get_many(db, list({row[2] for row in rows}))
    live = {o.id for o in owners if leases.state_of(o, now) == EXECUTION_STATE_LIVE}
    handles = [
        ResourceHandle(
            handle=ResourceHandleProto.FromString(body),
            run_id=run_id,
            execution_id=execution_id,
            live=execution_id in live,
        )
        for _, run_id, execution_id, body in rows
    ]
    return rpc.ListResourceHandlesResponse(handles=handles, next_page_token=token)


def report_memory(tx: Transaction, request: rpc.ReportMemoryRequest) -> rpc.ReportMemoryResponse:
    runs.add(tx, [request.run_id])
    for process in {"", request.process}:
        samples = [*runs.timeline(tx, request.run_id, process), *request.samples]
        runs.set_timeline(tx, request.run_id, process, _thinned(samples))
    return rpc.ReportMemoryResponse()


def _thinned(samples: Iterable[SnapShot]) -> list[SnapShot]:
    ordered = sorted(samples, key=lambda sample: (sample.action_count, sample.size))
    kept = list({sample.action_count: sample for sample in ordered}.values())
    if len(kept) <= limits.BATCH:
        return kept
    first, *middle, last = kept
    # A power of two, so that the stretches of one thinning nest inside those of the next.
    most = limits.BATCH // 2 - 5
    width = 1 << ((last.action_count - first.action_count) // most).bit_length()
    extremes: dict[int, SnapShot] = {}
    for _, stretch in groupby(middle, lambda sample: sample.action_count // width):
        by_size = sorted(stretch, key=lambda sample: sample.size)
        extremes |= {sample.action_count: sample for sample in (by_size[0], by_size[-1])}
    return [first, *(extremes[count] for count in sorted(extremes)), last]


def get(db: Session, request: rpc.GetRunRequest) -> rpc.GetRunResponse:
    run = runs.get(db, request.run_id)
    if run is None:
        raise NotFound(f"no run has the id {request.run_id!r}")
    now = status.read(db)
    return rpc.GetRunResponse(
        run=run,
        executions=[leases.describe(lease, now) for lease in executions.of_run(db, run.id)],
        memory=runs.timeline(db, run.id, ""),
        timelines=runs.timelines_of_processes(db, run.id),
    )


def list_runs(db: Session, request: rpc.ListRunsRequest) -> rpc.ListRunsResponse:
    rows, token = pages.read(request, pages.END_OF_TIME, partial(runs.page, db))
    found = [Run(id=run_id, started_at=started_at) for started_at, run_id in rows]
    return rpc.ListRunsResponse(runs=found, next_page_token=token)
