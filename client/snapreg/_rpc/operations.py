"""Every operation of a client. `snapreg.Client` and `snapreg.aio.Client` only run them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from google.protobuf.message import Message

from snapreg._common import limits
from snapreg._common.states import State, state_number
from snapreg._datasets import layout
from snapreg._rpc import claims
from snapreg._rpc.driver import Driver
from snapreg._rpc.execution import Execution
from snapreg._rpc.link import LONG_PATIENCE, Link, new_id
from snapreg._rpc.messages import Contents, content_fields, is_a, microseconds, ours
from snapreg._rpc.settings import Settings
from snapreg._rpc.steps import Plan, work
from snapreg._rpc.streams import Changes, Pages
from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1.resources_pb2 import Cursor, ResourceHandle, Run, Snapshot
from snapreg.v1.tensorflow_pb2 import (
    MemoryDump,
    ResourceHandleProto,
    SnapShot,
    SnapshotMetadataRecord,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")


class Operations:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.link = Link(settings)
        self.driver = Driver(settings)  # the heartbeat blocks, even in an asyncio client
        self.execution = Execution(self.link, self.driver)

    def register(
        self,
        record: Message,
        *,
        volume: str = "",
        name: str = "",
        labels: Mapping[str, str] | None = None,
        **contents: Unpack[Contents],
    ) -> Plan[Snapshot]:
        """Stores a SnapshotMetadataRecord. If it is already finalized, so is the snapshot."""
        snapshot = Snapshot(
            record=ours(SnapshotMetadataRecord, record),
            volume=volume,
            name=name,
            labels=labels,
            **content_fields(contents),
        )
        return (yield from self.register_many([snapshot]))[0]

    def register_many(self, records: Iterable[Message]) -> Plan[list[Snapshot]]:
        """Stores up to 1,000 records, or whole Snapshots, all or none."""
        request = rpc.RegisterSnapshotsRequest(request_id=new_id())
        add, run_id = request.snapshots.add, self.settings.run_id
        for item in records:
            snapshot = add()
            if isinstance(item, Snapshot):
                snapshot.CopyFrom(item)
            else:
                snapshot.record.CopyFrom(ours(SnapshotMetadataRecord, item))
            snapshot.run_id = snapshot.run_id or run_id
        if not request.snapshots:
            return []
        return list((yield from self.link.call("RegisterSnapshots", request)).snapshots)

    def finalize(
        self,
        snapshot_id: str,
        *,
        num_elements: int | None = None,
        record: Message | None = None,
        timeout: float = LONG_PATIENCE,
        **contents: Unpack[Contents],
    ) -> Plan[Snapshot]:
        """Ends a registered snapshot as FINALIZED, or as DUPLICATE if its key is taken."""
        plan = claims.finalize(self.link, snapshot_id, num_elements, record, timeout, contents)
        return (yield from plan).snapshot

    def lookup(self, graph_hash: str, *, volume: str = "") -> Plan[Snapshot | None]:
        """The finalized snapshot of a graph hash: on `volume`, or the newest on any."""
        request = rpc.LookupByGraphHashRequest(graph_hash=graph_hash, volume=volume)
        response = yield from self.link.call("LookupByGraphHash", request)
        return response.snapshot if response.HasField("snapshot") else None

    def lookup_many(
        self, graph_hashes: Iterable[str], *, volume: str = ""
    ) -> Plan[dict[str, Snapshot]]:
        """`lookup` for any number of hashes. Those not found are left out."""
        if isinstance(graph_hashes, str):
            raise TypeError("expected a list of graph hashes, not one string")
        found: dict[str, Snapshot] = {}
        for batch in _batches(list(graph_hashes)):
            while batch:
                request = rpc.BatchLookupByGraphHashRequest(graph_hashes=batch, volume=volume)
                response = yield from self.link.call("BatchLookupByGraphHash", request)
                found.update({s.record.graph_hash: s for s in response.snapshots})
                batch = response.unanswered
        return found

    def get_snapshot(
        self, snapshot_id: str, *, files: bool = False
    ) -> Plan[rpc.GetSnapshotResponse]:
        """A `.snapshot` by id or id prefix, with its `.execution`, `.readers` and `.pinned_by`."""
        request = rpc.GetSnapshotRequest(snapshot_id=snapshot_id, include_files=files)
        return self.link.call("GetSnapshot", request)

    def list_snapshots(
        self,
        *,
        run_id: str = "",
        read_by: str = "",
        graph_hash: str = "",
        volume: str = "",
        state: State | None = None,
        name: str = "",
        labels: Mapping[str, str] | None = None,
        feature: str = "",
        since: datetime | int | None = None,
        before: datetime | int | None = None,
        pinned: bool = False,
        page_size: int = 0,
    ) -> Pages[Snapshot]:
        """The snapshots that match every filter given, newest first."""
        request = rpc.ListSnapshotsRequest(
            run_id=run_id,
            read_by=read_by,
            graph_hash=graph_hash,
            volume=volume,
            state=state_number(state),
            name=name,
            labels=labels,
            feature=feature,
            created_since=microseconds(since),
            created_before=microseconds(before),
            pinned=pinned,
            page_size=page_size,
        )
        return Pages(self.link, "ListSnapshots", request, "snapshots")

    def claim(
        self,
        graph_hash: str,
        *,
        volume: str = "",
        timeout: float | None = None,
        name: str = "",
        labels: Mapping[str, str] | None = None,
        ingredients: Mapping[str, str] | None = None,
        files: bool = False,
        on_wait: Callable[[Snapshot], None] | None = None,
    ) -> Plan[claims.Attempt]:
        """Gets a snapshot to reuse or the right to write it, waiting while another job writes.

        Raises Busy after `timeout` seconds. `on_wait` gets the holder's snapshot now and then.
        With `files`, a reused snapshot comes with its file list.
        """
        request = rpc.ClaimSnapshotRequest(
            graph_hash=graph_hash,
            volume=volume,
            name=name,
            labels=labels,
            ingredients=ingredients,
            include_files=files,
        )
        return claims.acquire(self.link, self.execution, request, timeout, on_wait)

    def reuse(self, graph_hash: str, *, volume: str = "", files: bool = False) -> Plan[Snapshot]:
        """Pins a key's finalized snapshot and records this run as a reader, or raises NotFound."""
        request = rpc.ClaimSnapshotRequest(
            graph_hash=graph_hash, volume=volume, reuse_only=True, include_files=files
        )
        return (yield from claims.acquire(self.link, self.execution, request, 0)).snapshot

    def abort(self, snapshot_id: str, reason: str = "") -> Plan[Snapshot]:
        """Abandons a snapshot that is being written, whoever is writing it."""
        return self._retire("AbortSnapshot", snapshot_id=snapshot_id, reason=reason)

    def invalidate(self, snapshot_id: str, reason: str = "") -> Plan[Snapshot]:
        """Retires a finished snapshot, so that the next job builds its key again."""
        plan = self._retire("InvalidateSnapshot", snapshot_id=snapshot_id, reason=reason)
        snapshot = yield from plan
        yield from work(layout.unmark, snapshot)
        return snapshot

    def delete(
        self, snapshot_id: str, reason: str = "", *, if_unused_since: int | None = None
    ) -> Plan[Snapshot]:
        """Marks a snapshot DELETED, or raises InUse. It removes no files."""
        return self._retire(
            "DeleteSnapshot",
            snapshot_id=snapshot_id,
            reason=reason,
            if_unused_since=if_unused_since,
        )

    def _retire(self, method: str, **fields: Any) -> Plan[Snapshot]:
        request = getattr(rpc, f"{method}Request")(request_id=new_id(), **fields)
        snapshot: Snapshot = (yield from self.link.call(method, request)).snapshot
        return snapshot

    def watch(
        self,
        *,
        cursor: Cursor | None = None,
        run_id: str = "",
        graph_hash: str = "",
        volume: str = "",
        state: State | None = None,
        name: str = "",
        labels: Mapping[str, str] | None = None,
    ) -> Plan[Changes]:
        """Each matching snapshot as it changes state, from now or from `cursor`, without gaps."""
        request = rpc.WatchRequest(
            cursor=cursor,
            run_id=run_id,
            graph_hash=graph_hash,
            volume=volume,
            state=state_number(state),
            name=name,
            labels=labels,
        )
        changes = Changes(self.link, request)
        yield from changes.start()
        return changes

    def put_handles(self, handles: Iterable[Message]) -> Plan[None]:
        """Records ResourceHandleProtos of this process. They are `live` for as long as it is."""

        def put(batch: Sequence[ResourceHandleProto], execution_id: str) -> Plan[None]:
            request = rpc.PutResourceHandlesRequest(
                run_id=self.settings.run_id,
                execution_id=execution_id,
                handles=batch,
                request_id=new_id(),
            )
            yield from self.link.call("PutResourceHandles", request)

        for batch in _batches([ours(ResourceHandleProto, handle) for handle in handles]):
            yield from self.execution.within(partial(put, batch))

    def list_handles(self, *, run_id: str = "", page_size: int = 0) -> Pages[ResourceHandle]:
        """The handles of one run or of all, each with `.handle` and `.live`."""
        request = rpc.ListResourceHandlesRequest(run_id=run_id, page_size=page_size)
        return Pages(self.link, "ListResourceHandles", request, "handles")

    def report_memory(self, samples: Iterable[Message] | Message) -> Plan[None]:
        """Adds SnapShot samples, or those of a MemoryDump, to this run's timeline."""
        if isinstance(samples, Message):
            samples = [samples] if is_a(SnapShot, samples) else ours(MemoryDump, samples).snap_shot
        for batch in _batches([ours(SnapShot, sample) for sample in samples]):
            request = rpc.ReportMemoryRequest(
                run_id=self.settings.run_id, samples=batch, request_id=new_id()
            )
            yield from self.link.call("ReportMemory", request)

    def get_run(self, run_id: str = "") -> Plan[rpc.GetRunResponse]:
        """A `.run`, by default this one, with its `.executions` and its `.memory` timeline."""
        return self.link.call("GetRun", rpc.GetRunRequest(run_id=run_id or self.settings.run_id))

    def list_runs(self, *, page_size: int = 0) -> Pages[Run]:
        """Every run, newest first."""
        return Pages(self.link, "ListRuns", rpc.ListRunsRequest(page_size=page_size), "runs")

    def close(self) -> Plan[None]:
        """Releases this client's claims and pins. A normal exit does the same."""
        try:
            yield from self.execution.end()
        finally:
            self.link.closed = True
            self.driver.close()


def _batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + limits.BATCH] for start in range(0, len(items), limits.BATCH))
