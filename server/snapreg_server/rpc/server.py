"""The gRPC server, with health and reflection beside the registry."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from snapreg._common import limits
from snapreg._common.addresses import Address, Endpoint
from snapreg._common.credentials import Certificates
from snapreg_server.errors import SetupError
from snapreg_server.registry.core import Registry
from snapreg_server.rpc.dispatch import SERVICE
from snapreg_server.rpc.service import Service

_GRACE_SECONDS = 10
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server would silently take half the calls
    ("grpc.max_receive_message_length", limits.REQUEST_BYTES),
    ("grpc.enable_channelz", 0),
    # Clients ping every 20 s during a call, which gRPC would otherwise punish as abuse.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
    # An open stream keeps its process's lease, so a paused process must soon lose it. An idle
    # client on an older gRPC looks for pings only every five seconds.
    ("grpc.keepalive_time_ms", 2_000),
    ("grpc.keepalive_timeout_ms", 7_000),
    ("grpc.http2.ping_timeout_ms", 7_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Calls that the loop has not yet seen queue inside gRPC, which sheds them blindly, heartbeats
    # too, from 1,000 on. This many take a few seconds to get through.
    ("grpc.server.max_pending_requests", 10_000),
    ("grpc.server.max_pending_requests_hard_limit", 20_000),
]


@asynccontextmanager
async def serving(
    registry: Registry, service: Service, listen: Endpoint, certificates: Certificates
) -> AsyncIterator[Endpoint]:
    """Yields the address in use. On leaving, calls in progress get time to finish."""
    server = grpc.aio.server(handlers=[service], options=_OPTIONS)
    status = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    reflection.enable_server_reflection(
        [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    try:
        port = _bind(server, listen, certificates)
    except RuntimeError:
        raise SetupError(
            f"cannot listen on {listen}: the port is in use, or the address is not this "
            "machine's. Stop the other server, or choose another --listen."
        ) from None
    reporter = asyncio.create_task(_report_health(registry, status))
    await server.start()
    try:
        yield listen._replace(port=port) if isinstance(listen, Address) else listen
    finally:
        reporter.cancel()
        await status.enter_graceful_shutdown()
        service.drain()
        await server.stop(_GRACE_SECONDS)


def _bind(server: grpc.aio.Server, listen: Endpoint, certificates: Certificates) -> int:
    ca, cert, key = certificates.read()
    if cert is None or key is None:
        return server.add_insecure_port(str(listen))
    tls = grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=ca is not None)
    return server.add_secure_port(str(listen), tls)


async def _report_health(registry: Registry, status: health.aio.HealthServicer) -> None:
    states = health_pb2.HealthCheckResponse
    while True:
        healthy = registry.healthy
        for name in ("", SERVICE.full_name):
            await status.set(name, states.SERVING if healthy else states.NOT_SERVING)
        while registry.healthy == healthy:
            await asyncio.sleep(0.25)
