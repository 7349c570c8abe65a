"""Renews the lease of a process that runs, but is too busy to send its heartbeats.

A build may hold Python's interpreter lock for minutes. gRPC's own threads still answer the
server's pings then, so the process's streams stay open. Those of a paused or dead process close.
A stream that closes takes nothing away: the lease runs on from its last renewal.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
class _Heard:
    process: str
    at: float  # when it last renewed its own lease


class Presence:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._streams: Counter[str] = Counter()  # by process
        self._heard: dict[str, _Heard] = {}  # by execution id
        self.tasks: set[asyncio.Task[None]] = set()

    @property
    def streams(self) -> int:
        return self._streams.total()

    @contextmanager
    def stream_of(self, process: str) -> Iterator[None]:
        self._streams[process] += 1
        try:
            yield
        finally:
            self._streams[process] -= 1
            if not self._streams[process]:
                del self._streams[process]

    def heard(self, execution_id: str, process: str, *, renewed: bool) -> None:
        """Of a call for this execution. `process` is empty if its caller gave no name."""
        is_present = bool(process) and process in self._streams
        if heard := self._heard.get(execution_id):
            heard.process = process if is_present else heard.process
            heard.at = time.monotonic() if renewed else heard.at
        elif is_present and execution_id:
            self._heard[execution_id] = _Heard(process, time.monotonic())
            task = asyncio.create_task(self._stand_in(execution_id, renewed))
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)

    async def _stand_in(self, execution_id: str, just_renewed: bool) -> None:
        def renew(tx: Transaction) -> None:
            executions.renew(tx, leases.require_open(tx, execution_id))

        heard = self._heard[execution_id]
        try:
            first_heard = heard.at
            lease, left = await self._database.read(partial(_lease_and_left, execution_id))
            if not just_renewed and heard.at == first_heard:  # the lease may be part gone
                heard.at -= lease - max(0, left)
            renewed = heard.at
            while await self._is_present(heard, lease):
                now = time.monotonic()
                if now - heard.at > SILENT_LEASES * lease:
                    break
                # Clients beat at a third of the lease, so by half of it they are late.
                if (early := max(renewed, heard.at) + lease / 2 - now) > 0:
                    await asyncio.sleep(min(early, _LONGEST_SLEEP))
                    continue
                renewed = now
                with suppress(Unavailable):  # an outage extends every lease
                    await self._database.write(renew, urgent=True)
        except ExecutionEnded, Unavailable:
            pass
        finally:
            del self._heard[execution_id]

    async def _is_present(self, heard: _Heard, lease: float) -> bool:
        """Looks twice, since a process has no stream for a moment as it forks or replaces one."""
        if heard.process not in self._streams:
            await asyncio.sleep(min(lease / 4, _LONGEST_GAP))
        return heard.process in self._streams


def _lease_and_left(execution_id: str, db: Session) -> tuple[float, float]:
    lease = leases.require_open(db, execution_id)
    return lease.lease / SECOND, leases.time_left(lease, status.read(db)) / SECOND
