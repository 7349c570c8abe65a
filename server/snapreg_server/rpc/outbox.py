"""Bounds the memory of large answers that their callers have not yet taken."""

import asyncio

from snapreg.errors import Overloaded
from snapreg_server.registry.core import Deferred

LARGE_BYTES = 2**18  # smaller answers are bounded by the number of calls in hand
MAX_BYTES = 16 * 2**20

# An answer that lingers for this long moves to a larger allowance, so that others can pass it.
_SLOW_SECONDS = 3.0
_SLOW_FACTOR = 8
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
        return self.size - self._slow >= MAX_BYTES or self._slow >= _SLOW_FACTOR * MAX_BYTES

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

    def __init__(self, outbox: Outbox) -> None:
        self.outbox = outbox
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
