"""Keeps busy streams from crowding out new calls.

gRPC hands over one new call for every two turns of the loop, while each open stream may run a call
in every turn. Left alone, a hundred busy streams would keep a queue of heartbeats waiting for
minutes. That queue cannot be seen, so streams stop now and then to find out whether it is there.
"""

import asyncio
from time import perf_counter

_CALLS_BETWEEN_STOPS = 64
_QUIET_SECONDS = 0.001
_LONGEST_STOP = 0.05


class Fairness:
    def __init__(self) -> None:
        self.has_arrivals = False  # a new call has come since the last stop
        self._calls = 0
        self._stop: asyncio.Task[None] | None = None

    def stop_due(self) -> asyncio.Future[None] | None:
        """What a call on a stream must wait for, if anything."""
        self._calls += 1
        if self._stop is None and self.has_arrivals and self._calls >= _CALLS_BETWEEN_STOPS:
            self._stop = asyncio.create_task(self._let_new_calls_in())
        return self._stop and asyncio.shield(self._stop)

    async def _let_new_calls_in(self) -> None:
        deadline = perf_counter() + _LONGEST_STOP
        quiet = 0
        # Twice, since the first wait may be over before the streams' own turn is.
        while quiet < 2 and perf_counter() < deadline:
            self.has_arrivals = False
            await asyncio.sleep(_QUIET_SECONDS)
            quiet = 0 if self.has_arrivals else quiet + 1
        self._stop, self._calls = None, 0
