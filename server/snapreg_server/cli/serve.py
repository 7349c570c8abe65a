"""`snapreg-server serve`."""

import asyncio
import signal
from typing import Any

import click
import uvloop

from snapreg.addresses import DEFAULT_ADDRESS, Address
from snapreg_server.app import Settings, running
from snapreg_server.cli.options import database, option


@click.command()
@database
@option(
    "--listen",
    default=DEFAULT_ADDRESS,
    type=Address.parse,
    metavar="HOST:PORT",
    help="Where to serve gRPC. Port 0 picks a free one.",
)
@option(
    "--http",
    default="127.0.0.1:7071",
    type=Address.parse,
    metavar="HOST:PORT",
    help="Where to serve the dashboard, /metrics and /healthz.",
)
def serve(**settings: Any) -> None:
    """Serve the registry until SIGTERM or Ctrl-C."""
    uvloop.run(_serve(Settings(**settings)))


async def _serve(settings: Settings) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with running(settings) as server:
        dialect = server.registry.database.dialect
        click.echo(
            f"snapreg is serving on {server.address}, "
            f"dashboard http://{server.http_address}/, database {dialect}"
        )
        await stop.wait()


COMMANDS = [serve]
