"""The one path that every call takes, unary or on a stream: admit, parse, run, and count."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any, NamedTuple

import grpc
from google.protobuf.descriptor_pb2 import MethodOptions

from snapreg._common.headers import PROCESS_HEADER
from snapreg.errors import Error, Overloaded, PermissionDenied, Unauthenticated
from snapreg.v1 import registry_pb2
from snapreg_server.admission import MAX_WAITING, Lane, RefusalLog
from snapreg_server.metrics import Calls, Metrics
from snapreg_server.registry.core import Deferred, Registry
from snapreg_server.registry.retries import serialized
from snapreg_server.rpc.methods import Handler, handlers
from snapreg_server.rpc.outbox import LARGE_BYTES, Share
from snapreg_server.rpc.wire import parse

log = logging.getLogger("snapreg.server")

SERVICE = registry_pb2.DESCRIPTOR.services_by_name["RegistryService"]

_LARGE_REQUEST_BYTES = 4096
# Less than this parses within the 5 ms for which a thread would hold the GIL anyway.
_PARSE_IN_THREAD_BYTES = 2**17
# An error travels percent-encoded in a trailer, and clients refuse trailers past 8 kB.
_MESSAGE_BYTES = 2000

# One thread, since each that runs makes the loop wait longer for the GIL.
_parser = ThreadPoolExecutor(1, "snapreg-parser")

Context = grpc.aio.ServicerContext[bytes, bytes]


def header(context: Context, name: str) -> str:
    headers: dict[str, Any] = dict(context.invocation_metadata() or ())
    return str(headers.get(name, ""))


class Method(NamedTuple):
    name: str
    writes: bool
    request_type: Any
    rule: Handler | None  # None if it streams
    lane: Lane
    calls: Calls


class Dispatcher:
    def __init__(
        self, registry: Registry, metrics: Metrics, *, max_calls: int, max_waiting: int
    ) -> None:
        self._presence = registry.presence
        self._refusals = RefusalLog()
        rules = handlers(registry)
        ordinary = Lane("calls", max_calls)
        waiting = Lane("claims and watches", max_waiting)
        leases = Lane("heartbeats", MAX_WAITING)
        lanes = {
            "ClaimSnapshot": waiting,
            "Watch": waiting,
            "Heartbeat": leases,
            "EndExecution": leases,
        }
        self.methods = {
            method.name: Method(
                method.name,
                method.GetOptions().idempotency_level != MethodOptions.NO_SIDE_EFFECTS,
                getattr(registry_pb2, f"{method.name}Request"),
                None if method.server_streaming else rules[method.name],
                lanes.get(method.name, ordinary),
                metrics.count(method.name),
            )
            for method in SERVICE.methods
        }

    async def call(
        self, method: Method, rule: Any, data: bytes, share: Share, context: Context
    ) -> bytes | Error:
        """Runs an authorised call. A large answer is left counted in `share`.

        An error is returned, since a raised one would keep the request until garbage collection.
        """
        name, writes, request_type, _, lane, calls = method
        started = perf_counter()
        large = len(data) > _LARGE_REQUEST_BYTES
        size = len(data) if large else 0  # their number bounds the small ones
        code = "CANCELLED"
        calls.running += 1
        try:
            lane.enter(size)
            try:
                if size > _PARSE_IN_THREAD_BYTES:
                    in_thread = asyncio.get_running_loop().run_in_executor
                    request = await in_thread(_parser, parse, request_type, data)
                else:
                    request = parse(request_type, data)
                answer = await rule(request, large)
                waited = isinstance(answer, Deferred)
                if waited:
                    answer = await share.outbox.load(answer)
            finally:
                lane.leave(size)
            response = serialized(answer)
            if len(response) > LARGE_BYTES:
                share.take(len(response), refusable=not (writes or waited))
            if name in ("StartExecution", "Heartbeat", "ClaimSnapshot"):
                process, renewed = header(context, PROCESS_HEADER), name != "ClaimSnapshot"
                self._presence.heard(request.execution_id, process, renewed=renewed)
            code = "OK"
            return response
        except Exception as error:
            refusal = self._refusal(name, error, context)
            code = refusal.code
            return refusal
        finally:
            calls.running -= 1
            calls.add(code, perf_counter() - started)

    def turn_away(self, method: Method, error: Error, context: Context) -> Error:
        """Counts and logs a call that is refused before its request is looked at."""
        method.calls.add(error.code, 0)
        return self._refusal(method.name, error, context)

    def _refusal(self, name: str, error: Exception, context: Context) -> Error:
        """What the caller is told."""
        if not isinstance(error, Error):
            log.error("%s failed", name, exc_info=error)
            return Error("the server met a fault of its own; its log has the details")
        if isinstance(error, Unauthenticated | PermissionDenied | Overloaded):
            self._refusals.add(name, context.peer(), error)
        return type(error)(str(error).encode()[:_MESSAGE_BYTES].decode(errors="ignore"))
