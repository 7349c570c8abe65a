"""What stands behind a client: its own claims and pins, on a connection that copies may share.

A pool unpickles a client again for every task, and each must not cost a channel and a lease. So
the copies in one process share a connection. A forked child gets a connection of its own.
"""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from google.protobuf.message import Message

from snapreg._rpc import forks
from snapreg._rpc.execution import Execution
from snapreg._rpc.retries import Retrier
from snapreg._rpc.settings import Settings
from snapreg._rpc.steps import Plan
from snapreg._rpc.transport import GrpcTransport, Transport
from snapreg.errors import Misuse


class Connection:
    """One process's channels and lease."""

    def __init__(self, settings: Settings, is_dropped: Callable[[], bool]) -> None:
        self.transport: Transport
        if forks.is_child():
            from snapreg._rpc.relay import RelayTransport

            self.transport = RelayTransport(settings)
        else:
            self.transport = GrpcTransport(settings)
        self.retrier = Retrier(settings)
        self.execution = Execution(self.retrier, self.transport, is_dropped)
        self.open_sessions = 0


_lock = threading.RLock()
_of_copies: dict[Settings, Connection] = {}


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _of_copies.clear()


os.register_at_fork(after_in_child=_reset_after_fork)


class Session:
    """One client's share of a connection. Closing it releases what that client holds."""

    def __init__(self, settings: Settings, *, is_copy: bool = False) -> None:
        self.settings = settings
        self.closed = False
        self._is_copy = is_copy
        self._attach()

    def _attach(self) -> None:
        self._pins: Counter[str] = Counter()
        self._claim_ids: set[str] = set()
        with _lock:
            if self._is_copy:
                if self.settings not in _of_copies:
                    _of_copies[self.settings] = Connection(self.settings, lambda: False)
                self._connection = _of_copies[self.settings]
            else:
                reference = weakref.ref(self)
                self._connection = Connection(self.settings, lambda: reference() is None)
            self._connection.open_sessions += 1
        self._pid = os.getpid()

    @property
    def connection(self) -> Connection:
        if self._pid != os.getpid():
            with _lock:
                if self._pid != os.getpid():
                    self._attach()
        return self._connection

    @property
    def execution(self) -> Execution:
        return self.connection.execution

    @property
    def retrier(self) -> Retrier:
        if self.closed:
            raise Misuse("this client is closed")
        return self.connection.retrier

    def run[T](self, plan: Plan[T]) -> T:
        return self.connection.transport.run(plan)

    def call(self, method: str, request: Message, *, timeout: float | None = None) -> Plan[Any]:
        return self.retrier.call(method, request, timeout=timeout)

    def began_claim(self, claim_id: str) -> None:
        self._claim_ids.add(claim_id)

    def ended_claim(self, claim_id: str) -> None:
        self._claim_ids.discard(claim_id)

    def pin(self, snapshot_id: str, *, on_server: bool = True) -> Pin:
        with _lock:
            self.execution.pin(snapshot_id, on_server=on_server)
            self._pins[snapshot_id] += 1
        return Pin(self, snapshot_id)

    def unpin(self, *snapshot_ids: str) -> None:
        with _lock:
            # Closing may have dropped some.
            users = Counter(each for each in snapshot_ids if self._pins[each])
            self._pins.subtract(users)
            self.execution.unpin(users)

    def close(self) -> Plan[None]:
        connection = self.connection
        with _lock:
            if self.closed:
                return
            self.closed = True
            pins, self._pins = +self._pins, Counter()
            connection.open_sessions -= 1
            if (is_last := not connection.open_sessions) and self._is_copy:
                del _of_copies[self.settings]
        if is_last:
            try:
                yield from connection.execution.end()
            finally:
                connection.retrier.closed = True
                connection.transport.close()
        elif pins or self._claim_ids:
            for claim_id in list(self._claim_ids):
                connection.execution.give_up(claim_id, "its client was closed")
            connection.execution.unpin(pins)
            yield from connection.execution.flush()


class Pin:
    """One use of a snapshot. The server's pin goes with the last of them."""

    def __init__(self, session: Session, snapshot_id: str) -> None:
        self._session = session
        self._unreleased = [snapshot_id]
        self._pid = os.getpid()

    @property
    def released(self) -> bool:
        return not self._unreleased

    def release(self) -> None:
        """Does nothing the second time, or in a forked child."""
        release_all([self])


def release_all(pins: Iterable[Pin | None]) -> None:
    """Takes pins of one session, and tells the server of them together."""
    if session := drop_all(pins):
        session.run(session.execution.flush())


def drop_all(pins: Iterable[Pin | None]) -> Session | None:
    """Needs no I/O: the session's next heartbeat tells the server. None if none was held."""
    held = [p for p in dict.fromkeys(pins) if p and p._pid == os.getpid() and p._unreleased]
    if held and not (session := held[0]._session).closed:
        session.unpin(*(pin._unreleased.pop() for pin in held))
        return session
    return None
