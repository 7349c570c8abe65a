"""The HTTP listener. It has a thread and a loop of its own, so no page delays a gRPC call."""

import asyncio
import socket
import ssl
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager

import uvicorn
from starlette.types import ASGIApp

from snapreg._common.addresses import Address
from snapreg_server.errors import SetupError


@asynccontextmanager
async def serving(
    app: ASGIApp, listen: Address, tls: ssl.SSLContext | None
) -> AsyncIterator[Address]:
    """Yields the address in use."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
    )
    config.load()
    config.ssl = tls
    server = _Server(config)
    with _bind(listen) as listener:
        address = listen._replace(port=listener.getsockname()[1])
        thread = threading.Thread(
            target=lambda: asyncio.run(server.serve([listener])), name="snapreg-http", daemon=True
        )
        thread.start()
        try:
            yield address
        finally:
            server.stopping.set_result(None)
            await asyncio.to_thread(thread.join)


class _Server(uvicorn.Server):
    """Stops at once. uvicorn's own way sleeps twice, which each test of a server would pay for."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stopping: Future[None] = Future()

    async def main_loop(self) -> None:
        ticking = asyncio.create_task(super().main_loop())
        await asyncio.wrap_future(self.stopping)
        ticking.cancel()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for listener in self.servers:
            listener.close()
        if pages := self.server_state.tasks:
            await asyncio.wait(pages, timeout=2)
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _bind(listen: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
    try:
        return socket.create_server(listen, family=family, dualstack_ipv6=listen.host == "::")
    except OSError as error:
        raise SetupError(
            f"cannot serve HTTP on {listen}: {error.strerror}. "
            "Stop what uses that port, or choose another --http."
        ) from None
