"""The front page: who is writing, who is waiting, and what reuse has saved."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1.resources_pb2 import EXECUTION_STATE_LIVE, Execution, Snapshot
from snapreg_server.registry import finding, leases
from snapreg_server.store import browse, status, uses
from snapreg_server.store.session import SECOND, Session
from snapreg_server.web.dashboard.inputs import PAGE_SIZE, Inputs
from snapreg_server.web.dashboard.rendering import Context

_VOLUMES = 20
_RECENT = 5


class Writing(NamedTuple):
    snapshot: Snapshot
    execution: Execution
    waiters: int


class Place(NamedTuple):
    """A volume's root, as one writer saw it."""

    root: str
    host: str


def view(db: Session, inputs: Inputs, waiters: Callable[[], Mapping[str, int]]) -> Context:
    waiting = waiters()
    claims, more_claims = browse.claims(db)
    now = status.read(db)
    writers = [
        Writing(claim, leases.describe(lease, now), waiting.get(claim.record.graph_hash, 0))
        for lease, claim in claims
    ]
    writers.sort(key=lambda writer: (-writer.waiters, writer.snapshot.created_at))
    totals = sorted(uses.totals(db), key=lambda total: -total.bytes)
    return {
        "refreshes": True,
        "writers": writers[:PAGE_SIZE],
        "claims": len(writers),
        "more_claims": more_claims,
        "live": sum(writer.execution.state == EXECUTION_STATE_LIVE for writer in writers),
        "waiting": sum(waiting.values()),
        "totals": totals,
        "saved": sum(total.saved_seconds for total in totals) * SECOND,
        "volumes": [(total, _place(db, total.volume)) for total in totals[:_VOLUMES]],
        "recent": finding.without_parts(db, rpc.ListSnapshotsRequest(page_size=_RECENT)).snapshots,
    }


def _place(db: Session, volume: str) -> Place | None:
    """A directory's volume is a random id, which nobody would recognise."""
    if not volume.startswith("dir:"):
        return None
    request = rpc.ListSnapshotsRequest(volume=volume, page_size=2 * PAGE_SIZE)
    return next(_places(finding.listed(db, request).snapshots), None)


def _places(snapshots: Iterable[Snapshot]) -> Iterator[Place]:
    for snapshot in snapshots:
        uri = snapshot.uri.rstrip("/")
        if snapshot.path and uri.endswith(path := "/" + snapshot.path):
            yield Place(uri.removesuffix(path) or "/", snapshot.writer.host)
