"""Group commit: mutations that arrive together share one transaction and one fsync."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from snapreg.errors import Error
from snapreg_server.store.dialects import Dialect
from snapreg_server.store.session import Clock
from snapreg_server.store.threads import Threads
from snapreg_server.store.transaction import Transaction

# Bounds how long a heartbeat can wait behind one transaction.
_BATCH = 128
_GATHER_SECONDS = 0.005
_QUIET_TURNS = 16
_BUSY_SECONDS = 1.0  # far longer than a turn of `prune`


@dataclass(slots=True)
class _Job:
    mutation: Callable[[Transaction], Any]
    future: asyncio.Future[Any]
    heavy: bool
    result: Any = None
    error: Exception | None = None


class Writer:
    def __init__(self, dialect: Dialect, clock: Clock, committed: Callable[[int], None]) -> None:
        self._dialect = dialect
        self._clock = clock
        self._committed = committed
        self._urgent: OrderedDict[asyncio.Future[Any], _Job] = OrderedDict()
        self._ordinary: OrderedDict[asyncio.Future[Any], _Job] = OrderedDict()
        self._draining: asyncio.Task[None] | None = None
        self._thread = Threads(1, "snapreg-writer")
        self._tx: Transaction | None = None

    def submit[T](
        self, mutation: Callable[[Transaction], T], *, urgent: bool, heavy: bool
    ) -> asyncio.Future[T]:
        """The future is set once the mutation is durable. A mutation may be run more than once."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        (self._urgent if urgent else self._ordinary)[future] = _Job(mutation, future, heavy)
        if self._draining is None:
            self._draining = asyncio.create_task(self._drain())
        return future

    def forget(self, cancelled: asyncio.Future[Any]) -> None:
        """While the database hangs, each retry would otherwise leave its request in the queue."""
        self._urgent.pop(cancelled, None)
        self._ordinary.pop(cancelled, None)

    async def close(self) -> None:
        if self._draining:
            await self._draining
        if self._tx:
            self._tx.close()
        await self._thread.close()

    async def _drain(self) -> None:
        while batch := self._next_batch():
            try:
                self._committed(await self._run_when_free(batch))
            except Exception as error:
                for job in batch:
                    job.error = error
            for job in batch:
                if job.future.cancelled():
                    continue
                if job.error:
                    job.future.set_exception(job.error)
                else:
                    job.future.set_result(job.result)
            if len(batch) > 1 and self._dialect.in_process:
                await self._gather()
        self._draining = None

    async def _gather(self) -> None:
        """Lets in the calls queued inside gRPC, which hands over one every few turns of the loop.

        They wait there while statements run on the loop. Without this, a fast disk would get a
        commit for every handful.
        """
        deadline = perf_counter() + _GATHER_SECONDS
        quiet_turns = 0
        while quiet_turns < _QUIET_TURNS and not self._urgent and perf_counter() < deadline:
            if (waiting := len(self._ordinary)) >= _BATCH:
                return
            await asyncio.sleep(0)
            quiet_turns = quiet_turns + 1 if len(self._ordinary) == waiting else 0

    def _next_batch(self) -> list[_Job]:
        batch: list[_Job] = []
        while len(batch) < _BATCH and (queue := self._urgent or self._ordinary):
            _, job = queue.popitem(last=False)
            if not job.future.cancelled():
                batch.append(job)
                if job.heavy:
                    break
        return batch

    async def _run_when_free(self, batch: list[_Job]) -> int:
        """SQLite's own wait for a lock would stop the loop, and every read with it."""
        deadline = perf_counter() + _BUSY_SECONDS
        while True:
            try:
                return await self._run(batch)
            except self._dialect.outages as error:
                if not self._dialect.is_busy(error) or perf_counter() > deadline:
                    raise
            await asyncio.sleep(0.002)

    async def _run(self, batch: list[_Job]) -> int:
        try:
            if self._dialect.in_process and not batch[-1].heavy:
                # Short SQLite statements take less time than passing the GIL back and forth.
                tx = self._apply(batch)
                await self._thread.run(tx.commit)
            else:
                tx = await self._thread.run(self._apply_and_commit, batch)
        except Exception:
            await self._thread.run(self._recover)
            raise
        return tx.status.revision

    def _apply_and_commit(self, batch: list[_Job]) -> Transaction:
        tx = self._apply(batch)
        try:
            tx.commit()
        except self._dialect.outages:
            raise
        except Exception:  # of a write that travelled with the commit
            tx.rollback()
            self._apply(batch, one_by_one=True).commit()
        return tx

    def _apply(self, batch: list[_Job], *, one_by_one: bool = False) -> Transaction:
        """Only when each job's writes are run `one_by_one` is it known whose an error is."""
        tx = self._tx = self._tx or Transaction(self._dialect, self._clock)
        tx.begin()
        while spoiler := self._try_all(tx, batch, one_by_one):
            # Rules refuse before they write, so this is rare and cheaper than savepoints.
            tx.rollback()
            tx.begin()
            if one_by_one:
                batch = [job for job in batch if job is not spoiler]
            one_by_one = True
        tx.flush()
        return tx

    def _try_all(self, tx: Transaction, batch: list[_Job], one_by_one: bool) -> _Job | None:
        """Returns the first job whose failure leaves the transaction unfit to commit."""
        for job in batch:
            writes = tx.writes
            try:
                job.result, job.error = job.mutation(tx), None
                if one_by_one:
                    tx.settle()
            except self._dialect.outages:
                raise
            except Exception as error:
                job.error = error
                if tx.writes != writes or not isinstance(error, Error):
                    return job
        return None

    def _recover(self) -> None:
        if self._tx is None:
            return
        try:
            self._tx.rollback()
            self._dialect.evict_frozen(self._tx.connection)
        except Exception:
            with suppress(Exception):
                self._tx.close()
            self._tx = None
