"""A plan for each operation. `client.py` documents them; both clients only run them."""

import os
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from functools import partial
from itertools import batched
from typing import Any

from google.protobuf.message import Message

from snapreg._common import limits
from snapreg._common.states import State, state_number
from snapreg._rpc import claims
from snapreg._rpc.messages import is_a, microseconds, ours, snapshot_fields
from snapreg._rpc.retries import new_id
from snapreg._rpc.session import Session
from snapreg._rpc.steps import Plan
from snapreg._rpc.streams import Changes, Pages
from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1.resources_pb2 import ResourceHandle, Run, Snapshot
from snapreg.v1.tensorflow_pb2 import (
    MemoryDump,
    ResourceHandleProto,
    SnapShot,
    SnapshotMetadataRecord,
)


def register(session: Session, record: Message, **fields: Any) -> Plan[Snapshot]:
    snapshot = Snapshot(record=ours(SnapshotMetadataRecord, record), **snapshot_fields(fields))
    return (yield from register_many(session, [snapshot]))[0]


def register_many(session: Session, records: Iterable[Message]) -> Plan[list[Snapshot]]:
    request = rpc.RegisterSnapshotsRequest(request_id=new_id())
    add, run_id = request.snapshots.add, session.settings.run_id
    for item in records:
        snapshot = add()
        if isinstance(item, Snapshot):
            snapshot.CopyFrom(item)
        else:
            snapshot.record.CopyFrom(ours(SnapshotMetadataRecord, item))
        snapshot.run_id = snapshot.run_id or run_id
    if not request.snapshots:
        return []
    return list((yield from session.call("RegisterSnapshots", request)).snapshots)


def finalize(session: Session, snapshot_id: str, timeout: float, **fields: Any) -> Plan[Snapshot]:
    return (yield from claims.finalize(session, snapshot_id, timeout, **fields)).snapshot


def lookup(session: Session, graph_hash: str, volume: str) -> Plan[Snapshot | None]:
    request = rpc.LookupByGraphHashRequest(graph_hash=graph_hash, volume=volume)
    response = yield from session.call("LookupByGraphHash", request)
    return response.snapshot if response.HasField("snapshot") else None


def lookup_many(
    session: Session, graph_hashes: Iterable[str], volume: str
) -> Plan[dict[str, Snapshot]]:
    if isinstance(graph_hashes, str):
        raise TypeError("expected a list of graph hashes, not one string")
    found: dict[str, Snapshot] = {}
    for batch in batches(graph_hashes):
        while batch:
            request = rpc.BatchLookupByGraphHashRequest(graph_hashes=batch, volume=volume)
            response = yield from session.call("BatchLookupByGraphHash", request)
            found.update({s.record.graph_hash: s for s in response.snapshots})
            batch = response.unanswered
    return found


def get_snapshot(session: Session, snapshot_id: str, files: bool) -> Plan[rpc.GetSnapshotResponse]:
    request = rpc.GetSnapshotRequest(snapshot_id=snapshot_id, include_files=files)
    return session.call("GetSnapshot", request)


def list_snapshots(
    session: Session,
    state: State | None,
    since: datetime | int | None,
    before: datetime | int | None,
    **filters: Any,
) -> Pages[Snapshot]:
    request = rpc.ListSnapshotsRequest(
        state=state_number(state),
        created_since=microseconds(since),
        created_before=microseconds(before),
        **filters,
    )
    return Pages(session, "ListSnapshots", request, "snapshots")


def claim(
    session: Session,
    timeout: float | None,
    on_wait: Callable[[Snapshot], None] | None,
    **fields: Any,
) -> Plan[claims.Attempt]:
    return claims.acquire(session, rpc.ClaimSnapshotRequest(**fields), timeout, on_wait)


def reuse(session: Session, graph_hash: str, volume: str, files: bool) -> Plan[Snapshot]:
    request = rpc.ClaimSnapshotRequest(
        graph_hash=graph_hash, volume=volume, reuse_only=True, include_files=files
    )
    return (yield from claims.acquire(session, request, 0)).snapshot


def change_state(session: Session, method: str, **fields: Any) -> Plan[Snapshot]:
    """Any of the RPCs that take a snapshot's id and answer with the snapshot."""
    request = getattr(rpc, f"{method}Request")(request_id=new_id(), **fields)
    snapshot: Snapshot = (yield from session.call(method, request)).snapshot
    return snapshot


def relocate(session: Session, snapshot_ids: list[str], root_uri: str) -> Plan[None]:
    for batch in batches(snapshot_ids):
        request = rpc.RelocateSnapshotsRequest(snapshot_ids=batch, root_uri=root_uri)
        yield from session.call("RelocateSnapshots", request)


def watch(session: Session, state: State | None, **filters: Any) -> Plan[Changes]:
    changes = Changes(session, rpc.WatchRequest(state=state_number(state), **filters))
    yield from changes.start()
    return changes


def put_handles(session: Session, handles: Iterable[Message]) -> Plan[None]:
    def put(batch: Sequence[ResourceHandleProto], execution_id: str) -> Plan[None]:
        request = rpc.PutResourceHandlesRequest(
            run_id=session.settings.run_id,
            execution_id=execution_id,
            handles=batch,
            request_id=new_id(),
        )
        yield from session.call("PutResourceHandles", request)

    for batch in batches([ours(ResourceHandleProto, handle) for handle in handles]):
        session.execution.has_handles = True
        yield from session.execution.within(partial(put, batch))


def list_handles(session: Session, run_id: str, page_size: int) -> Pages[ResourceHandle]:
    request = rpc.ListResourceHandlesRequest(run_id=run_id, page_size=page_size)
    return Pages(session, "ListResourceHandles", request, "handles")


def report_memory(session: Session, samples: Iterable[Message] | Message) -> Plan[None]:
    if isinstance(samples, Message):
        samples = [samples] if is_a(SnapShot, samples) else ours(MemoryDump, samples).snap_shot
    for batch in batches([ours(SnapShot, sample) for sample in samples]):
        request = rpc.ReportMemoryRequest(
            run_id=session.settings.run_id,
            process=f"{socket.gethostname()}, pid {os.getpid()}",
            samples=batch,
            request_id=new_id(),
        )
        yield from session.call("ReportMemory", request)


def get_run(session: Session, run_id: str) -> Plan[rpc.GetRunResponse]:
    return session.call("GetRun", rpc.GetRunRequest(run_id=run_id or session.settings.run_id))


def list_runs(session: Session, page_size: int) -> Pages[Run]:
    return Pages(session, "ListRuns", rpc.ListRunsRequest(page_size=page_size), "runs")


def batches[T](items: Iterable[T]) -> Iterator[Sequence[T]]:
    return batched(items, limits.BATCH, strict=False)
