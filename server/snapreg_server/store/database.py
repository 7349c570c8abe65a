"""The store as the event loop sees it: reads, writes, and news of commits."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import closing, suppress

from snapreg.errors import Unavailable
from snapreg_server.store.dialects import Dialect
from snapreg_server.store.session import Clock, Session
from snapreg_server.store.threads import Threads
from snapreg_server.store.transaction import Transaction
from snapreg_server.store.writer import Writer

_READERS = 4


class Database:
    def __init__(self, dialect: Dialect, clock: Clock, committed: Callable[[int], None]) -> None:
        """`committed` is called on the loop with a revision that some replica has committed."""
        self.dialect = dialect
        self.clock = clock
        self._writer = Writer(dialect, clock, committed)
        self._readers = Threads(_READERS, "snapreg-reader")
        self._idle: list[Session] = []  # the one used last is used next, while its cache is warm
        self._closed = threading.Event()
        loop = asyncio.get_running_loop()
        self._listener = threading.Thread(
            target=self._listen, args=(loop, committed), name="snapreg-listener", daemon=True
        )
        self._listener.start()

    async def read[T](self, query: Callable[[Session], T], *, heavy: bool = False) -> T:
        """Sees every acknowledged write. A query is `heavy` unless an index bounds its work."""
        if self.dialect.in_process and not heavy:
            return self._read(query)
        return await self._readers.run(self._read, query)

    async def write[T](
        self, mutation: Callable[[Transaction], T], *, urgent: bool = False, heavy: bool = False
    ) -> T:
        """Runs `mutation` atomically and durably. An `urgent` one goes ahead of the queue."""
        future = self._writer.submit(mutation, urgent=urgent, heavy=heavy)
        try:
            return await future
        except asyncio.CancelledError:
            self._writer.forget(future)
            raise
        except self.dialect.outages as error:
            raise _unavailable(error) from error

    async def close(self) -> None:
        self._closed.set()
        await self._readers.close()
        await asyncio.to_thread(self._listener.join)
        for session in self._idle:
            session.close()
        # Last, so that it is the connection that folds SQLite's WAL into the main file.
        await self._writer.close()

    def _read[T](self, query: Callable[[Session], T]) -> T:
        try:
            session = self._idle.pop()
        except IndexError:
            pass
        else:
            try:
                return self._lend(session, query)
            except self.dialect.outages:
                pass  # it may only have outlived a restart of the database
        try:
            return self._lend(Session(self.dialect, self.clock), query)
        except self.dialect.outages as error:
            with suppress(*self.dialect.outages):
                if connection := self.dialect.connect_for_one_read():
                    with closing(connection):
                        return query(Session(self.dialect, self.clock, connection))
            raise _unavailable(error) from error

    def _lend[T](self, session: Session, query: Callable[[Session], T]) -> T:
        sound = True
        try:
            return query(session)
        except self.dialect.outages:
            sound = False
            session.close()
            raise
        finally:
            if sound:
                self._idle.append(session)

    def _listen(self, loop: asyncio.AbstractEventLoop, committed: Callable[[int], None]) -> None:
        def heard(revision: int) -> None:
            loop.call_soon_threadsafe(committed, revision)

        while not self._closed.is_set():
            # Announcements are only hints: each replica also learns the revision as it writes.
            with suppress(*self.dialect.outages):
                return self.dialect.listen(heard, self._closed.is_set)
            self._closed.wait(0.5)
        return None


def _unavailable(error: Exception) -> Unavailable:
    cause = str(error).partition("\n")[0]
    return Unavailable(f"the registry's database cannot be used now ({cause}); try again")
