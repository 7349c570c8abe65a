"""Wakes those who wait for a change. A wake-up is only a hint to look at the database again."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

ANY_KEY = ""  # no graph hash is empty


class Alarm:
    """Remembers a ring that came while its owner was not waiting."""

    def __init__(self) -> None:
        self._rung = asyncio.Event()

    def ring(self) -> None:
        self._rung.set()

    async def wait(self, seconds: float) -> None:
        timer = asyncio.get_running_loop().call_later(seconds, self.ring)
        try:
            await self._rung.wait()
            self._rung.clear()
        finally:
            timer.cancel()


class Signals:
    def __init__(self) -> None:
        self._alarms: dict[str, set[Alarm]] = {}

    @contextmanager
    def alarm(self, graph_hash: str) -> Iterator[Alarm]:
        alarm = Alarm()
        alarms = self._alarms.setdefault(graph_hash, set())
        alarms.add(alarm)
        try:
            yield alarm
        finally:
            alarms.remove(alarm)
            if not alarms:
                del self._alarms[graph_hash]

    def ring(self, graph_hash: str) -> None:
        for alarm in self._alarms.get(graph_hash, ()):
            alarm.ring()

    def ring_all(self) -> None:
        for graph_hash in self._alarms:
            self.ring(graph_hash)

    @property
    def has_waiters(self) -> bool:
        return len(self._alarms) > (ANY_KEY in self._alarms)

    def waiters(self) -> dict[str, int]:
        """How many claims are waiting on this replica, by graph hash. Any thread may ask."""
        return {key: len(alarms) for key, alarms in self._alarms.copy().items() if key != ANY_KEY}
