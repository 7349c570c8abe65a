"""The registry's clock: the database's wall clock, less any steps that it has taken.

A server compares the wall clock with its own monotonic one at each transaction. It stores the sum
of the steps as `status.skew`, so that all replicas keep one time. Starting a server clears it.
"""

import time
from dataclasses import dataclass
from typing import NamedTuple

SECOND = 1_000_000  # stored times and durations are microseconds

_SMALLEST_STEP = SECOND // 4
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


@dataclass
class Clock:
    """How the registry reads the database's time. Tests change `offset` and `outage`."""

    offset: int = 0
    outage: int = 3 * SECOND // 2  # a silence longer than this counts as an outage
    last: Reading | None = None  # the writer's latest that showed no step

    def step_before(self, reading: Reading) -> int:
        """How far the wall clock has stepped, unless a replica has already recorded that."""
        last = self.last
        if last is None or last.skew != reading.skew:
            return 0
        passed = reading.wall - last.wall
        least, most = reading.asked - last.answered, reading.answered - last.asked
        step = passed - min(max(passed, least), most)
        return step if abs(step) >= _SMALLEST_STEP else 0
