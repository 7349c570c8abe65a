"""Claiming a key, waiting for it, and finishing or giving up."""

import asyncio
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from snapreg._common.addresses import Endpoint
from snapreg._rpc.execution import Hold
from snapreg._rpc.messages import snapshot_fields
from snapreg._rpc.retries import OUTAGE_TIMEOUT, new_id
from snapreg._rpc.session import Pin, Session
from snapreg._rpc.steps import Call, Plan
from snapreg.errors import Busy, InvalidArgument, LeaseLost, Misuse, NotFound, Unavailable
from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1.resources_pb2 import Progress, Snapshot

# One call waits this long on the server, which answers at once if the key changes meanwhile.
_WAIT_SECONDS = 10.0
_WATCHED_WAIT_SECONDS = 2.0


class Attempt:
    """A claim that has been answered: with a snapshot to reuse, or with one to write.

    It belongs to the process that made it. A forked child may read it, and changes nothing.
    """

    def __init__(
        self, session: Session, claim_id: str, answer: rpc.ClaimSnapshotResponse, held: Hold | Pin
    ) -> None:
        self._session = session
        self._execution = session.execution
        self._id = claim_id
        self._hold = held if isinstance(held, Hold) else None  # until finalized or given up
        self.pin = held if isinstance(held, Pin) else None
        self.granted = self._hold is not None
        self.snapshot = answer.snapshot
        self.is_first = answer.is_first
        self._own_id = answer.snapshot.id

    @property
    def inherited(self) -> bool:
        return self._execution.pid != os.getpid()

    @property
    def lost(self) -> bool:
        return self._hold is not None and self._hold.lost

    @property
    def given_up(self) -> bool:
        return self.granted and self._hold is None and self.pin is None

    def check_lost(self) -> Plan[bool]:
        """`lost`, as of now if the server answers."""
        if not self.inherited:
            yield from self._execution.flush()
        return self.lost

    def report_progress(self, elements: int, *, total: int = 0, bytes: int = 0) -> None:
        if self.lost:
            raise LeaseLost(f"the claim on {self.snapshot.record.graph_hash!r} is no longer held")
        if min(elements, total, bytes) < 0:  # the server would refuse the whole heartbeat
            raise InvalidArgument("progress cannot be negative")
        if self._hold and not self.inherited:
            progress = Progress(elements=elements, total_elements=total, bytes=bytes)
            self._execution.report(self._hold, progress)

    def finalize(self, timeout: float, **fields: Any) -> Plan[Snapshot]:
        """Returns the key's snapshot: this one, or the winner if another finished first."""
        if not self.granted:
            raise Misuse("this claim reuses a snapshot, so it has nothing to finalize")
        if self.inherited:
            raise Misuse("this claim was made before a fork, and only the parent can finalize it")
        try:
            response = yield from finalize(self._session, self._own_id, timeout, **fields)
        except (LeaseLost, NotFound) as error:  # a restored registry may not know the claim
            self._execution.end_claim(self._id, lost=True)
            raise LeaseLost(str(error)) from None
        self.snapshot = response.winner if response.HasField("winner") else response.snapshot
        self._hold = None
        self._execution.end_claim(self._id)
        self._session.ended_claim(self._id)
        self.pin = self.pin or self._session.pin(self.snapshot.id)
        return self.snapshot

    def abort(self, reason: str, *, failed: bool = False) -> Plan[None]:
        """Does nothing after `finalize` or a reuse."""
        if self._hold and not self.inherited:
            self._hold = None
            self._execution.give_up(self._id, reason, failed=failed)
            self._session.ended_claim(self._id)
            yield from self._execution.flush()

    def leave(self, error: BaseException | None) -> Plan[None]:
        """Aborts unless finalized, giving the error as the reason."""
        raised = f"{type(error).__name__}: {error}".removesuffix(": ")
        # Ctrl-C, cancellation and an outage say nothing of whether the next build would work.
        failed = isinstance(error, Exception) and not isinstance(error, Unavailable)
        plan = self.abort(raised if error else "left without finalizing", failed=failed)
        if isinstance(error, GeneratorExit):
            next(plan, None)  # a coroutine that is being closed cannot await; heartbeats take over
        else:
            yield from plan


def finalize(
    session: Session, snapshot_id: str, timeout: float, **fields: Any
) -> Plan[rpc.FinalizeSnapshotResponse]:
    request = rpc.FinalizeSnapshotRequest(
        snapshot_id=snapshot_id, request_id=new_id(), **snapshot_fields(fields)
    )
    return session.call("FinalizeSnapshot", request, timeout=timeout)


def acquire(
    session: Session,
    request: rpc.ClaimSnapshotRequest,
    timeout: float | None,
    on_wait: Callable[[Snapshot], None] | None = None,
    outage_timeout: float | None = None,
) -> Plan[Attempt]:
    """Waits up to `timeout` for another writer, and up to `outage_timeout` for the registry.

    Without `outage_timeout`, only a claim that is already waiting sits out a long outage.
    """
    check_timeout(timeout)
    execution = session.execution
    key, owner = (request.graph_hash, request.volume), _caller()
    if not request.reuse_only and execution.holds(key, owner):
        yield from execution.flush()  # it may have been lost without our hearing of it
        if execution.holds(key, owner):
            raise Misuse(f"this thread or task already holds {key[0]!r}, and would wait for itself")
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    claim_id = request.claim_id = new_id()
    request.stall_seconds = session.settings.stall_timeout or 0
    longest_wait = _WATCHED_WAIT_SECONDS if on_wait else _WAIT_SECONDS
    sent: list[Endpoint] = []
    try:
        # The first call does not wait, so that the holder is known before any outage.
        response, pin = yield from _ask(session, request, 0, outage_timeout, sent)
        while response.outcome == rpc.CLAIM_OUTCOME_BUSY and deadline > time.monotonic():
            request.waiting_since = request.waiting_since or response.snapshot.created_at
            if on_wait:
                on_wait(response.snapshot)
            left = max(0, deadline - time.monotonic())
            bearable = min(left + 1, outage_timeout or OUTAGE_TIMEOUT)
            wait = min(left, longest_wait)
            response, pin = yield from _ask(session, request, wait, bearable, sent)
        if response.outcome == rpc.CLAIM_OUTCOME_GRANTED:
            hold = Hold(key, owner)
            execution.hold(claim_id, hold)
            session.began_claim(claim_id)
            if session.closed:
                raise Misuse("this client is closed")
            return Attempt(session, claim_id, response, hold)
    except BaseException as error:
        # It may have been granted without our hearing of it.
        execution.give_up(claim_id, f"the job stopped waiting: {type(error).__name__}")
        raise
    if pin:
        return Attempt(session, claim_id, response, pin)
    if response.outcome == rpc.CLAIM_OUTCOME_MISSING:
        raise NotFound(f"no finalized snapshot has the graph hash {key[0]!r}")
    if len(sent) > 1:  # it is listed as a waiter, or a lost attempt may yet be granted
        execution.give_up(claim_id, "the job stopped waiting")
    holder = response.snapshot
    raise Busy(f"{key[0]!r} is still being written by {writer_of(holder)}", holder)


def _ask(
    session: Session,
    request: rpc.ClaimSnapshotRequest,
    wait: float,
    timeout: float | None,
    sent: list[Endpoint],
) -> Plan[tuple[rpc.ClaimSnapshotResponse, Pin | None]]:
    """One answer, with a pin if it is to reuse. Each attempt is added to `sent`."""
    execution = session.execution

    def attempt(address: Endpoint, seconds: float) -> Plan[rpc.ClaimSnapshotResponse]:
        data = request.SerializeToString()
        # A retry does not wait, since what cut the call may be a proxy's limit on its length.
        request.wait_seconds = 0
        sent.append(address)
        response: rpc.ClaimSnapshotResponse = yield Call(address, "ClaimSnapshot", data, seconds)
        return response

    def ask(execution_id: str) -> Plan[rpc.ClaimSnapshotResponse]:
        request.execution_id, request.wait_seconds = execution_id, wait
        return session.retrier.retrying(attempt, timeout or session.settings.timeout, wait=wait)

    while True:
        releases = execution.answered_releases
        response = yield from execution.within(ask)
        if response.outcome != rpc.CLAIM_OUTCOME_REUSE:
            return response, None
        pin = session.pin(response.snapshot.id)
        if not execution.released_since(response.snapshot.id, releases):
            return response, pin
        # Another thread's release may have undone the pin. Let that land, and then ask again.
        session.unpin(response.snapshot.id)
        yield from execution.send_releases(timeout)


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
