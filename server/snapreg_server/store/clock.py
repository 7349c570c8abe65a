"""The registry's clock: the database's wall clock, less any steps that it has taken.

A server compares the wall clock with its own monotonic one at each transaction. It stores the sum
of the steps as `status.skew`, so that all replicas keep one time. Starting a server clears it.
"""

import math
import time
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import NamedTuple

SECOND = 1_000_000  # stored times and durations are microseconds

_SMALLEST_STEP = SECOND // 4
_OUTAGES_KEPT = 30_000  # they reach back over twice the longest lease
# Linux's monotonic clock stops while the machine sleeps, which would look like a step.
_MONOTONIC = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def monotonic() -> int:
    return time.clock_gettime_ns(_MONOTONIC) // 1000


class Reading(NamedTuple):
    """The database's wall clock and stored skew, at some monotonic time between two others."""

    wall: int
    skew: int
    asked: int
    answered: int


class Uptime:
    """How long this server has been taking writes since each outage that it has seen.

    Every outage restarts the leases, and on a steadily slow disk every commit is one. This is what
    tells a job that has had its chances from one that has had none.
    """

    def __init__(self) -> None:
        self._total = 0
        self._committed_at = monotonic()
        self._outages: list[tuple[int, int]] = []  # when each ended, and the total by then

    def count_commit(self, resumed_at: int, longest_gap: int) -> None:
        now = monotonic()
        self._total += max(0, min(now - self._committed_at, longest_gap))
        self._committed_at = now
        if self._outages and resumed_at < self._outages[-1][0]:  # the time has gone back
            self._outages = []
        # Some are left out, to bound the list. That only makes `after` a little smaller.
        ended, total = self._outages[-1] if self._outages else (-1, -math.inf)
        if resumed_at > ended and self._total - total >= 4 * longest_gap:
            self._outages = [*self._outages[-_OUTAGES_KEPT:], (resumed_at, self._total)]

    def after(self, moment: int) -> int:
        """Counted from the first outage to end later than `moment`. Any thread may ask."""
        outages = self._outages
        first = bisect_right(outages, moment, key=lambda outage: outage[0])
        return self._total - outages[first][1] if first < len(outages) else 0


@dataclass
class Clock:
    """How the registry reads the database's time. Tests change `offset` and `outage`."""

    offset: int = 0
    outage: int = 3 * SECOND // 2  # a silence longer than this counts as an outage
    last: Reading | None = None  # the writer's latest that showed no step
    uptime: Uptime = field(default_factory=Uptime)

    def step_before(self, reading: Reading) -> int:
        """How far the wall clock has stepped, unless a replica has already recorded that."""
        last = self.last
        if last is None or last.skew != reading.skew:
            return 0
        passed = reading.wall - last.wall
        least, most = reading.asked - last.answered, reading.answered - last.asked
        step = passed - min(max(passed, least), most)
        return step if abs(step) >= _SMALLEST_STEP else 0
