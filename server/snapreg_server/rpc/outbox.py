"""Bounds the memory of large answers that their callers have not yet taken."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import unquote

from snapreg.errors import Overloaded
from snapreg_server.registry.core import Deferred

log = logging.getLogger("snapreg.server")

LARGE_BYTES = 2**18  # smaller answers are bounded by the number of calls in hand
MAX_BYTES = 16 * 2**20

# An answer that lingers for this long moves to a larger allowance, so that others can pass it.
_SLOW_SECONDS = 3.0
_SLOW_FACTOR = 8
# Once that is full too, a caller whose answer is this old is cut off.
_STUCK_SECONDS = 30.0  # a client's default timeout
_BYTES_PER_SECOND = 10**9  # about as fast as the loop can send


class Outbox:
    """It is full from `MAX_BYTES` on, so one answer of any size always fits."""

    def __init__(self) -> None:
        self.size = 0
        self._slow = 0  # the part of `size` that has lingered
        self._turn = asyncio.Lock()
        self._changed = asyncio.Event()

    @property
    def is_full(self) -> bool:
        return self.size - self._slow >= MAX_BYTES or self.is_clogged

    @property
    def is_clogged(self) -> bool:
        return self._slow >= _SLOW_FACTOR * MAX_BYTES

    def add(self, size: int, *, slow: int = 0) -> None:
        self.size += size
        self._slow += slow
        self._changed.set()

    async def load(self, answer: Deferred) -> bytes:
        """One at a time, in order of arrival, and only once there is room."""
        async with self._turn:
            # gRPC hands over one new call every few turns of the loop. Without a rest between
            # large answers, a heartbeat would wait in its queue until a whole burst was sent.
            await asyncio.sleep(answer.size / _BYTES_PER_SECOND)
            while self.is_full:
                self._changed.clear()
                await self._changed.wait()
            return await answer.load()


class Share:
    """One call's part of an outbox. It must be released once the answer has left."""

    def __init__(self, outbox: Outbox, peer: Callable[[], str]) -> None:
        self.outbox = outbox
        self._peer = peer
        self.size = 0
        self._slow = 0
        self._timer: asyncio.TimerHandle | None = None

    def take(self, size: int, *, refusable: bool) -> None:
        if refusable and self.outbox.is_full:
            raise Overloaded(
                f"the server has {self.outbox.size:,} bytes of answers to send; try again"
            )
        self.size = size
        self.outbox.add(size)
        self._timer = asyncio.get_running_loop().call_later(_SLOW_SECONDS, self._linger)

    def release(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.outbox.add(-self.size, slow=-self._slow)
        self.size = self._slow = 0

    def _linger(self) -> None:
        self._slow = self.size
        self.outbox.add(0, slow=self._slow)
        self._timer = asyncio.get_running_loop().call_later(_STUCK_SECONDS, self._make_way)

    def _make_way(self) -> None:
        if self.outbox.is_clogged:
            log.warning("disconnecting %s, which does not read its answers", peer := self._peer())
            self.release()  # now, so that no more are cut off than need be
            _hang_up(peer)
        else:
            self._timer = asyncio.get_running_loop().call_later(_SLOW_SECONDS, self._make_way)


def _hang_up(peer: str) -> None:
    """By its socket, since gRPC gives a server no way to take back a message or end a connection.

    No descriptor is duplicated or closed: closing a copy of SQLite's would drop its locks.
    """
    host, _, port = unquote(peer).partition(":")[2].rpartition(":")
    wanted = [(name, port) for name in (host.strip("[]"), f"::ffff:{host}")]
    for descriptor in os.listdir("/dev/fd"):
        with suppress(OSError, ValueError):  # not a socket, or not a connected TCP one
            connection = socket.socket(fileno=int(descriptor))
            try:
                its_host, its_port, *_ = connection.getpeername()
                if (its_host, str(its_port)) in wanted:
                    connection.shutdown(socket.SHUT_RDWR)
            finally:
                connection.detach()
