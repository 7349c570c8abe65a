"""This process's lease: its claims, its pins, and the heartbeat that keeps them."""

import logging
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice

from snapreg._common import limits
from snapreg._rpc import timers
from snapreg._rpc.pins import Pins
from snapreg._rpc.retries import Retrier, new_id
from snapreg._rpc.steps import Block, Plan
from snapreg._rpc.transport import Transport
from snapreg.errors import Error, ExecutionEnded, Misuse, Unavailable
from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1.resources_pb2 import Progress

GivenUp = rpc.HeartbeatRequest.GivenUp

log = logging.getLogger("snapreg")

IMPORTED_AT = time.monotonic()  # stands for the start of the process

_PROGRESS_SECONDS = 1.0
# Tidying up must not hang on a dead server. If it fails, the lease runs out instead.
_CLEANUP_TIMEOUT = 2.0


@dataclass
class Hold:
    """A granted claim."""

    key: tuple[str, str]
    owner: object  # the thread or task that asked
    progress: Progress = field(default_factory=Progress)
    lost: bool = False


class Execution:
    """Started on first need. Timer threads send its heartbeats, so a busy loop cannot starve it."""

    def __init__(
        self, retrier: Retrier, transport: Transport, is_dropped: Callable[[], bool]
    ) -> None:
        """`is_dropped` says that no client can use it again."""
        self.id = ""
        self.pid = os.getpid()
        self.ended = False
        self.has_handles = False
        self.on_end: list[Callable[[], object]] = []
        self._retrier = retrier
        self._transport = transport
        self._is_dropped = is_dropped
        self._lock = threading.RLock()  # never held across a step
        self._started = False
        self._epoch = ""
        self._holds: dict[str, Hold] = {}
        self._given_up: dict[str, GivenUp] = {}  # by claim id, until acknowledged
        self._once_held: set[str] = set()  # claims that a restore could bring back
        self._pins = Pins()
        self._due = math.inf  # of the next heartbeat
        self._timer: timers.Timer | None = None  # None while a timer's heartbeat is under way
        self._at_exit: Callable[[], object] | None = None

    def within[T](self, plan: Callable[[str], Plan[T]]) -> Plan[T]:
        """Runs a plan with an open execution's id, starting another if that one has ended."""
        while True:
            if self.ended:
                raise Misuse("this client is closed")
            with self._lock:
                # Threads that race to start it send the same id, and so get one execution.
                execution_id = self.id = self.id or new_id()
                started = self._started
            try:
                if not started:
                    yield from self._start(execution_id)
                return (yield from plan(execution_id))
            except ExecutionEnded:
                self._forget(execution_id)

    def hold(self, claim_id: str, hold: Hold) -> None:
        with self._lock:
            self._holds[claim_id] = hold

    def holds(self, key: tuple[str, str], owner: object) -> bool:
        with self._lock:
            return any(h.key == key and h.owner == owner for h in self._holds.values())

    def report(self, hold: Hold, progress: Progress) -> None:
        hold.progress = progress
        self._beat_within(_PROGRESS_SECONDS)

    def end_claim(self, claim_id: str, *, lost: bool = False) -> None:
        """Notes that the server has ended it."""
        with self._lock:
            if hold := self._holds.pop(claim_id, None):
                hold.lost = lost
                self._once_held.add(claim_id)

    def give_up(self, claim_id: str, reason: str, *, failed: bool = False) -> None:
        """Needs no I/O, so it is safe anywhere; heartbeats carry it until it is acknowledged."""
        text = reason.replace("\0", " ").encode(errors="replace")[: limits.TEXT_BYTES]
        with self._lock:
            self.end_claim(claim_id)
            self._given_up[claim_id] = GivenUp(
                claim_id=claim_id, reason=text.decode(errors="ignore"), failed=failed
            )
        self._beat_within(0)

    def pin(self, snapshot_id: str, *, on_server: bool) -> None:
        """Adds a user. If the server lacks the pin, the next heartbeat to get through sets it."""
        with self._lock:
            self._pins.users[snapshot_id] += 1
            if not on_server:
                self._pins.missing.add(snapshot_id)
                self._beat_within(0)

    def unpin(self, users: Mapping[str, int]) -> None:
        with self._lock:
            self._pins.drop(users, self.id)

    @property
    def answered_releases(self) -> int:
        return self._pins.answered_releases

    def released_since(self, snapshot_id: str, answered_releases: int) -> bool:
        return self._pins.released_since(snapshot_id, answered_releases)

    def send_releases(self, timeout: float | None = None) -> Plan[None]:
        for request in list(self._pins.releases):
            yield from self._retrier.call("ReleasePins", request, timeout=timeout)
            with self._lock:
                self._pins.answered(request)

    def flush(self) -> Plan[None]:
        """Tries a heartbeat now, to tell of what was given up and to learn of claims lost."""
        with suppress(Error):
            yield from self._beat(_CLEANUP_TIMEOUT)

    def end(self) -> Plan[None]:
        with self._lock:
            if self.ended:
                return
            self.ended = True
            if self._timer:
                self._timer.cancel()
        if self._at_exit:
            self._at_exit.cancel()  # type: ignore[attr-defined]
            request = rpc.EndExecutionRequest(execution_id=self.id or new_id())
            with suppress(Error):
                yield from self._retrier.call("EndExecution", request, timeout=_CLEANUP_TIMEOUT)
        while self.on_end:
            yield Block(self.on_end.pop())

    def _start(self, execution_id: str) -> Plan[None]:
        settings = self._retrier.settings
        request = rpc.StartExecutionRequest(
            execution_id=execution_id,
            run_id=settings.run_id,
            host=socket.gethostname(),
            pid=self.pid,
            lease_seconds=settings.lease_ttl,
        )
        response = yield from self._retrier.call("StartExecution", request)
        with self._lock:
            if self.id == execution_id and not self._started:
                self._started, self._epoch = True, response.epoch
            if self._at_exit is None:
                # Unlike atexit, this also runs in multiprocessing's children, and only in the
                # process that registered it.
                from multiprocessing.util import Finalize

                self._at_exit = Finalize(None, self._shut_down, exitpriority=0)
                self._due = time.monotonic() + settings.lease_ttl / 3
                self._set_timer()

    def _shut_down(self) -> None:
        self._transport.run(self.end())

    def _forget(self, execution_id: str) -> None:
        with self._lock:
            if self.id == execution_id:
                self.id, self._started = "", False
                for claim_id in list(self._holds):
                    self.end_claim(claim_id, lost=True)
                self._pins.missing = set(self._pins.users)
        self._beat_within(0)

    def _beat(self, timeout: float) -> Plan[None]:
        def attempt(execution_id: str) -> Plan[None]:
            request = rpc.HeartbeatRequest(execution_id=execution_id)
            with self._lock:
                for claim_id, hold in islice(self._holds.items(), limits.BATCH):
                    request.held.add(claim_id=claim_id, progress=hold.progress)
                request.given_up.extend(islice(self._given_up.values(), limits.BATCH))
                wanted = chain(self._pins.missing, self._pins.unknown - self._pins.missing)
                request.pin_snapshot_ids.extend(islice(wanted, limits.BATCH))
            response = yield from self._retrier.call(
                "Heartbeat", request, timeout=timeout, routine=not request.held
            )
            with self._lock:
                if self.id == execution_id:
                    self._acknowledged(request, response)

        yield from self.within(attempt)
        yield from self.send_releases(timeout)
        if self._given_up or self._pins.missing:
            self._beat_within(0)

    def _acknowledged(self, request: rpc.HeartbeatRequest, response: rpc.HeartbeatResponse) -> None:
        for given_up in request.given_up:
            self._given_up.pop(given_up.claim_id, None)
        self._pins.missing.difference_update(request.pin_snapshot_ids)
        self._pins.unknown.difference_update(request.pin_snapshot_ids)
        self._pins.unknown.update(self._pins.users.keys() & response.unknown_snapshot_ids)
        for claim_id in response.lost_claim_ids:
            self.end_claim(claim_id, lost=True)
        if response.epoch != self._epoch:
            self._epoch, self._pins.missing = response.epoch, set(self._pins.users)
            reason = "it had ended before a restore"
            self._given_up.update({c: GivenUp(claim_id=c, reason=reason) for c in self._once_held})

    def _beat_within(self, seconds: float) -> None:
        with self._lock:
            if (due := time.monotonic() + seconds) < self._due:
                self._due = due
                if self._timer:
                    self._timer.cancel()
                    self._set_timer()

    def _set_timer(self) -> None:
        if not self.ended:
            self._timer = timers.call_later(self._due - time.monotonic(), self._on_timer)

    def _on_timer(self) -> None:
        interval = self._retrier.settings.lease_ttl / 3
        with self._lock:
            if self._timer is None or self.ended:  # it was cancelled just too late
                return
            self._timer.cancel()
            self._timer, self._due = None, time.monotonic() + interval
            holds_nothing = not (self._holds or self._pins.users or self.has_handles)
        try:
            if holds_nothing and self._is_dropped():
                self._shut_down()
                self._transport.close()
            else:
                self._transport.run(self._beat(max(interval, _CLEANUP_TIMEOUT)))
        except Exception as error:
            if not self.ended and not isinstance(error, Unavailable):
                log.warning("could not renew the lease: %s", error)
        with self._lock:
            self._set_timer()
