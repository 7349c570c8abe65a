"""What was made from a snapshot."""

from collections.abc import Iterator

from snapreg._common import limits
from snapreg.v1.registry_pb2 import ListSnapshotsRequest
from snapreg.v1.resources_pb2 import Snapshot
from snapreg_server.registry.pages import END_OF_TIME
from snapreg_server.store import search, snapshots
from snapreg_server.store.session import Session


def dependents(db: Session, snapshot: Snapshot) -> Iterator[Snapshot]:
    """Each once, directly or through others. Callers choose ids, so inputs may form a cycle."""
    seen, pending = {snapshot.id}, [snapshot.id]
    while pending:
        for dependent in matching(db, ListSnapshotsRequest(made_from=pending.pop())):
            if dependent.id not in seen:
                seen.add(dependent.id)
                pending.append(dependent.id)
                yield dependent


def matching(db: Session, filters: ListSnapshotsRequest) -> Iterator[Snapshot]:
    before, more = END_OF_TIME, True
    while more:
        rows, cut = search.page(db, filters, before, limits.BATCH)
        more = cut or len(rows) == limits.BATCH
        for created_at, body in rows:
            before = created_at
            yield snapshots.unpack(body)[0]
