"""Deciding a claim: reuse, write or wait."""

from itertools import takewhile
from typing import NamedTuple

from snapreg._common import limits
from snapreg._common.parts import is_part
from snapreg.errors import BuildFailed, WrongState
from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1.resources_pb2 import Snapshot, Writer
from snapreg.v1.tensorflow_pb2 import SnapshotMetadataRecord
from snapreg_server.registry import leases, parts, states, waiting
from snapreg_server.store import executions, history, snapshots, uses
from snapreg_server.store.executions import Lease
from snapreg_server.store.session import SECOND
from snapreg_server.store.transaction import Transaction

_FAILURES = 3  # builds in a row, after which those who waited through them give up


class Decision(NamedTuple):
    outcome: rpc.ClaimOutcome.ValueType
    snapshot: Snapshot | None = None
    retry_in: float = 0  # with BUSY: seconds until the holder may lose it; 0 to stop waiting
    took_over: bool = False
    is_first: bool = False


def decide(tx: Transaction, request: rpc.ClaimSnapshotRequest, *, waited: bool = False) -> Decision:
    decision = _decide(tx, request, waited)
    if decision.outcome != rpc.CLAIM_OUTCOME_BUSY:
        if request.wait_seconds or request.waiting_since:
            waiting.end(tx, request)
    elif request.wait_seconds and not waited:
        waiting.begin(tx, request)
    return decision


def _decide(tx: Transaction, request: rpc.ClaimSnapshotRequest, waited: bool) -> Decision:
    execution_id, key = request.execution_id, (request.graph_hash, request.volume)
    found = snapshots.standing(tx, execution_id, *key, _given_up(execution_id, request.claim_id))
    if found is None or found.claimant.ended_at:
        raise leases.ended(execution_id)
    claimant, is_first = found.claimant, not found.has_unfinalized
    held = None if is_first else snapshots.claim_of_key(tx, *key)
    if held and (held.snapshot.writer.execution_id, held.id) == (claimant.id, request.claim_id):
        return Decision(rpc.CLAIM_OUTCOME_GRANTED, held.snapshot)

    if snapshot := found.finalized:
        reuse(tx, snapshot, claimant)
        _count_hit(tx, snapshot, claimant.run_id, request.reuse_only, 1)
        parts.note(tx, request.labels, request.volume, done=True)
        return Decision(rpc.CLAIM_OUTCOME_REUSE, snapshot)
    if request.reuse_only:
        return Decision(rpc.CLAIM_OUTCOME_MISSING)

    if request.waiting_since and not (held and held.snapshot.created_at == request.waiting_since):
        _require_hope(tx, request)
    lapse = "its lease lapsed"
    if held:
        holder = leases.require_open(tx, held.snapshot.writer.execution_id)
        left = leases.time_left(holder, tx.status) / SECOND
        if request.stall_seconds and left > 0:
            left = min(left, request.stall_seconds - _stalled_for(held.snapshot.writer, tx))
            lapse = f"its progress stopped for {request.stall_seconds:g} s"
        if left > 0:
            return Decision(rpc.CLAIM_OUTCOME_BUSY, held.snapshot, left)
    if found.is_marked:
        raise WrongState(f"claim {request.claim_id!r} was given up; claim again with a new id")
    if leases.time_left(claimant, tx.status) <= 0:
        if waited:  # it may have frozen meanwhile, and would hold the key for nothing
            return Decision(rpc.CLAIM_OUTCOME_BUSY)
        executions.renew(tx, claimant)
        if held and held.snapshot.writer.execution_id == claimant.id:
            return Decision(rpc.CLAIM_OUTCOME_BUSY, held.snapshot, claimant.lease / SECOND)
    if held:
        reason = f"{lapse} and run {claimant.run_id} took over"
        states.move(tx, held.snapshot, states.ABANDONED, reason)
    granted = _grant(tx, request, claimant)
    return Decision(rpc.CLAIM_OUTCOME_GRANTED, granted, took_over=bool(held), is_first=is_first)


def _stalled_for(writer: Writer, tx: Transaction) -> float:
    """In seconds. Time in an outage does not count, since no report could arrive."""
    if not writer.progress.ByteSize():
        return 0
    return max(0, tx.status.time_since(writer.progressed_at)) / SECOND


def _require_hope(tx: Transaction, request: rpc.ClaimSnapshotRequest) -> None:
    """A writer that was killed or stopped neither counts as a failure nor ends a row of them."""
    attempts = snapshots.attempts_since(
        tx, request.graph_hash, request.volume, request.waiting_since
    )
    unfinished = takewhile(lambda attempt: not attempt.finalized_at, attempts)
    failed = [attempt for attempt in unfinished if attempt.writer.failed][:_FAILURES]
    if len(failed) == _FAILURES:
        reasons = "; ".join(f"run {s.run_id!r}: {s.reason:.400}" for s in reversed(failed))
        raise BuildFailed(f"{_FAILURES} builds in a row failed while this job waited: {reasons}")


def reuse(tx: Transaction, snapshot: Snapshot, reader: Lease) -> None:
    snapshot.used_at = max(tx.status.now, snapshot.used_at + 1)
    snapshot.reuse_count += 1
    snapshots.save(tx, snapshot)
    uses.pin(tx, snapshot, reader.id)
    uses.add_reader(tx, snapshot, reader.run_id)


def undo_reuse(tx: Transaction, request: rpc.UndoReuseRequest) -> rpc.UndoReuseResponse:
    snapshot = states.require(tx, request.snapshot_id)
    if uses.undo_read(tx, snapshot, request.run_id):
        snapshot.reuse_count -= 1
        snapshots.save(tx, snapshot)
        _count_hit(tx, snapshot, request.run_id, request.reuse_only, -1)
    return rpc.UndoReuseResponse()


def _count_hit(
    tx: Transaction, snapshot: Snapshot, run_id: str, reuse_only: bool, times: int
) -> None:
    hits, saved = 1, parts.build_seconds(snapshot)
    if is_part(snapshot):  # its whole is the hit or the miss
        hits = 0
        if snapshot.run_id == run_id:  # the run has only collected its own work
            saved = 0
    elif reuse_only:  # a job that offers to write a whole has been counted for each part
        saved += snapshot.parts.build_seconds
    tx.tally(snapshot.volume, hits=times * hits, saved_seconds=times * saved)


def refuse_later(tx: Transaction, execution_id: str, claim_id: str) -> None:
    """A given-up claim may still be on its way, and nobody would hear of its grant."""
    mark = _given_up(execution_id, claim_id)
    if not history.answer_to(tx, mark):
        history.add_answer(tx, mark, b"", b"")


def _given_up(execution_id: str, claim_id: str) -> str:
    """Kept among the request ids, and longer than any of them can be."""
    return f"given up {len(execution_id)} {execution_id} {claim_id}".rjust(limits.ID_BYTES + 1)


def _grant(tx: Transaction, request: rpc.ClaimSnapshotRequest, writer: Lease) -> Snapshot:
    snapshot = Snapshot(
        id=next(snapshots.new_ids()),
        record=SnapshotMetadataRecord(
            graph_hash=request.graph_hash, run_id=writer.run_id, creation_timestamp=tx.status.now
        ),
        volume=request.volume,
        run_id=writer.run_id,
        name=request.name,
        labels=request.labels,
        ingredients=request.ingredients,
        state=states.WRITING,
        writer=Writer(execution_id=writer.id, host=writer.host, pid=writer.pid),
    )
    snapshots.add(tx, [snapshot], request.claim_id)
    tx.tally(snapshot.volume, misses=not is_part(snapshot))
    parts.note(tx, request.labels, request.volume, done=False)
    return snapshot
