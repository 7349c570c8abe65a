"""Deadlines, retries and failover."""

import logging
import os
import random
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from google.protobuf.message import Message

from snapreg._common import limits
from snapreg._common.addresses import Endpoint
from snapreg._rpc.settings import Settings
from snapreg._rpc.statuses import Unreachable
from snapreg._rpc.steps import Block, Call, Plan, Sleep
from snapreg.errors import InvalidArgument, Misuse, Unavailable

log = logging.getLogger("snapreg")

# How long finalizing, waiting and watching outlast an outage.
OUTAGE_TIMEOUT = 600.0

_LONGEST_BACKOFF = 1.0
_WARN_AFTER = 2.0
_LONGEST_ATTEMPT = 86_400.0  # gRPC cannot express an infinite deadline as a number


def new_id() -> str:
    """Starts with the time, so that the server's index of ids grows at one end."""
    return f"{time.time_ns():x}{os.urandom(8).hex()}"


class Retrier:
    """Makes attempts at a call, on one replica after another, until its time is up."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.closed = False
        self._current = random.randrange(len(settings.addresses))  # spreads jobs over replicas
        self._local_is_up = False

    def call(
        self, method: str, request: Message, *, timeout: float | None = None, routine: bool = False
    ) -> Plan[Any]:
        data = request.SerializeToString()
        if len(data) > limits.REQUEST_BYTES:
            raise InvalidArgument(
                f"the request takes {len(data):,} bytes; the limit is {limits.REQUEST_BYTES:,}"
            )

        def attempt(address: Endpoint, seconds: float) -> Plan[Any]:
            return (yield Call(address, method, data, seconds, routine))

        return self.retrying(attempt, self.settings.timeout if timeout is None else timeout)

    def retrying[T](
        self, attempt: Callable[[Endpoint, float], Plan[T]], timeout: float, *, wait: float = 0
    ) -> Plan[T]:
        """`wait` is how long the server may rightly take over the first attempt, on top."""
        addresses, local = self.settings.addresses, self.settings.local
        started = time.monotonic()
        left = timeout
        # With somewhere else to go, a frozen replica must not use up the deadline or the lease.
        allowed = min(timeout, self.settings.lease_ttl) / 6 if addresses[1:] else _LONGEST_ATTEMPT
        backoff = 0.02
        failures = 0
        warned = False
        while True:
            if self.closed:
                raise Misuse("this client is closed")
            if local and not self._local_is_up:
                from snapreg._rpc import local_server  # slow to import, and seldom needed

                before = time.monotonic()
                yield Block(partial(local_server.ensure_running, local))
                self._local_is_up = True
                if failures < 2:  # a start is not the server's slowness, unless it keeps dying
                    started += time.monotonic() - before
            tried = self._current
            try:
                return (yield from attempt(addresses[tried], min(left, allowed) + wait))
            except Unavailable as error:
                self._local_is_up = False
                started, wait = min(started + wait, time.monotonic()), 0
                # An attempt that the deadline cut short says less than the one before it.
                if not failures or time.monotonic() - started < timeout - 0.01:
                    problem = error
            self._current = (tried + 1) % len(addresses)
            failures += 1
            delay = 0.0
            if failures % len(addresses) == 0:
                delay = random.uniform(backoff / 2, backoff)
                backoff = min(backoff * 2, _LONGEST_BACKOFF)
                allowed = min(allowed * 2, _LONGEST_ATTEMPT)
            left = timeout - (time.monotonic() - started) - delay
            if left <= 0.01:
                raise self._explained(problem) from None
            if not warned and timeout - left > _WARN_AFTER and left > _WARN_AFTER:
                log.warning("%s Trying for %.0f s more.", self._explained(problem), left)
                warned = True
            yield Sleep(delay)

    def _explained(self, problem: Unavailable) -> Unavailable:
        if not isinstance(problem, Unreachable):
            return type(problem)(f"snapreg at {self.settings.address}: {problem}.")
        if local := self.settings.local:
            return Unavailable(f"The local server does not answer ({problem}). See {local.log}.")
        return Unavailable(
            f"No snapreg server answers at {self.settings.address} ({problem}). Start one with "
            "`snapreg-server serve`, or set SNAPREG_ADDRESS to the right address. If all your jobs "
            "run on this machine, SNAPREG_ADDRESS=local starts one by itself."
        )
