"""The ways in: a unary call, a watch, and the Exchange stream. Each authorises, then dispatches."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import grpc

from snapreg._common.headers import PROCESS_HEADER
from snapreg.errors import REASON_TRAILER, Error, InvalidArgument, Unavailable
from snapreg.v1 import registry_pb2 as rpc
from snapreg_server.metrics import Metrics
from snapreg_server.registry.core import Registry
from snapreg_server.rpc.dispatch import SERVICE, Context, Dispatcher, Method, header
from snapreg_server.rpc.fairness import Fairness
from snapreg_server.rpc.outbox import Outbox, Share
from snapreg_server.rpc.wire import unwrap
from snapreg_server.security import Security
from snapreg_server.store.snapshots import frame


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
        self._dispatcher = Dispatcher(
            registry, metrics, max_calls=max_calls, max_waiting=max_waiting
        )
        self._outbox = Outbox()
        self._fairness = Fairness()
        self._draining = False
        self._idle_streams: set[asyncio.Task[Any] | None] = set()
        self._handlers: dict[str, tuple[Method, Any]] = {}
        for name, method in self._dispatcher.methods.items():
            handler: Any = grpc.unary_unary_rpc_method_handler(partial(self._unary, method))
            if name == "Watch":
                handler = grpc.unary_stream_rpc_method_handler(partial(self._watch, method))
            elif name == "Exchange":
                # Any role may open it. Each call on it is authorised by itself.
                method = method._replace(writes=False)
                handler = grpc.stream_stream_rpc_method_handler(partial(self._exchange, method))
            self._handlers[f"/{SERVICE.full_name}/{name}"] = method, handler

    def drain(self) -> None:
        """Ends waits, watches and idle streams, so that their clients go elsewhere."""
        self._draining = True
        self._registry.drain()
        for task in filter(None, self._idle_streams):
            task.cancel()

    def service(self, handler_call_details: Any) -> Any:
        """gRPC asks this for a call's handler, before it reads the request."""
        self._fairness.has_arrivals = True
        found = self._handlers.get(handler_call_details.method)
        if found is None:
            return None  # health and reflection, which tell nothing of what the registry holds
        method, handler = found
        authorization = dict(handler_call_details.invocation_metadata).get("authorization", "")
        try:
            self._authorize(authorization, writes=method.writes)
        except Error as error:
            # As a stream's handler it runs without the request, which is then never read.
            return grpc.stream_stream_rpc_method_handler(partial(self._turn_away, method, error))
        return handler

    async def _turn_away(
        self, method: Method, error: Error, requests: AsyncIterator[bytes], context: Context
    ) -> None:
        _fail(context, self._dispatcher.turn_away(method, error, context))

    async def _unary(self, method: Method, data: bytes, context: Context) -> bytes:
        share = Share(self._outbox, context.peer)
        try:
            answer = await self._dispatcher.call(method, method.rule, data, share, context)
        finally:
            if share.size:
                context.add_done_callback(lambda _: share.release())  # type: ignore[arg-type]
        if isinstance(answer, Error):
            _fail(context, answer)
            return b""
        return answer

    async def _watch(self, method: Method, data: bytes, context: Context) -> None:
        async def stream(request: rpc.WatchRequest, large: bool) -> bytes:
            """Ends only by an error or by its client's leaving."""
            async for response in self._registry.watch(request):
                if not await _send(context, response):
                    break
            return b""

        answer = await self._dispatcher.call(
            method, stream, data, Share(self._outbox, context.peer), context
        )
        if isinstance(answer, Error):
            _fail(context, answer)

    async def _exchange(
        self, exchange: Method, requests: AsyncIterator[bytes], context: Context
    ) -> None:
        """Thousands may be idle at once, so an idle one keeps nothing that it can do without."""
        authorization, process = header(context, "authorization"), header(context, PROCESS_HEADER)
        task = asyncio.current_task()
        self._registry.presence.opened(process)
        try:
            while not self._draining:
                self._idle_streams.add(task)
                try:
                    data = await context.read()
                except asyncio.CancelledError:
                    if not self._draining:
                        raise
                    break
                finally:
                    self._idle_streams.remove(task)
                if not isinstance(data, bytes):  # the client has finished
                    return
                if not await self._reply(exchange, data, authorization, context):
                    return
                del data
        finally:
            self._registry.presence.closed(process)
        _fail(context, Unavailable("the server is shutting down; open another stream"))

    async def _reply(
        self, method: Method, data: bytes, authorization: str, context: Context
    ) -> bool:
        """Answers one call on a stream. False if its client has gone."""
        if stop := self._fairness.stop_due():
            await stop
        try:
            name, data = unwrap(data)
            if (known := self._dispatcher.methods.get(name)) is None or known.rule is None:
                raise InvalidArgument("method: must name a unary call of this service")
            method = known
            self._authorize(authorization, writes=method.writes)
        except Error as error:
            refusal = self._dispatcher.turn_away(method, error, context)
            return await _send(context, _wrapped(refusal))
        share = Share(self._outbox, context.peer)
        try:
            answer = _wrapped(
                await self._dispatcher.call(method, method.rule, data, share, context)
            )
            return await _send(context, answer)
        finally:
            if share.size:
                share.release()


def _wrapped(answer: bytes | Error) -> bytes:
    """An ExchangeResponse."""
    if isinstance(answer, bytes):
        return frame(rpc.ExchangeResponse.RESPONSE_FIELD_NUMBER, len(answer)) + answer
    refusal = rpc.ExchangeResponse(code=answer.code, reason=answer.reason, message=str(answer))
    return refusal.SerializeToString()


async def _send(context: Context, response: bytes) -> bool:
    try:
        await context.write(response)
    except grpc.aio.InternalError:  # how gRPC says that the client has gone
        return False
    return True


def _fail(context: Context, error: Error) -> None:
    """Not by `context.abort`, whose exception keeps the request until garbage collection."""
    context.set_code(grpc.StatusCode[error.code])
    context.set_details(str(error))
    context.set_trailing_metadata(((REASON_TRAILER, error.reason),))
