"""The list of snapshots, and the page of one."""

from snapreg._common import limits, misses
from snapreg._common.states import state_number
from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1.resources_pb2 import SnapshotState
from snapreg_server.registry import activity, finding, lineage, queries
from snapreg_server.registry.states import WRITING
from snapreg_server.store import snapshots
from snapreg_server.store.session import Session
from snapreg_server.web.dashboard.inputs import PAGE_SIZE, Inputs
from snapreg_server.web.dashboard.rendering import Context

_LONGEST_LABEL = limits.KEY_BYTES + len("=") + limits.TEXT_BYTES


def search(db: Session, inputs: Inputs) -> Context:
    text = inputs.text("q", _LONGEST_LABEL)
    state = state_number(inputs.text("state") or None)
    page = inputs.page("page")
    datasets = activity.unfinished_datasets(db) if not page and state in (0, WRITING) else []
    return {
        "found": finding.search(db, text, state, PAGE_SIZE, page),
        "datasets": [dataset for dataset in datasets if text.strip() in ("", dataset.name)],
        "chosen": state,
        "states": list(filter(None, SnapshotState.values())),
    }


def one(db: Session, inputs: Inputs) -> Context:
    prefix = inputs.required("id", limits.ID_BYTES).strip().lower()
    first = inputs.count("files")
    details = queries.get(db, rpc.GetSnapshotRequest(snapshot_id=prefix))
    snapshot = details.snapshot
    files = snapshots.files(db, snapshot).files
    earlier = finding.previous(db, snapshot)
    return {
        "details": details,
        "snapshot": snapshot,
        "files": files[first : first + PAGE_SIZE],
        "made_from": lineage.ancestry(db, [snapshot])[0],
        "used_for": lineage.descendants(db, snapshot),
        "waits": [(snapshot, waiter) for waiter in details.waiters],
        "first_file": first,
        "next_file": first + PAGE_SIZE if first + PAGE_SIZE < len(files) else 0,
        "earlier": earlier,
        "explanation": earlier and misses.explain(snapshot, earlier),
        "differences": misses.differences(snapshot, earlier) if earlier else [],
    }
