"""Puts a server together, and takes it down in order."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from snapreg.addresses import Address
from snapreg_server.errors import SetupError
from snapreg_server.registry.core import Registry
from snapreg_server.rpc.server import serving
from snapreg_server.store import schema
from snapreg_server.store.dialects import dialect_for
from snapreg_server.store.session import Clock
from snapreg_server.web import server as web
from snapreg_server.web.site import site


@dataclass(frozen=True)
class Settings:
    database: str = field(repr=False)  # it may hold a password
    listen: Address
    http: Address


@dataclass(frozen=True)
class Running:
    address: Address
    http_address: Address
    registry: Registry


@asynccontextmanager
async def running(settings: Settings, clock: Clock | None = None) -> AsyncIterator[Running]:
    for listen in (settings.listen, settings.http):
        if not listen.is_loopback:
            raise SetupError(f"{listen} is beyond loopback, and the server has no security")
    dialect = dialect_for(settings.database)
    async with AsyncExitStack() as stack:
        stack.enter_context(dialect.reserve())
        schema.upgrade(dialect)
        registry = Registry(dialect, clock or Clock())
        stack.push_async_callback(registry.close)
        await registry.start()
        address = await stack.enter_async_context(serving(registry, settings.listen))
        pages = site(registry, settings.http)
        http_address = await stack.enter_async_context(web.serving(pages, settings.http))
        yield Running(address, http_address, registry)
