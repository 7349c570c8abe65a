"""Puts a server together, and takes it down in order."""

import logging
import resource
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from snapreg._common.addresses import Address, Endpoint
from snapreg._common.credentials import Certificates
from snapreg_server import admission
from snapreg_server.errors import SetupError
from snapreg_server.metrics import Metrics
from snapreg_server.registry.core import Registry
from snapreg_server.rpc import server as rpc
from snapreg_server.rpc.service import Service
from snapreg_server.security import Security
from snapreg_server.store import schema
from snapreg_server.store.dialects import dialect_for
from snapreg_server.store.session import Clock
from snapreg_server.web import server as web
from snapreg_server.web.site import Site

log = logging.getLogger("snapreg.server")


@dataclass(frozen=True)
class Settings:
    """The flags of `serve`."""

    database: str = field(repr=False)  # it may hold a password
    listen: Endpoint
    http: Address | None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    token_file: Path | None = None
    insecure: bool = False
    max_calls: int = admission.MAX_CALLS
    max_waiting: int = admission.MAX_WAITING

    def security(self) -> Security:
        """Refuses settings that would leave a port open to the network."""
        certificates = Certificates(self.tls_client_ca, self.tls_cert, self.tls_key)
        security = Security(certificates, self.token_file)
        for listen in filter(None, [self.listen, self.http]):
            if security.protects(listen):
                continue
            if not self.insecure:
                raise SetupError(
                    f"{listen} is beyond loopback, so it needs TLS (--tls-cert and --tls-key) and "
                    "authentication (--token-file or --tls-client-ca). `snapreg-server "
                    "credentials` makes the files. On a network that you trust, pass --insecure."
                )
            log.warning("--insecure: %s is open to the network (security: %s)", listen, security)
        return security


@dataclass(frozen=True)
class Running:
    address: Endpoint
    http_address: Address | None
    registry: Registry
    metrics: Metrics


def allow_many_connections() -> None:
    """Each job holds one, and the usual soft limit is 1,024 files."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS may refuse its own "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@asynccontextmanager
async def running(settings: Settings, clock: Clock | None = None) -> AsyncIterator[Running]:
    security = settings.security()
    dialect = dialect_for(settings.database)
    async with AsyncExitStack() as stack:
        stack.enter_context(dialect.reserve())
        schema.upgrade(dialect)
        registry = Registry(dialect, clock or Clock())
        stack.push_async_callback(registry.close)
        metrics = Metrics(registry)
        service = Service(
            registry,
            security,
            metrics,
            max_calls=settings.max_calls,
            max_waiting=settings.max_waiting,
        )
        address = await stack.enter_async_context(
            rpc.serving(registry, service, settings.listen, security.certificates)
        )
        http = None
        if settings.http:
            site = Site(registry, security, metrics, settings.http, address)
            http = await stack.enter_async_context(web.serving(site, settings.http, security.tls))
        # Last: starting extends every lease, which a server that keeps failing here must not do.
        await registry.start()
        log.info("started: gRPC %s, HTTP %s, security: %s", address, http, security)
        stack.callback(log.info, "stopping")
        yield Running(address, http, registry, metrics)
    log.info("stopped")
