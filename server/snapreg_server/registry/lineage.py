"""What a snapshot was made from, and what was made from it."""

from collections.abc import Iterable, Iterator
from itertools import islice

from snapreg._common import limits, lineage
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


def matching(
    db: Session, filters: ListSnapshotsRequest, at_a_time: int = limits.BATCH
) -> Iterator[Snapshot]:
    before, more = END_OF_TIME, True
    while more:
        rows, cut = search.page(db, filters, before, at_a_time)
        more = cut or len(rows) == at_a_time
        for created_at, body in rows:
            before = created_at
            yield snapshots.unpack(body)[0]


def ancestry(db: Session, roots: Iterable[Snapshot]) -> list[lineage.Node]:
    """For people: what each was made from."""

    def inputs(snapshot: Snapshot) -> list[Snapshot]:
        return sorted(
            snapshots.get_many(db, lineage.input_ids(snapshot)), key=lambda s: -s.created_at
        )

    return lineage.trees(roots, inputs)


def descendants(db: Session, root: Snapshot) -> lineage.Node:
    """For people: what was made from it."""

    def made_from(snapshot: Snapshot) -> list[Snapshot]:
        filters = ListSnapshotsRequest(made_from=snapshot.id, without_parts=True)
        return list(islice(matching(db, filters, lineage.BRANCHES + 1), lineage.BRANCHES + 1))

    return lineage.trees([root], made_from)[0]
