"""The one path that every call takes: parse, validate, run, and translate errors."""

import asyncio
import logging
from collections.abc import AsyncIterator
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError, Message

from snapreg.errors import REASON_TRAILER, Error, InvalidArgument
from snapreg.v1 import registry_pb2
from snapreg_server.registry.core import Registry
from snapreg_server.registry.retries import serialized
from snapreg_server.rpc.methods import Handler, handlers
from snapreg_server.rpc.validation import validate

log = logging.getLogger("snapreg.server")

SERVICE = registry_pb2.DESCRIPTOR.services_by_name["RegistryService"]

_LARGE_BYTES = 4096
# An error travels percent-encoded in a trailer, and clients refuse trailers past 8 kB.
_MESSAGE_BYTES = 2000

Context = grpc.aio.ServicerContext[bytes, bytes]


def service(registry: Registry) -> grpc.GenericRpcHandler:
    """The handlers take and give bytes, so that stored answers go out without being parsed."""
    methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        name: _unary(getattr(registry_pb2, f"{name}Request"), handler)
        for name, handler in handlers(registry).items()
    }
    methods["Watch"] = _watch(registry)
    return grpc.method_handlers_generic_handler(SERVICE.full_name, methods)


def _unary(request_type: type[Message], handler: Handler) -> "grpc.RpcMethodHandler[Any, Any]":
    async def call(data: bytes, context: Context) -> bytes:
        try:
            if large := len(data) > _LARGE_BYTES:
                request = await asyncio.to_thread(_parse, request_type, data)
            else:
                request = _parse(request_type, data)
            return serialized(await handler(request, large))
        except Exception as error:
            await _refuse(context, error)

    return grpc.unary_unary_rpc_method_handler(call)


def _watch(registry: Registry) -> "grpc.RpcMethodHandler[Any, Any]":
    async def call(data: bytes, context: Context) -> AsyncIterator[bytes]:
        try:
            async for response in registry.watch(_parse(registry_pb2.WatchRequest, data)):
                yield response.SerializeToString()
        except Exception as error:
            await _refuse(context, error)

    return grpc.unary_stream_rpc_method_handler(call)


def _parse(request_type: type[Message], data: bytes) -> Any:
    try:
        request = request_type.FromString(data)
    except DecodeError:
        raise InvalidArgument(f"the request is not a {request_type.__name__}") from None
    validate(request)
    return request


async def _refuse(context: Context, error: Exception) -> NoReturn:
    if not isinstance(error, Error):
        log.error("a call failed", exc_info=error)
        error = Error("the server met a fault of its own; its log has the details")
    message = str(error).encode()[:_MESSAGE_BYTES].decode(errors="ignore")
    await context.abort(grpc.StatusCode[error.code], message, ((REASON_TRAILER, error.reason),))
