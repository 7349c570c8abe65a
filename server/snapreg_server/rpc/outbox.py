"""Bounds the memory of large answers that their callers have not yet taken."""

import asyncio

from snapreg.errors import Overloaded
from snapreg_server.registry.core import Deferred

LARGE_BYTES = 2**18  # smaller answers are bounded by the number of calls in hand
MAX_BYTES = 16 * 2**20

_BYTES_PER_SECOND = 10**9  # about as fast as the loop can send


class Outbox:
    """It is full from `MAX_BYTES` on, so one answer of any size always fits."""

    def __init__(self) -> None:
        self.size = 0
        self._turn = asyncio.Lock()
        self._changed = asyncio.Event()

    def add(self, size: int) -> None:
        self.size += size
        self._changed.set()

    async def load(self, answer: Deferred) -> bytes:
        """One at a time, in order of arrival, and only once there is room."""
        async with self._turn:
            # gRPC hands over one new call every few turns of the loop. Without a rest between
            # large answers, a heartbeat would wait in its queue until a whole burst was sent.
            await asyncio.sleep(answer.size / _BYTES_PER_SECOND)
            while self.size >= MAX_BYTES:
                self._changed.clear()
                await self._changed.wait()
            return await answer.load()


class Share:
    """One call's part of an outbox. It must be released once the answer has left."""

    def __init__(self, outbox: Outbox) -> None:
        self.outbox = outbox
        self.size = 0

    def take(self, size: int, *, refusable: bool) -> None:
        if refusable and self.outbox.size >= MAX_BYTES:
            raise Overloaded(
                f"the server has {self.outbox.size:,} bytes of answers to send; try again"
            )
        self.size = size
        self.outbox.add(size)

    def release(self) -> None:
        self.outbox.add(-self.size)
        self.size = 0
