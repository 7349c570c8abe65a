"""Results that come in pieces: the pages of a list, and the changes of a watch."""

import os
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from snapreg._common.addresses import Endpoint
from snapreg._rpc import timers
from snapreg._rpc.retries import OUTAGE_TIMEOUT
from snapreg._rpc.session import Session
from snapreg._rpc.statuses import Unreachable
from snapreg._rpc.steps import Open, Plan, Receive
from snapreg.errors import Unavailable
from snapreg.v1.registry_pb2 import WatchRequest
from snapreg.v1.resources_pb2 import Cursor, Snapshot


class Pages[T]:
    def __init__(self, session: Session, method: str, request: Any, field: str) -> None:
        self._session = session
        self._method = method
        self._request = request
        self._field = field
        self.more = True

    def next(self) -> Plan[Sequence[T]]:
        response = yield from self._session.call(self._method, self._request)
        self._request.page_token = response.next_page_token
        self.more = bool(response.next_page_token)
        items: Sequence[T] = getattr(response, self._field)
        return items


class Changes:
    """A watch that resumes from its cursor after any break."""

    def __init__(self, session: Session, request: WatchRequest) -> None:
        self._session = session
        self._request = request
        self._stream: Any = None
        self._opened_in = 0  # a forked child must not touch its parent's stream
        self._ready: deque[Snapshot] = deque()
        self._closed = False

    @property
    def cursor(self) -> Cursor:
        received = self._request.cursor
        revision = self._ready[0].revision - 1 if self._ready else received.revision
        return Cursor(epoch=received.epoch, revision=revision)

    def start(self) -> Plan[None]:
        return self._session.retrier.retrying(self._receive, self._session.settings.timeout)

    def next(self) -> Plan[Snapshot | None]:
        """None once it is closed."""
        while not self._ready and not self._closed:
            # An idle stream still gets responses, so the time allowed starts afresh with each.
            yield from self._session.retrier.retrying(self._receive, OUTAGE_TIMEOUT)
        return None if self._closed else self._ready.popleft()

    def close(self) -> None:
        self._closed = True
        self._disconnect()

    def _receive(self, address: Endpoint, timeout: float) -> Plan[None]:
        if self._closed:
            return
        stream, timer = self._stream, None
        if stream is None or self._opened_in != os.getpid():
            stream = yield Open(address, "Watch", self._request.SerializeToString())
            self._stream, self._opened_in = stream, os.getpid()
            # A deadline would end the stream, so only its first response is timed.
            timer = timers.call_later(timeout, stream.cancel)
        try:
            response = yield Receive(stream)
        except BaseException as error:
            self._disconnect()
            if isinstance(error, Unavailable):
                if self._closed:
                    return
                if timer and time.monotonic() >= timer.due:
                    raise Unreachable("Deadline Exceeded") from None
            raise
        finally:
            if timer:
                timer.cancel()
        self._request.cursor.CopyFrom(response.cursor)
        self._ready.extend(response.snapshots)

    def _disconnect(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None and self._opened_in == os.getpid():
            stream.cancel()
