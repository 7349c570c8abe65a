"""This process's lease: its claims, its pins, and the heartbeat that keeps them."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeVar

from snapreg._common import limits
from snapreg._rpc.channels import forked
from snapreg._rpc.driver import Driver
from snapreg._rpc.link import Link, new_id
from snapreg._rpc.steps import Plan
from snapreg.errors import Error, ExecutionEnded, Misuse, Unavailable
from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1.resources_pb2 import Progress

T = TypeVar("T")

log = logging.getLogger("snapreg")

_PROGRESS_SECONDS = 1.0
# Tidying up must not hang on a dead server. If it fails, the lease runs out instead.
_BRIEF_PATIENCE = 2.0


@dataclass
class Hold:
    """A granted claim."""

    key: tuple[str, str]
    owner: object  # the thread or task that asked
    progress: Progress = field(default_factory=Progress)
    lost: bool = False


class Execution:
    """Started on first need. Its heartbeat has a thread, so a busy job or loop cannot starve it."""

    def __init__(self, link: Link, driver: Driver) -> None:
        self._link = link
        self._driver = driver
        self._lock = threading.RLock()  # never held across a step
        self._id = ""
        self._started = False
        self._epoch = ""
        self._holds: dict[str, Hold] = {}
        self._given_up: dict[str, str] = {}  # claim id to reason, until acknowledged
        self._released: set[str] = set()  # claims once held, which a restore could bring back
        self._pins: set[str] = set()
        self._missing_pins: set[str] = set()
        self._news = False  # progress that the server has not been told of
        self._wake = threading.Event()
        self._ended = False
        self._heartbeat: threading.Thread | None = None

    def within(self, plan: Callable[[str], Plan[T]]) -> Plan[T]:
        """Runs a plan with an open execution's id, starting another if that one has ended."""
        while True:
            if self._ended:
                raise Misuse("this client is closed")
            with self._lock:
                # Threads that race to start it send the same id, and so get one execution.
                execution_id = self._id = self._id or new_id()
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
        self._news = True

    def pinned(self, snapshot_id: str, claim_id: str) -> None:
        """Notes that a claim ended well, with a pin."""
        with self._lock:
            self._release(claim_id)
            self._pins.add(snapshot_id)

    def pin_later(self, snapshot_id: str) -> None:
        """Has the next heartbeat that gets through pin it."""
        with self._lock:
            self._pins.add(snapshot_id)
            self._missing_pins.add(snapshot_id)

    def give_up(self, claim_id: str, reason: str) -> None:
        """Needs no I/O, so it is safe anywhere; heartbeats carry it until it is acknowledged."""
        text = reason.replace("\0", " ").encode(errors="replace")[: limits.TEXT_BYTES]
        with self._lock:
            self._release(claim_id)
            self._given_up[claim_id] = text.decode(errors="ignore")
        self._wake.set()

    def _release(self, claim_id: str) -> None:
        if self._holds.pop(claim_id, None):
            self._released.add(claim_id)

    def flush(self) -> Plan[None]:
        """Tries a heartbeat now, to tell of claims given up and to learn of those lost."""
        with suppress(Error):
            yield from self._beat(_BRIEF_PATIENCE)

    def end(self) -> Plan[None]:
        if self._ended or forked():
            return
        self._ended = True
        self._wake.set()
        if self._heartbeat:
            self._at_exit.cancel()
            request = rpc.EndExecutionRequest(execution_id=self._id or new_id())
            with suppress(Error):
                yield from self._link.call("EndExecution", request, patience=_BRIEF_PATIENCE)

    def _start(self, execution_id: str) -> Plan[None]:
        settings = self._link.settings
        request = rpc.StartExecutionRequest(
            execution_id=execution_id,
            run_id=settings.run_id,
            host=socket.gethostname(),
            pid=os.getpid(),
            lease_seconds=settings.lease_ttl,
        )
        response = yield from self._link.call("StartExecution", request)
        with self._lock:
            if self._id == execution_id and not self._started:
                self._started, self._epoch = True, response.epoch
            if self._heartbeat is None:
                # Unlike atexit, this also runs in multiprocessing's children, and never in a fork.
                from multiprocessing.util import Finalize

                self._at_exit = Finalize(None, lambda: self._driver.run(self.end()), exitpriority=0)
                self._heartbeat = threading.Thread(
                    target=self._keep_beating, name="snapreg-heartbeat", daemon=True
                )
                self._heartbeat.start()

    def _forget(self, execution_id: str) -> None:
        with self._lock:
            if self._id == execution_id:
                self._id, self._started = "", False
                for hold in self._holds.values():
                    hold.lost = True
                self._missing_pins = set(self._pins)
        self._wake.set()

    def _beat(self, patience: float) -> Plan[None]:
        def attempt(execution_id: str) -> Plan[None]:
            request = rpc.HeartbeatRequest(execution_id=execution_id)
            with self._lock:
                self._news = False
                for claim_id, hold in islice(self._holds.items(), limits.BATCH):
                    request.held.add(claim_id=claim_id, progress=hold.progress)
                for claim_id, reason in islice(self._given_up.items(), limits.BATCH):
                    request.given_up.add(claim_id=claim_id, reason=reason)
                request.pin_snapshot_ids.extend(islice(self._missing_pins, limits.BATCH))
            response = yield from self._link.call("Heartbeat", request, patience=patience)
            with self._lock:
                if self._id == execution_id:
                    self._acknowledged(request, response)

        return self.within(attempt)

    def _acknowledged(self, request: rpc.HeartbeatRequest, response: rpc.HeartbeatResponse) -> None:
        for given_up in request.given_up:
            self._given_up.pop(given_up.claim_id, None)
        self._missing_pins.difference_update(request.pin_snapshot_ids)
        for claim_id in response.lost_claim_ids:
            if hold := self._holds.get(claim_id):
                hold.lost = True
        if response.epoch != self._epoch:
            self._epoch, self._missing_pins = response.epoch, set(self._pins)
            self._given_up.update(dict.fromkeys(self._released, "it had ended before a restore"))
        if self._given_up or self._missing_pins:
            self._wake.set()

    def _keep_beating(self) -> None:
        interval = self._link.settings.lease_ttl / 3
        due = time.monotonic() + interval
        while True:
            woken = self._wake.wait(min(due - time.monotonic(), _PROGRESS_SECONDS))
            self._wake.clear()
            if self._ended:
                return
            if woken or self._news or time.monotonic() >= due:
                due = time.monotonic() + interval
                try:
                    self._driver.run(self._beat(max(interval, _BRIEF_PATIENCE)))
                except Exception as error:
                    if not self._ended and not isinstance(error, Unavailable):
                        log.warning("could not renew the lease: %s", error)
