"""Registering, finalizing and relocating snapshots.

Rules run under the write lock, which heartbeats need too. So they never walk a file list:
`take_files` takes the lists out of a request beforehand, and the rule gets them packed.
"""

import secrets
from collections import Counter
from collections.abc import Iterable, Mapping

from google.protobuf.unknown_fields import UnknownFieldSet

from snapreg._common import limits
from snapreg._common.parts import WHOLE_FORMAT
from snapreg.errors import AlreadyExists, InvalidArgument, LeaseLost, WrongState
from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1.resources_pb2 import Snapshot
from snapreg_server.registry import claims, leases, parts, states
from snapreg_server.registry.states import DUPLICATE, FINALIZED, WRITING
from snapreg_server.store import executions, runs, search, snapshots, uses
from snapreg_server.store.snapshots import FileList
from snapreg_server.store.transaction import Transaction

Owner = Snapshot | rpc.FinalizeSnapshotRequest
Lists = Mapping[int, FileList]  # by their owner's place in the request


def take_files(owners: Iterable[Owner]) -> Lists:
    lists = {}
    for index, owner in enumerate(owners):
        if owner.files:
            lists[index] = snapshots.pack_files(owner.files)
            owner.ClearField("files")
    return lists


def register(tx: Transaction, request: rpc.RegisterSnapshotsRequest, lists: Lists) -> bytes:
    # A copy, since a mutation may be run again.
    given = list(rpc.RegisterSnapshotsRequest.FromString(request.SerializeToString()).snapshots)
    # Fields are read once and carried along, since rereading them slows a batch measurably.
    records = [snapshot.record for snapshot in given]
    hashes = [record.graph_hash for record in records]
    known = _stored(tx, given)
    taken = snapshots.finalized_keys(tx, hashes)
    now, ids = tx.status.now, snapshots.new_ids()
    new = []
    new_lists = []
    run_ids: dict[str, None] = {}
    finalized = []
    for index, snapshot in enumerate(given):
        record, volume = records[index], snapshot.volume
        key = (hashes[index], volume)
        if not (chosen := snapshot.id):
            snapshot.id = next(ids)
        elif (stored := known.setdefault(chosen, snapshot)) is not snapshot:
            if key != (stored.record.graph_hash, stored.volume):
                raise AlreadyExists(f"snapshots[{index}].id: {chosen} belongs to another key")
            given[index] = stored
            continue
        if not (run_id := snapshot.run_id):
            run_id = snapshot.run_id = record.run_id or secrets.token_hex(8)
        run_ids[run_id] = None
        record.run_id = record.run_id or run_id
        record.creation_timestamp = record.creation_timestamp or now
        if listed := lists.get(index):
            new_lists.append((snapshot, listed))
        _measure(snapshot, listed, index)
        state = WRITING
        if record.finalized:
            state = DUPLICATE if key in taken else FINALIZED
            snapshot.finalized_at = snapshot.used_at = now
            taken.add(key)
        if state == FINALIZED:
            finalized.append(volume)
        snapshot.state = state
        new.append(snapshot)

    bodies = snapshots.add(tx, new)
    for snapshot, listed in new_lists:
        snapshots.add_files(tx, snapshot, listed)
    runs.add(tx, run_ids)
    for volume, count in Counter(finalized).items():
        tx.tally(volume, finalized=count)
    for snapshot in new:
        if snapshot.total_bytes and snapshot.state != WRITING:
            tx.tally(snapshot.volume, bytes=snapshot.total_bytes)
    return b"".join(bodies if len(new) == len(given) else map(snapshots.pack, given))


def _stored(tx: Transaction, given: list[Snapshot]) -> dict[str, Snapshot]:
    """Those whose ids are stored. An id costs its whole snapshot each time that it is named."""
    chosen = [s for s in given if s.id]
    sizes = snapshots.sizes(tx, [s.id for s in chosen])
    stored_ids = list(sizes)
    repeated = 0
    for snapshot in chosen:
        if snapshot.id in sizes:
            repeated += sizes[snapshot.id]
        else:
            sizes[snapshot.id] = min(snapshot.ByteSize(), limits.SNAPSHOT_BYTES)
    if repeated > 2 * limits.REQUEST_BYTES:  # room to repeat any batch that was once accepted
        raise InvalidArgument(
            f"snapshots: their ids name {repeated:,} bytes that are already registered; "
            f"the limit is {2 * limits.REQUEST_BYTES:,}. Send fewer at a time."
        )
    return {s.id: s for s in snapshots.get_many(tx, stored_ids)}


def finalize(
    tx: Transaction, request: rpc.FinalizeSnapshotRequest, lists: Lists
) -> rpc.FinalizeSnapshotResponse:
    stored, winner = snapshots.get_with_winner(tx, request.snapshot_id)
    if stored is None:
        raise states.unknown(request.snapshot_id)
    is_claim = stored.HasField("writer")
    if stored.state != WRITING and not stored.finalized_at and is_claim:
        raise LeaseLost(
            f"{states.explain(stored)}, so it cannot be finalized. Claim its key again."
        )
    if stored.state not in (WRITING, FINALIZED, DUPLICATE):
        raise WrongState(f"{states.explain(stored)}, so it cannot be finalized")

    snapshot, listed = _completed(stored, request), lists.get(0)
    _measure(snapshot, listed)
    if stored.state == WRITING:
        sources = snapshots.get_many(tx, list(snapshot.inputs))
        for source in sources:
            if states.is_retired(source):
                raise WrongState(f"inputs: {states.explain(source)}")
        if snapshot.format == WHOLE_FORMAT:
            snapshot.parts.CopyFrom(parts.summary(sources))
            parts.note_whole(tx, sources, snapshot.volume)
        parts.note(tx, snapshot.labels, snapshot.volume, done=True)
        snapshot.finalized_at = snapshot.used_at = tx.status.now
        states.move(tx, snapshot, DUPLICATE if winner else FINALIZED)
        if listed:
            snapshots.drop_files(tx, stored)
            snapshots.add_files(tx, snapshot, listed)
        if request.features or snapshot.inputs or request.record.run_id:
            search.reindex(tx, stored, snapshot)
        if is_claim and winner:
            claims.reuse(tx, winner, leases.require_open(tx, snapshot.writer.execution_id))
        elif is_claim:
            uses.pin(tx, snapshot, snapshot.writer.execution_id)
    else:
        same_files = not listed or listed.body == snapshots.file_list(tx, stored)
        if snapshot != stored or not same_files:
            raise WrongState(f"{states.explain(stored)} with other values, which cannot change")
        # The key may have another answer by now, which the writer is about to read.
        writer = executions.get(tx, snapshot.writer.execution_id)
        if winner and writer and not writer.ended_at:
            uses.pin(tx, winner, writer.id)
    if snapshot.state == FINALIZED:
        winner = None
    return rpc.FinalizeSnapshotResponse(snapshot=snapshot, winner=winner)


def relocate(
    tx: Transaction, request: rpc.RelocateSnapshotsRequest
) -> rpc.RelocateSnapshotsResponse:
    for snapshot in sorted(
        snapshots.get_many(tx, list(request.snapshot_ids)), key=lambda s: s.created_at
    ):
        if snapshot.path:
            snapshot.uri = f"{request.root_uri}/{snapshot.path}"
            if len(snapshot.uri.encode()) > limits.PATH_BYTES:
                raise InvalidArgument(f"root_uri: gives a uri of over {limits.PATH_BYTES:,} bytes")
            snapshots.save(tx, snapshot)
    return rpc.RelocateSnapshotsResponse()


def _completed(stored: Snapshot, request: rpc.FinalizeSnapshotRequest) -> Snapshot:
    """A copy of the snapshot with the request's values in it."""
    snapshot = Snapshot()
    snapshot.CopyFrom(stored)
    record = snapshot.record
    if request.HasField("record"):
        if request.record.graph_hash not in ("", record.graph_hash):
            raise InvalidArgument(f"record.graph_hash: must be {record.graph_hash!r} or empty")
        if len(UnknownFieldSet(request.record)):
            record.DiscardUnknownFields()  # merging would append to them rather than replace
        if request.record.dtype:
            record.ClearField("dtype")
        record.MergeFrom(request.record)
    if request.HasField("num_elements"):
        record.num_elements = request.num_elements
    record.finalized = True
    for field in ("uri", "path", "format", "content_digest"):
        if value := getattr(request, field):
            setattr(snapshot, field, value)
    if request.HasField("metadata"):
        snapshot.metadata.CopyFrom(request.metadata)
    for name, feature in request.features.items():
        snapshot.features[name].CopyFrom(feature)
    if request.inputs:
        snapshot.inputs[:] = request.inputs
    return snapshot


def _given_size(snapshot: Snapshot) -> int:
    """Leaves out what the registry adds, or one registered at the limit could never finalize."""
    given = Snapshot()
    given.CopyFrom(snapshot)
    for field, _ in given.ListFields():
        if field.number >= Snapshot.STATE_FIELD_NUMBER or field.name == "id":
            given.ClearField(field.name)  # type: ignore[arg-type]
    given.record.finalized = False
    return given.ByteSize()


def _measure(snapshot: Snapshot, listed: FileList | None, index: int | None = None) -> None:
    """Counts its files, and refuses it if the rest is too large to list."""
    if listed:
        snapshot.file_count, snapshot.total_bytes = listed.entries, listed.total_bytes
    may_be_over = snapshot.ByteSize() > limits.SNAPSHOT_BYTES
    if may_be_over and (size := _given_size(snapshot)) > limits.SNAPSHOT_BYTES:
        raise oversized("the snapshot" if index is None else f"snapshots[{index}]", size)


def oversized(field: str, size: int) -> InvalidArgument:
    return InvalidArgument(
        f"{field}: takes {size:,} bytes without its files; the limit is {limits.SNAPSHOT_BYTES:,}"
    )
