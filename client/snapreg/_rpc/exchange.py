"""The Exchange stream, which carries calls at about half the cost of unary ones.

A transport keeps one for each replica. It takes one call at a time, and any call that finds it
busy goes as a unary call, so a claim that waits holds up nothing. A call that is cancelled or runs
out of time takes its stream with it, and another is opened.

The open stream also shows the server that this process runs, while Python cannot send heartbeats.
That matters only to a job that holds a claim, so any other lets an unused stream go.
"""

import math
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import grpc

from snapreg import errors
from snapreg._common.addresses import Endpoint
from snapreg._rpc import forks, timers
from snapreg._rpc.channels import Channels
from snapreg._rpc.statuses import Unreachable, translated
from snapreg._rpc.steps import Call
from snapreg.v1 import registry_pb2

# A proxy counts a whole stream as one request, of which nginx allows a megabyte.
STREAM_BYTES = 2**19
REQUEST_BYTES = 2**17  # for a larger one, a stream saves nothing worth having

_UNUSED_SECONDS = 1.0

TOO_LATE = "Deadline Exceeded"  # gRPC's words, for a unary call


def suits(step: Call) -> bool:
    """A claim always does, since its build may need the stream to be open."""
    return len(step.request) <= REQUEST_BYTES or step.method == "ClaimSnapshot"


def grace(overdue: float) -> float:
    """How much longer to wait for an answer, given how late the deadline's timer ran.

    A late timer shows that this process was busy, so the answer may only be waiting to be read.
    """
    return 1.0 if overdue > 0.1 else 0.0


def wrapped(step: Call) -> bytes:
    request = registry_pb2.ExchangeRequest(method=step.method, request=step.request)
    return request.SerializeToString()


def unwrapped(step: Call, answer: registry_pb2.ExchangeResponse) -> Any:
    if answer.reason:
        raise errors.for_reason(answer.reason)(answer.message)
    return _response_type(step.method).FromString(answer.response)


@cache
def _response_type(method: str) -> Any:
    return getattr(registry_pb2, f"{method}Response")


class Exchange:
    """The blocking one."""

    def __init__(self, channels: Channels, address: Endpoint) -> None:
        self.in_use = threading.Lock()
        self._channels = channels
        self._address = address
        self._stream: _Stream | None = None
        self._wanted_until = -math.inf

    def is_wanted(self, step: Call) -> bool:
        """Closes an unused stream, which costs two threads here and 25 kB on the server."""
        if not step.routine or time.monotonic() < self._wanted_until:
            return True
        self.close()
        return False

    def keep_for(self, seconds: float) -> None:
        self._wanted_until = max(self._wanted_until, time.monotonic() + seconds)

    def call(self, step: Call) -> Any:
        """The caller holds `in_use`."""
        request, stream = wrapped(step), self._stream
        if stream is None or stream.ended or stream.sent + len(request) > STREAM_BYTES:
            stream = self._open()
        try:
            answer = stream.ask(request, step.timeout)
        except BaseException:  # after Ctrl-C the answer would still come, to the next caller
            stream.cancel()
            raise
        if not step.routine:
            self.keep_for(_UNUSED_SECONDS)
        return unwrapped(step, answer)

    def close(self) -> None:
        if stream := self._stream:
            stream.cancel()

    def _open(self) -> _Stream:
        """Ends the old stream last. A build may take the interpreter's lock between any steps."""
        old = self._stream
        try:
            method = self._channels.method(self._address, "Exchange")
            new = self._stream = _Stream(method, self._channels.metadata, self._open)
        finally:
            if old:
                old.cancel()
        _opened[id(self)] = self
        return new


class _Stream:
    """gRPC has no deadline for one read, so a timer replaces the stream if an answer is late."""

    def __init__(self, method: Any, metadata: Any, replace: Callable[[], object]) -> None:
        self.sent = 0
        self._replace = weakref.WeakMethod(replace)
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._call = method(iter(self._requests.get, None), None, metadata)
        # However it ends, even by being freed, gRPC's thread must stop waiting for requests.
        self.finished = threading.Event()
        for callback in (partial(self._requests.put, None), self.finished.set):
            if not self._call.add_callback(callback):
                callback()
        self._lock = threading.Lock()
        self._deadline = math.inf  # of the call in progress
        self._check_at = math.inf  # one timer serves many calls
        self._late = self._had_grace = False
        forks.never_freed_in_a_child(self)

    @property
    def ended(self) -> bool:
        return not self._call.is_active()

    def cancel(self) -> None:
        self._call.cancel()

    def ask(self, request: bytes, timeout: float) -> registry_pb2.ExchangeResponse:
        self.sent += len(request)
        with self._lock:
            self._deadline, self._had_grace = time.monotonic() + timeout, False
            self._set_timer()
        self._requests.put(request)
        try:
            answer: registry_pb2.ExchangeResponse = next(self._call)
        except grpc.RpcError as error:
            raise (Unreachable(TOO_LATE) if self._late else translated(error)) from None
        except StopIteration:
            raise Unreachable("the stream ended") from None
        finally:
            with self._lock:
                self._deadline = math.inf
        return answer

    def _set_timer(self) -> None:
        if self._deadline < self._check_at:
            self._check_at = self._deadline
            check = partial(_Stream._check, weakref.ref(self), self._check_at)
            timers.call_later(self._check_at - time.monotonic(), check)

    @staticmethod
    def _check(reference: weakref.ref[_Stream], due: float) -> None:
        if (stream := reference()) is None:
            return
        with stream._lock:
            now = time.monotonic()
            if stream._deadline <= due and not stream._had_grace and (more := grace(now - due)):
                stream._deadline, stream._had_grace = now + more, True
            if stream._deadline <= due:
                stream._late = True
                if not stream.ended and (replace := stream._replace()):
                    with suppress(errors.Misuse, ValueError):  # its client was closed meanwhile
                        replace()
            elif stream._check_at == due:
                stream._check_at = math.inf
                stream._set_timer()


# If gRPC started before `forks` could turn its fork handlers off, an open stream makes them print
# a line or kill the child. So idle streams are closed for the moment of a fork.
_opened: weakref.WeakValueDictionary[int, Exchange] = weakref.WeakValueDictionary()
_paused: list[Exchange] = []


def _pause() -> None:
    for reference in [] if forks.is_child() else _opened.valuerefs():
        exchange = reference()
        stream = exchange and exchange._stream
        if exchange and stream and not stream.ended and exchange.in_use.acquire(blocking=False):
            _paused.append(exchange)
            stream.cancel()
            stream.finished.wait(0.1)


def _resume() -> None:
    with suppress(IndexError):
        while not forks.is_child():
            exchange = _paused.pop()
            try:
                with suppress(errors.Misuse, ValueError):  # its client was closed meanwhile
                    exchange._open()
            finally:
                exchange.in_use.release()


os.register_at_fork(before=_pause, after_in_parent=_resume)
