"""Bounds the work in hand, so that overload gives refusals and not an ever longer queue."""

import logging
import math
import time

from snapreg.errors import Error, Overloaded

log = logging.getLogger("snapreg.server")

MAX_CALLS = 2000
MAX_WAITING = 20_000
MAX_BYTES = 256 * 2**20

_QUIET_SECONDS = 10


class Lane:
    """Room for one kind of call, which other kinds cannot use up. One event loop owns it."""

    def __init__(self, kind: str, limit: int) -> None:
        self._kind = kind
        self._limit = limit
        self._calls = 0
        self._bytes = 0

    def enter(self, size: int = 0) -> None:
        if self._calls >= self._limit:
            raise Overloaded(f"the server has {self._calls:,} {self._kind} in hand; try again")
        if self._bytes + size > MAX_BYTES:
            raise Overloaded(f"the server has {self._bytes:,} bytes of requests in hand; try again")
        self._calls += 1
        self._bytes += size

    def leave(self, size: int = 0) -> None:
        self._calls -= 1
        self._bytes -= size


class RefusalLog:
    """A line for each reason at most every few seconds, so that a flood cannot fill a disk."""

    def __init__(self) -> None:
        self._logged_at: dict[str, float] = {}

    def add(self, what: str, peer: str, error: Error) -> None:
        now = time.monotonic()
        if now - self._logged_at.get(error.reason, -math.inf) >= _QUIET_SECONDS:
            self._logged_at[error.reason] = now
            log.warning("refused %.200r from %s: %s", what, peer, error)
