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

from snapreg.errors import ExecutionEnded, Unavailable
from snapreg_server.registry import leases
from snapreg_server.store import executions
from snapreg_server.store.database import Database
from snapreg_server.store.session import SECOND
from snapreg_server.store.transaction import Transaction

# A proxy answers pings itself, so an open stream counts for only this many leases of silence.
SILENT_LEASES = 20
_LONGEST_SLEEP = 60


@dataclass(slots=True)
class _Heard:
    process: str
    at: float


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

    def renewed(self, execution_id: str, process: str) -> None:
        """An execution has renewed its own lease. `process` is empty if it gave no name."""
        if not process or process not in self._streams:
            return
        if heard := self._heard.get(execution_id):
            heard.process, heard.at = process, time.monotonic()
        elif execution_id:
            self._heard[execution_id] = _Heard(process, time.monotonic())
            task = asyncio.create_task(self._stand_in(execution_id))
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)

    async def _stand_in(self, execution_id: str) -> None:
        def renew(tx: Transaction) -> None:
            executions.renew(tx, leases.require_open(tx, execution_id))

        heard = self._heard[execution_id]
        try:
            row = await self._database.read(lambda db: leases.require_open(db, execution_id))
            lease = row.lease / SECOND
            renewed = heard.at
            while heard.process in self._streams:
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
        except (ExecutionEnded, Unavailable):
            pass
        finally:
            del self._heard[execution_id]
