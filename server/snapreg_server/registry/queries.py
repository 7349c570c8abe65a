"""Finding snapshots. Answers made of stored bodies are returned already serialized."""

from functools import partial
from typing import NamedTuple

from snapreg._common import limits
from snapreg.errors import InvalidArgument, NotFound
from snapreg.v1 import registry_pb2 as rpc
from snapreg_server.registry import leases, pages, states, waiting
from snapreg_server.store import executions, search, snapshots, status, uses
from snapreg_server.store.session import Session


class Found(NamedTuple):
    response: bytes
    hits: int
    misses: int


def lookup(db: Session, request: rpc.LookupByGraphHashRequest) -> bytes:
    return snapshots.newest_body(db, request.graph_hash, request.volume)


def lookup_many(db: Session, request: rpc.BatchLookupByGraphHashRequest) -> Found:
    wanted = list(request.graph_hashes)
    bodies, rest = snapshots.newest_bodies(db, wanted, request.volume)
    ending = rpc.BatchLookupByGraphHashResponse(unanswered=rest).SerializeToString()
    return Found(b"".join([*bodies, ending]), len(bodies), len(wanted) - len(rest) - len(bodies))


def list_snapshots(db: Session, request: rpc.ListSnapshotsRequest) -> bytes:
    start = request.created_before or pages.END_OF_TIME
    rows, token = pages.read(request, start, partial(search.page, db, request))
    more = rpc.ListSnapshotsResponse(next_page_token=token).SerializeToString() if token else b""
    return b"".join([row[1] for row in rows]) + more


def get(db: Session, request: rpc.GetSnapshotRequest) -> rpc.GetSnapshotResponse:
    """Never with its files, which may be too many to parse here."""
    prefix = request.snapshot_id.lower()
    found = snapshots.starting_with(db, prefix) if len(prefix) >= 4 else []
    if not found:
        raise NotFound(f"no snapshot has the id {prefix!r}; give at least its first four digits")
    if len(found) > 1:
        raise InvalidArgument(f"snapshot_id: several ids start with {prefix!r}; give more digits")
    (snapshot,) = found
    now = status.read(db)
    writer = executions.get(db, snapshot.writer.execution_id)
    in_force = writer and snapshot.state == states.WRITING
    return rpc.GetSnapshotResponse(
        snapshot=snapshot,
        execution=leases.describe(writer, now) if writer else None,
        readers=uses.readers_of(db, snapshot),
        pinned_by=[leases.describe(lease, now) for lease in uses.pinned_by(db, snapshot)],
        waiters=waiting.for_claims(db, [snapshot], now)[0][: limits.BATCH] if in_force else [],
    )


def get_time(db: Session, request: rpc.GetTimeRequest) -> rpc.GetTimeResponse:
    return rpc.GetTimeResponse(now=status.read(db).now)
