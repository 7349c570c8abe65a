"""Deadlines, retries and failover."""

import logging
import os
import random
import time
from collections.abc import Callable
from typing import Any, TypeVar

from google.protobuf.message import Message

from snapreg._common import limits
from snapreg._common.addresses import Address
from snapreg._rpc.settings import Settings
from snapreg._rpc.steps import Call, Plan, Sleep
from snapreg.errors import InvalidArgument, Misuse, Unavailable

T = TypeVar("T")

log = logging.getLogger("snapreg")

# How long finalizing, waiting and watching outlast an outage.
LONG_PATIENCE = 600.0

_LONGEST_PAUSE = 1.0
_WARN_AFTER = 2.0
_LONGEST_ATTEMPT = 86_400.0  # gRPC cannot express an infinite deadline as a number


class Unreachable(Unavailable):
    """No server answered, as opposed to one that answered with a problem."""


def new_id() -> str:
    """Starts with the time, so that the server's index of ids grows at one end."""
    return f"{time.time_ns():x}{os.urandom(8).hex()}"


class Link:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.closed = False
        self._current = random.randrange(len(settings.addresses))  # spreads jobs over replicas

    def call(
        self, method: str, request: Message, *, patience: float | None = None, wait: float = 0
    ) -> Plan[Any]:
        """`wait` is how long the server may rightly take, on top of `patience`."""
        data = request.SerializeToString()
        if len(data) > limits.REQUEST_BYTES:
            raise InvalidArgument(
                f"the request takes {len(data):,} bytes; the limit is {limits.REQUEST_BYTES:,}"
            )

        def attempt(address: Address, timeout: float) -> Plan[Any]:
            return (yield Call(address, method, data, timeout + wait))

        return self.retrying(attempt, self.settings.timeout if patience is None else patience)

    def retrying(self, attempt: Callable[[Address, float], Plan[T]], patience: float) -> Plan[T]:
        addresses = self.settings.addresses
        started = time.monotonic()
        left = patience
        # With somewhere else to go, a frozen replica must not use up the deadline or the lease.
        allowed = min(patience, self.settings.lease_ttl) / 6 if addresses[1:] else _LONGEST_ATTEMPT
        pause = 0.02
        failures = 0
        warned = False
        while True:
            if self.closed:
                raise Misuse("this client is closed")
            tried = self._current
            try:
                return (yield from attempt(addresses[tried], min(left, allowed)))
            except Unavailable as error:
                # An attempt that the deadline cut short says less than the one before it.
                if not failures or time.monotonic() - started < patience - 0.01:
                    problem = error
            self._current = (tried + 1) % len(addresses)
            failures += 1
            delay = 0.0
            if failures % len(addresses) == 0:
                delay = random.uniform(pause / 2, pause)
                pause = min(pause * 2, _LONGEST_PAUSE)
                allowed = min(allowed * 2, _LONGEST_ATTEMPT)
            left = patience - (time.monotonic() - started) - delay
            if left <= 0.01:
                raise self._explained(problem) from None
            if not warned and patience - left > _WARN_AFTER and left > _WARN_AFTER:
                log.warning("%s Trying for %.0f s more.", self._explained(problem), left)
                warned = True
            yield Sleep(delay)

    def _explained(self, problem: Unavailable) -> Unavailable:
        if not isinstance(problem, Unreachable):
            return type(problem)(f"snapreg at {self.settings.address}: {problem}.")
        return Unavailable(
            f"No snapreg server answers at {self.settings.address} ({problem}). Start one with "
            "`snapreg-server serve`, or set SNAPREG_ADDRESS to the right address."
        )
