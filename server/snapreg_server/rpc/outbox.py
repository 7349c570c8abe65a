"""Bounds the memory of large answers that their callers have not yet taken."""

import asyncio
from collections import deque

from snapreg.errors import Overloaded

LARGE_BYTES = 2**18  # smaller answers are bounded by the number of calls in hand
MAX_BYTES = 16 * 2**20


class Outbox:
    """It is full from `MAX_BYTES` on, so one answer of any size always fits."""

    def __init__(self) -> None:
        self._bytes = 0
        self._waiting: deque[tuple[Share, int, asyncio.Future[None]]] = deque()

    def _add(self, size: int) -> None:
        self._bytes += size
        while self._waiting and self._bytes < MAX_BYTES:
            share, wanted, turn = self._waiting.popleft()
            if not turn.cancelled():
                share.size += wanted
                self._bytes += wanted
                turn.set_result(None)


class Share:
    """One call's part of an outbox. It must be released once the answer has left."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self.size = 0

    async def wait_for(self, size: int) -> None:
        """Reserves room, in order of arrival, for an answer that is not yet in memory."""
        turn = asyncio.get_running_loop().create_future()
        self._outbox._waiting.append((self, size, turn))
        self._outbox._add(0)
        await turn

    def take(self, size: int, *, refusable: bool) -> None:
        """For an answer that is in memory already, and so cannot wait."""
        if refusable and not self.size and self._outbox._bytes >= MAX_BYTES:
            raise Overloaded(
                f"the server has {self._outbox._bytes:,} bytes of answers to send; try again"
            )
        more, self.size = size - self.size, size
        self._outbox._add(more)

    def release(self) -> None:
        self.take(0, refusable=False)
