"""Results that come in pieces: the pages of a list, and the changes of a watch."""

from collections import deque
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from snapreg._common.addresses import Address
from snapreg._rpc.link import LONG_PATIENCE, Link
from snapreg._rpc.steps import Open, Plan, Receive
from snapreg.errors import Unavailable
from snapreg.v1.registry_pb2 import WatchRequest
from snapreg.v1.resources_pb2 import Cursor, Snapshot

T = TypeVar("T")


class Pages(Generic[T]):
    def __init__(self, link: Link, method: str, request: Any, field: str) -> None:
        self._link = link
        self._method = method
        self._request = request
        self._field = field
        self.more = True

    def next(self) -> Plan[Sequence[T]]:
        response = yield from self._link.call(self._method, self._request)
        self._request.page_token = response.next_page_token
        self.more = bool(response.next_page_token)
        items: Sequence[T] = getattr(response, self._field)
        return items


class Changes:
    """A watch that resumes from its cursor after any break."""

    def __init__(self, link: Link, request: WatchRequest) -> None:
        self._link = link
        self._request = request
        self._stream: Any = None
        self._ready: deque[Snapshot] = deque()
        self._closed = False

    @property
    def cursor(self) -> Cursor:
        received = self._request.cursor
        revision = self._ready[0].revision - 1 if self._ready else received.revision
        return Cursor(epoch=received.epoch, revision=revision)

    def start(self) -> Plan[None]:
        return self._link.retrying(self._receive, self._link.settings.timeout)

    def next(self) -> Plan[Snapshot | None]:
        """None once it is closed."""
        while not self._ready and not self._closed:
            # An idle stream still gets responses, so the patience starts afresh with each.
            yield from self._link.retrying(self._receive, LONG_PATIENCE)
        return None if self._closed else self._ready.popleft()

    def close(self) -> None:
        self._closed = True
        self._disconnect()

    def _receive(self, address: Address, timeout: float) -> Plan[None]:
        if self._closed:
            return
        stream = self._stream
        if stream is None:
            stream = self._stream = yield Open(address, "Watch", self._request.SerializeToString())
        try:
            response = yield Receive(stream)
        except BaseException as error:
            self._disconnect()
            if self._closed and isinstance(error, Unavailable):
                return
            raise
        self._request.cursor.CopyFrom(response.cursor)
        self._ready.extend(response.snapshots)

    def _disconnect(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.cancel()
