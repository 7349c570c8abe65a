"""Renews the lease of a process that runs, but is too busy to send its heartbeats.

A build may hold Python's interpreter lock for minutes. gRPC's own threads still answer the
server's pings then, so the process's streams stay open. Those of a paused or dead process close.
A stream that closes takes nothing away: the lease runs on from its last renewal.
"""

import asyncio
import math
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from snapreg.errors import ExecutionEnded, Unavailable
from snapreg_server.registry import leases
from snapreg_server.store import executions, status
from snapreg_server.store.database import Database
from snapreg_server.store.session import SECOND, Session
from snapreg_server.store.transaction import Transaction

# A proxy answers pings itself, so an open stream counts for only this many leases of silence.
SILENT_LEASES = 20
_LONGEST_SLEEP = 60
_LONGEST_GAP = 5


@dataclass(slots=True)
class _Watched:
    """Between looks it has a timer and no task, since there may be thousands."""

    id: str
    process: str
    heard_at: float  # when it last renewed its own lease
    is_guess: bool  # `heard_at` is only that of a claim, so the lease may be part gone
    lease: float = 0
    renewed_at: float = -math.inf  # on its behalf
    was_missing: bool = False
    pending: asyncio.TimerHandle | asyncio.Task[None] | None = None


class Presence:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._streams: Counter[str] = Counter()  # by process
        self.watched: dict[str, _Watched] = {}  # by execution id

    @property
    def streams(self) -> int:
        return self._streams.total()

    def opened(self, process: str) -> None:
        self._streams[process] += 1

    def closed(self, process: str) -> None:
        self._streams[process] -= 1
        if not self._streams[process]:
            del self._streams[process]

    def heard(self, execution_id: str, process: str, *, renewed: bool) -> None:
        """Of a call for this execution. `process` is empty if its caller gave no name."""
        is_present = bool(process) and process in self._streams
        if known := self.watched.get(execution_id):
            if is_present:
                known.process = process
            if renewed:
                known.heard_at, known.is_guess = time.monotonic(), False
        elif is_present and execution_id:
            new = _Watched(execution_id, process, time.monotonic(), is_guess=not renewed)
            self.watched[execution_id] = new
            self._wake(new)

    def stop(self) -> None:
        for execution in self.watched.values():
            if execution.pending:
                execution.pending.cancel()

    def _wake(self, execution: _Watched) -> None:
        execution.pending = asyncio.create_task(self._look(execution))

    async def _look(self, execution: _Watched) -> None:
        pause = None
        try:
            with suppress(ExecutionEnded, Unavailable):
                pause = await self._stand_in(execution)
        finally:
            if pause is None:
                del self.watched[execution.id]
            else:
                loop = asyncio.get_running_loop()
                execution.pending = loop.call_later(pause, self._wake, execution)

    async def _stand_in(self, execution: _Watched) -> float | None:
        """Renews the lease if that is due. Gives the seconds until the next look, if any."""

        def renew(tx: Transaction) -> None:
            executions.renew(tx, leases.require_open(tx, execution.id))

        if not execution.lease:
            execution.lease, left = await self._database.read(
                partial(_lease_and_left, execution.id)
            )
            if execution.is_guess:
                execution.heard_at -= execution.lease - max(0, left)
        lease, now = execution.lease, time.monotonic()
        # A process has no stream for a moment as it forks or replaces one, so it gets two looks.
        was_missing = execution.was_missing
        execution.was_missing = execution.process not in self._streams
        if execution.was_missing:
            return None if was_missing else min(lease / 4, _LONGEST_GAP)
        if now - execution.heard_at > SILENT_LEASES * lease:
            return None
        # Clients beat at a third of the lease, so by half of it they are late.
        if (early := max(execution.renewed_at, execution.heard_at) + lease / 2 - now) > 0:
            return min(early, _LONGEST_SLEEP)
        execution.renewed_at = now
        with suppress(Unavailable):  # an outage extends every lease
            await self._database.write(renew, urgent=True)
        return 0


def _lease_and_left(execution_id: str, db: Session) -> tuple[float, float]:
    lease = leases.require_open(db, execution_id)
    return lease.lease / SECOND, leases.time_left(lease, status.read(db)) / SECOND
