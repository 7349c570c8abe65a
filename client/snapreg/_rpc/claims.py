"""Claiming a key, waiting for it, and finishing or giving up."""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from google.protobuf.message import Message

from snapreg._rpc.execution import Execution, Hold
from snapreg._rpc.link import LONG_PATIENCE, Link, new_id
from snapreg._rpc.messages import Contents, content_fields, ours
from snapreg._rpc.steps import Plan
from snapreg.errors import Busy, InvalidArgument, LeaseLost, Misuse, NotFound
from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1.resources_pb2 import Progress, Snapshot
from snapreg.v1.tensorflow_pb2 import SnapshotMetadataRecord

if TYPE_CHECKING:
    from typing_extensions import Unpack

# One call waits this long on the server, which answers at once if the key changes meanwhile.
_WAIT_SECONDS = 15.0
_WATCHED_WAIT_SECONDS = 2.0


class Attempt:
    """A claim that has been answered: with a snapshot to reuse, or with one to write."""

    def __init__(
        self, link: Link, execution: Execution, claim_id: str, snapshot: Snapshot, hold: Hold | None
    ) -> None:
        self._link = link
        self._execution = execution
        self._id = claim_id
        self._hold = hold  # until it is finalized or given up
        self.granted = hold is not None
        self.snapshot = snapshot
        self._own_id = snapshot.id

    @property
    def lost(self) -> bool:
        return self._hold is not None and self._hold.lost

    def check_lost(self) -> Plan[bool]:
        """`lost`, as of now if the server answers."""
        yield from self._execution.flush()
        return self.lost

    def report_progress(self, elements: int, *, total: int = 0, bytes: int = 0) -> None:
        if self.lost:
            raise LeaseLost(f"the claim on {self.snapshot.record.graph_hash!r} is no longer held")
        if min(elements, total, bytes) < 0:  # the server would refuse the whole heartbeat
            raise InvalidArgument("progress cannot be negative")
        if self._hold:
            progress = Progress(elements=elements, total_elements=total, bytes=bytes)
            self._execution.report(self._hold, progress)

    def finalize(
        self,
        *,
        num_elements: int | None = None,
        record: Message | None = None,
        timeout: float = LONG_PATIENCE,
        **contents: Unpack[Contents],
    ) -> Plan[Snapshot]:
        """Returns the key's snapshot: this one, or the winner if another finished first."""
        if not self.granted:
            raise Misuse("this claim reuses a snapshot, so it has nothing to finalize")
        try:
            response = yield from finalize(
                self._link, self._own_id, num_elements, record, timeout, contents
            )
        except (LeaseLost, NotFound) as error:  # a restored registry may not know the claim
            if self._hold:
                self._hold.lost = True
            raise LeaseLost(str(error)) from None
        self.snapshot = response.winner if response.HasField("winner") else response.snapshot
        self._hold = None
        self._execution.pinned(self.snapshot.id, self._id)
        return self.snapshot

    def abort(self, reason: str = "aborted") -> Plan[None]:
        """Frees the key for another job. Does nothing after `finalize` or a reuse."""
        if self._hold:
            self._hold = None
            self._execution.give_up(self._id, reason)
            yield from self._execution.flush()

    def leave(self, error: BaseException | None) -> Plan[None]:
        """Aborts unless finalized, giving the error as the reason."""
        raised = f"{type(error).__name__}: {error}".removesuffix(": ")
        reason = raised if error else "left without finalizing"
        plan = self.abort(reason)
        if isinstance(error, GeneratorExit):
            next(plan, None)  # a plan that is being closed cannot yield; the heartbeat takes over
        else:
            yield from plan


def finalize(
    link: Link,
    snapshot_id: str,
    num_elements: int | None,
    record: Message | None,
    timeout: float,
    contents: Contents,
) -> Plan[rpc.FinalizeSnapshotResponse]:
    request = rpc.FinalizeSnapshotRequest(
        snapshot_id=snapshot_id,
        num_elements=num_elements,
        record=None if record is None else ours(SnapshotMetadataRecord, record),
        request_id=new_id(),
        **content_fields(contents),
    )
    return link.call("FinalizeSnapshot", request, patience=timeout)


def acquire(
    link: Link,
    execution: Execution,
    request: rpc.ClaimSnapshotRequest,
    timeout: float | None,
    on_wait: Callable[[Snapshot], None] | None = None,
    patience: float | None = None,
) -> Plan[Attempt]:
    """`patience` bounds an outage. Without it, only a wait sits out a long one."""
    check_timeout(timeout)
    key, owner = (request.graph_hash, request.volume), _caller()
    if not request.reuse_only and execution.holds(key, owner):
        raise Misuse(f"this thread or task already holds {key[0]!r}, and would wait for itself")
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    claim_id = request.claim_id = new_id()
    longest_wait = _WATCHED_WAIT_SECONDS if on_wait else _WAIT_SECONDS
    bearable = patience

    def ask(execution_id: str) -> Plan[rpc.ClaimSnapshotResponse]:
        request.execution_id = execution_id
        return link.call("ClaimSnapshot", request, patience=bearable, wait=request.wait_seconds)

    try:
        # The first call does not wait, so that the holder is known before any outage.
        response = yield from execution.within(ask)
        while response.outcome == rpc.CLAIM_OUTCOME_BUSY and deadline > time.monotonic():
            if on_wait:
                on_wait(response.snapshot)
            left = max(0, deadline - time.monotonic())
            request.wait_seconds = min(left, longest_wait)
            bearable = min(left + 1, patience or LONG_PATIENCE)
            response = yield from execution.within(ask)
        snapshot, hold = response.snapshot, None
        if response.outcome == rpc.CLAIM_OUTCOME_GRANTED:
            hold = Hold(key, owner)
            execution.hold(claim_id, hold)
            return Attempt(link, execution, claim_id, snapshot, hold)
    except BaseException as error:
        # It may have been granted without our hearing of it.
        execution.give_up(claim_id, f"the job stopped waiting: {type(error).__name__}")
        raise
    if response.outcome == rpc.CLAIM_OUTCOME_REUSE:
        execution.pinned(snapshot.id, claim_id)
        return Attempt(link, execution, claim_id, snapshot, None)
    if response.outcome == rpc.CLAIM_OUTCOME_MISSING:
        raise NotFound(f"no finalized snapshot has the graph hash {key[0]!r}")
    execution.give_up(claim_id, "the job stopped waiting")  # a lost attempt may still be waiting
    raise Busy(f"{key[0]!r} is still being written by {writer_of(snapshot)}", snapshot)


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not timeout >= 0:
        raise InvalidArgument("timeout: must be None, or zero or more seconds")


def writer_of(snapshot: Snapshot) -> str:
    return f"run {snapshot.run_id!r} (pid {snapshot.writer.pid} on {snapshot.writer.host!r})"


def _caller() -> object:
    try:
        return asyncio.current_task() or threading.current_thread()
    except RuntimeError:
        return threading.current_thread()
