"""A real server inside the test's own process, with a clock that the test can move."""

import asyncio
import tempfile
import threading
from collections.abc import Coroutine
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from typing import Any

import snapreg
from snapreg._common.addresses import Address
from snapreg_server.app import Running, Settings, running
from snapreg_server.store.session import SECOND, Clock


class Server:
    """Use it as a context manager. It listens on free loopback ports.

    Without `database` it uses a temporary SQLite file. `settings` are those of `serve`.
    """

    running: Running

    def __init__(
        self, database: str | None = None, *, clock: Clock | None = None, **settings: Any
    ) -> None:
        self._cleanup = ExitStack()
        if database is None:
            database = f"{self._cleanup.enter_context(tempfile.TemporaryDirectory())}/snapreg.db"
        self.clock = clock or Clock()
        free = Address("127.0.0.1", 0)
        self.settings = Settings(database, **{"listen": free, "http": free, **settings})
        self._serving = AsyncExitStack()
        self._loop = asyncio.new_event_loop()

    def __enter__(self) -> Server:
        with self._cleanup as cleanup:
            thread = threading.Thread(target=self._loop.run_forever, name="snapreg", daemon=True)
            thread.start()
            cleanup.callback(self._loop.close)
            cleanup.callback(thread.join)
            cleanup.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            self.start()
            cleanup.callback(self.stop)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    @property
    def address(self) -> str:
        return str(self.running.address)

    @property
    def http_address(self) -> str:
        return str(self.running.http_address)

    def client(self, **options: Any) -> snapreg.Client:
        """A client of this server, closed along with it."""
        return self._cleanup.enter_context(snapreg.Client(self.address, **options))

    def start(self) -> None:
        """After `stop`, serves again with the same database and addresses."""
        serving = running(self.settings, self.clock)
        self.running = self._run(self._serving.enter_async_context(serving))
        self.settings = replace(
            self.settings, listen=self.running.address, http=self.running.http_address
        )

    def stop(self) -> None:
        self._run(self._serving.aclose())

    def advance(self, seconds: float) -> None:
        """Lets time pass with the server up, so leases lapse and old entries go."""
        self._run(self._advance(seconds))

    async def _advance(self, seconds: float) -> None:
        self.clock.offset += round(seconds * SECOND)
        await self.running.registry.sweep()
        self.running.registry.signals.ring_all()

    def _run[T](self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()
