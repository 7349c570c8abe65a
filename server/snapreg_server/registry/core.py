"""The running registry: it gives the rules a database, and does all the waiting."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from snapreg.errors import Unavailable
from snapreg.v1 import registry_pb2 as rpc
from snapreg_server.registry import changes, claims, queries, records, retries, upkeep
from snapreg_server.registry.presence import Presence
from snapreg_server.registry.retries import Answer
from snapreg_server.registry.signals import ANY_KEY, Signals
from snapreg_server.store import history, snapshots
from snapreg_server.store.database import Database
from snapreg_server.store.dialects import Dialect
from snapreg_server.store.session import Clock
from snapreg_server.store.transaction import Transaction

log = logging.getLogger("snapreg.server")

_TICK_SECONDS = 0.5  # well inside `Clock.outage`
_SWEEP_SECONDS = 60
_IDLE_WATCH_SECONDS = 10
_SHORT_LIST_BYTES = 2**17


class Deferred(NamedTuple):
    """A large answer, to be loaded only once there is room to send it."""

    size: int
    load: Callable[[], Awaitable[bytes]]


class Registry:
    def __init__(self, dialect: Dialect, clock: Clock) -> None:
        self.database = Database(dialect, clock, self._committed)
        self.signals = Signals()
        self.presence = Presence(self.database)
        self.healthy = True  # the latest tick reached the database
        self.claims: Counter[str] = Counter()  # on this replica, by outcome, with "takeover"
        self.lookups = {"hit": 0, "miss": 0}
        self._resumed = False
        self._draining = False
        self._revision = 0  # the latest heard of
        self._followed = 0  # waiters have been woken for all changes up to this one
        self._follower: asyncio.Task[None] | None = None
        self._chores: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """If the database takes no writes, as on a full disk, reads are served meanwhile."""
        await self._prove_alive()
        self._chores = [asyncio.create_task(chore()) for chore in (self._tick, self._sweep)]

    def drain(self) -> None:
        """Ends waits and watches, so that their clients go elsewhere."""
        self._draining = True
        self.signals.ring_all()

    async def close(self) -> None:
        self.presence.stop()
        tasks = [*self._chores, *filter(None, [self._follower])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.database.close()

    async def mutate(
        self,
        rule: Callable[[Transaction, Any], Answer],
        request: Any,
        *,
        urgent: bool = False,
        heavy: bool = False,
    ) -> Answer:
        mutation = partial(retries.once, rule, request)
        return await self.database.write(mutation, urgent=urgent, heavy=heavy)

    async def mutate_with_files(
        self,
        rule: Callable[..., Answer],
        request: Any,
        owners: Sequence[records.Owner],
        *,
        heavy: bool,
    ) -> Answer:
        """`owners` are the messages in the request that may have file lists."""

        def prepare() -> Callable[[Transaction], Answer]:
            fingerprint = retries.fingerprint_of(request)
            with_lists = partial(rule, lists=records.take_files(owners))
            return partial(retries.once, with_lists, request, fingerprint=fingerprint)

        if not any(owner.files for owner in owners):
            return await self.mutate(partial(rule, lists={}), request, heavy=heavy)
        mutation = await asyncio.to_thread(prepare) if heavy else prepare()
        return await self.database.write(mutation, heavy=heavy)

    async def lookup(self, request: rpc.LookupByGraphHashRequest) -> bytes:
        response = await self.database.read(lambda db: queries.lookup(db, request))
        self.lookups["hit" if response else "miss"] += 1
        return response

    async def lookup_many(self, request: rpc.BatchLookupByGraphHashRequest) -> bytes:
        found = await self.database.read(
            lambda db: queries.lookup_many(db, request), heavy=len(request.graph_hashes) > 100
        )
        self.lookups["hit"] += found.hits
        self.lookups["miss"] += found.misses
        return found.response

    async def get(self, request: rpc.GetSnapshotRequest) -> Answer | Deferred:
        response = await self.database.read(lambda db: queries.get(db, request), heavy=True)
        return await self._with_files(response) if request.include_files else response

    async def claim(self, request: rpc.ClaimSnapshotRequest) -> Answer | Deferred:
        decision = await self.database.write(lambda tx: claims.decide(tx, request))
        if decision.retry_in and request.wait_seconds:
            decision = await self._wait(request, decision)
        self.claims[_OUTCOMES[decision.outcome]] += 1
        response = rpc.ClaimSnapshotResponse(
            outcome=decision.outcome, snapshot=decision.snapshot, is_first=decision.is_first
        )
        snapshot = response.snapshot
        if decision.took_over:
            self.claims["takeover"] += 1
            log.warning("run %r took over %r", snapshot.run_id, request.graph_hash)
        if request.include_files and decision.outcome == rpc.CLAIM_OUTCOME_REUSE:
            return await self._with_files(response)
        return response

    async def _with_files(
        self, response: rpc.GetSnapshotResponse | rpc.ClaimSnapshotResponse
    ) -> Answer | Deferred:
        """Appends the stored list to the response's snapshot, without parsing it."""
        snapshot, read = response.snapshot, self.database.read
        if not snapshot.file_count:
            return response

        def joined(files: bytes) -> bytes:
            head = snapshots.frame(response.SNAPSHOT_FIELD_NUMBER, len(files))
            return b"".join([response.SerializeToString(), head, files])

        size, files = await read(
            lambda db: snapshots.short_file_list(db, snapshot, _SHORT_LIST_BYTES)
        )
        if files is not None:
            return joined(files)
        return Deferred(
            size, lambda: read(lambda db: joined(snapshots.file_list(db, snapshot)), heavy=True)
        )

    async def _wait(
        self, request: rpc.ClaimSnapshotRequest, busy: claims.Decision
    ) -> claims.Decision:
        clock = asyncio.get_running_loop().time
        deadline = clock() + request.wait_seconds
        with self.signals.alarm(request.graph_hash) as alarm:
            # Decide first: the key may have changed before the alarm was set.
            while not self._draining:
                decision = await self.database.write(
                    lambda tx: claims.decide(tx, request, waited=True)
                )
                if decision.outcome != rpc.CLAIM_OUTCOME_BUSY:
                    return decision
                if not decision.retry_in:
                    break
                busy = decision
                if clock() >= deadline:
                    break
                await alarm.wait(min(busy.retry_in, deadline - clock()))
        return busy

    async def watch(self, request: rpc.WatchRequest) -> AsyncIterator[bytes]:
        """Reads a page only once the last one is sent, so a slow watcher holds just one."""
        clock = asyncio.get_running_loop().time
        cursor = await self.database.read(partial(changes.start, request=request))
        yield rpc.WatchResponse(cursor=cursor).SerializeToString()
        due = clock() + _IDLE_WATCH_SECONDS
        with self.signals.alarm(ANY_KEY) as alarm:
            while not self._draining:
                query = partial(changes.after, request=request, cursor=cursor)
                response, cursor, idle, more = await self.database.read(query, heavy=True)
                if not idle or clock() >= due:
                    yield response
                    due = clock() + _IDLE_WATCH_SECONDS
                if not more:
                    await alarm.wait(due - clock())
        raise Unavailable("the server is shutting down; resume the watch from its cursor")

    def _committed(self, revision: int) -> None:
        if revision > self._revision:
            self._revision = revision
            self.signals.ring(ANY_KEY)
        if not self.signals.has_waiters:
            self._followed = self._revision
        elif self._followed < self._revision and self._follower is None:
            self._follower = asyncio.create_task(self._wake_waiters())

    async def _wake_waiters(self) -> None:
        try:
            while self._followed < self._revision:
                query = partial(history.hashes_changed_after, revision=self._followed)
                if not (rows := await self.database.read(query)):
                    break
                for _, graph_hash in rows:
                    self.signals.ring(graph_hash)
                self._followed = max(self._followed, rows[-1][0])
        except Unavailable:
            pass  # the next tick tries again
        finally:
            self._follower = None

    async def _tick(self) -> None:
        """Also how a replica learns of changes whose announcement it missed."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            await self._prove_alive()

    async def _prove_alive(self) -> None:
        chore = upkeep.stay_alive if self._resumed else upkeep.resume
        try:
            await self.database.write(chore, urgent=True)
        except Exception as error:
            if self.healthy:
                log.error("%s", error)
            self.healthy = False
        else:
            if not self.healthy:
                log.info("the database is back")
            self.healthy = self._resumed = True

    async def sweep(self) -> None:
        while await self.database.write(upkeep.sweep, heavy=True):
            pass

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            try:
                await self.sweep()
            except Exception as error:
                log.error("could not clear old entries: %s", error)


_OUTCOMES = {
    number: name.removeprefix("CLAIM_OUTCOME_").lower() for name, number in rpc.ClaimOutcome.items()
}
