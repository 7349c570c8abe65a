"""The one path that every call takes: authorise, admit, parse, validate, run, and count."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from time import perf_counter
from typing import Any

import grpc
from google.protobuf.descriptor_pb2 import MethodOptions

from snapreg.errors import (
    REASON_TRAILER,
    Error,
    Overloaded,
    PermissionDenied,
    Unauthenticated,
)
from snapreg.v1 import registry_pb2
from snapreg_server.admission import MAX_WAITING, Lane, RefusalLog
from snapreg_server.metrics import Metrics
from snapreg_server.registry.core import Registry
from snapreg_server.registry.retries import serialized
from snapreg_server.rpc.methods import handlers
from snapreg_server.rpc.wire import parse
from snapreg_server.security import Security

log = logging.getLogger("snapreg.server")

SERVICE = registry_pb2.DESCRIPTOR.services_by_name["RegistryService"]

_LARGE_BYTES = 4096
# Less than this parses within the 5 ms for which a thread would hold the GIL anyway.
_PARSE_IN_THREAD_BYTES = 2**17
# An error travels percent-encoded in a trailer, and clients refuse trailers past 8 kB.
_MESSAGE_BYTES = 2000

Context = grpc.aio.ServicerContext[bytes, bytes]


class Service(grpc.GenericRpcHandler):
    """Its handlers take and give bytes, so that stored answers go out without being parsed."""

    def __init__(
        self,
        registry: Registry,
        security: Security,
        metrics: Metrics,
        *,
        max_calls: int,
        max_waiting: int,
    ) -> None:
        self._registry = registry
        self._authorize = security.authorize
        self._metrics = metrics
        self._refusals = RefusalLog()
        self._rules = handlers(registry)
        ordinary = Lane("calls", max_calls)
        waiting = Lane("claims and watches", max_waiting)
        leases = Lane("heartbeats", MAX_WAITING)
        lanes = {
            "ClaimSnapshot": waiting,
            "Watch": waiting,
            "Heartbeat": leases,
            "EndExecution": leases,
        }
        self._methods: dict[str, tuple[str, bool, Any]] = {}
        for method in SERVICE.methods:
            call = self._handler(method.name, lanes.get(method.name, ordinary))
            self._methods[f"/{SERVICE.full_name}/{method.name}"] = (
                method.name,
                method.GetOptions().idempotency_level != MethodOptions.NO_SIDE_EFFECTS,
                grpc.unary_stream_rpc_method_handler(call)
                if method.server_streaming
                else grpc.unary_unary_rpc_method_handler(call),
            )

    def service(self, handler_call_details: Any) -> Any:
        """gRPC asks this for a call's handler, before it reads the request."""
        method = self._methods.get(handler_call_details.method)
        if method is None:
            return None  # health and reflection, which tell nothing of what the registry holds
        name, writes, handler = method
        header = ""
        for key, value in handler_call_details.invocation_metadata:
            if key == "authorization":
                header = value
        try:
            self._authorize(header, writes=writes)
        except Error as error:
            # As a stream's handler it runs without the request, which is then never read.
            return grpc.stream_stream_rpc_method_handler(partial(self._turn_away, name, error))
        return handler

    async def _turn_away(
        self, name: str, error: Error, requests: AsyncIterator[bytes], context: Context
    ) -> None:
        self._metrics.calls[name].add(self._refuse(name, context, error), 0)

    def _handler(self, name: str, lane: Lane) -> Callable[[bytes, Context], Awaitable[bytes]]:
        request_type = getattr(registry_pb2, f"{name}Request")
        rule = None if name == "Watch" else self._rules[name]
        calls = self._metrics.count(name)

        async def call(data: bytes, context: Context) -> bytes:
            started = perf_counter()
            large = len(data) > _LARGE_BYTES
            size = len(data) if large else 0  # their number bounds the small ones
            code = "CANCELLED"
            calls.running += 1
            try:
                lane.enter(size)
                try:
                    if size > _PARSE_IN_THREAD_BYTES:
                        request = await asyncio.to_thread(parse, request_type, data)
                    else:
                        request = parse(request_type, data)
                    if rule is None:
                        return await self._watch(request, context)
                    answer = serialized(await rule(request, large))
                finally:
                    lane.leave(size)
                code = "OK"
                return answer
            except Exception as error:
                code = self._refuse(name, context, error)
                return b""
            finally:
                calls.running -= 1
                calls.add(code, perf_counter() - started)

        return call

    async def _watch(self, request: registry_pb2.WatchRequest, context: Context) -> bytes:
        """Ends only by an error or by its client's leaving."""
        async for response in self._registry.watch(request):
            try:
                await context.write(response.SerializeToString())
            except grpc.aio.InternalError:  # how gRPC says that the client has gone
                break
        return b""

    def _refuse(self, name: str, context: Context, error: Exception) -> str:
        """Not by `context.abort`, whose exception keeps the request until garbage collection."""
        if not isinstance(error, Error):
            log.error("%s failed", name, exc_info=error)
            error = Error("the server met a fault of its own; its log has the details")
        elif isinstance(error, Unauthenticated | PermissionDenied | Overloaded):
            self._refusals.add(name, context.peer(), error)
        context.set_code(grpc.StatusCode[error.code])
        context.set_details(str(error).encode()[:_MESSAGE_BYTES].decode(errors="ignore"))
        context.set_trailing_metadata(((REASON_TRAILER, error.reason),))
        return error.code
