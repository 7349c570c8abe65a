"""The gRPC server, with health and reflection beside the registry."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from snapreg import limits
from snapreg.addresses import Address
from snapreg_server.errors import SetupError
from snapreg_server.registry.core import Registry
from snapreg_server.rpc.service import SERVICE, service

_GRACE_SECONDS = 10
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server would silently take half the calls
    ("grpc.max_receive_message_length", limits.REQUEST_BYTES),
    ("grpc.enable_channelz", 0),
    # Clients ping every 20 s during a call, which gRPC would otherwise punish as abuse.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.keepalive_time_ms", 60_000),
]


@asynccontextmanager
async def serving(registry: Registry, listen: Address) -> AsyncIterator[Address]:
    """Yields the address in use. On leaving, calls in progress get time to finish."""
    server = grpc.aio.server(handlers=[service(registry)], options=_OPTIONS)
    status = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    reflection.enable_server_reflection(
        [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    try:
        port = server.add_insecure_port(str(listen))
    except RuntimeError:
        raise SetupError(
            f"cannot listen on {listen}: the port is in use, or the address is not this "
            "machine's. Stop the other server, or choose another --listen."
        ) from None
    reporter = asyncio.create_task(_report_health(registry, status))
    await server.start()
    try:
        yield listen._replace(port=port)
    finally:
        reporter.cancel()
        await status.enter_graceful_shutdown()
        registry.drain()
        await server.stop(_GRACE_SECONDS)


async def _report_health(registry: Registry, status: health.aio.HealthServicer) -> None:
    states = health_pb2.HealthCheckResponse
    while True:
        healthy = registry.healthy
        for name in ("", SERVICE.full_name):
            await status.set(name, states.SERVING if healthy else states.NOT_SERVING)
        while registry.healthy == healthy:
            await asyncio.sleep(0.25)
