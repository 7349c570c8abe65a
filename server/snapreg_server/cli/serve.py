"""`snapreg-server serve`."""

import asyncio
import gc
import signal
from pathlib import Path
from typing import Any

import click
import uvloop

from snapreg._common.addresses import DEFAULT_ADDRESS, Address
from snapreg_server import admission
from snapreg_server.app import Settings, allow_many_connections, running
from snapreg_server.cli.options import database, option

# Unchecked, since click's errors quote the value, and a secret may have been put in its place.
_FILE = {"type": Path, "metavar": "FILE"}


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
@option("--tls-cert", **_FILE, help="The server's certificate chain, for both ports.")
@option("--tls-key", **_FILE, help="Its private key.")
@option("--tls-client-ca", **_FILE, help="Admit only clients with a certificate from this CA.")
@option("--token-file", **_FILE, help="Lines of `read TOKEN` or `write TOKEN`.")
@option("--insecure", is_flag=True, help="Listen beyond loopback without TLS or authentication.")
@option(
    "--max-calls",
    default=admission.MAX_CALLS,
    type=click.IntRange(1),
    help="Refuse ordinary calls while this many are in hand.",
)
@option(
    "--max-waiting",
    default=admission.MAX_WAITING,
    type=click.IntRange(1),
    help="The same for claims and watches.",
)
def serve(**settings: Any) -> None:
    """Serve the registry until SIGTERM or Ctrl-C."""
    allow_many_connections()
    uvloop.run(_serve(Settings(**settings)))


async def _serve(settings: Settings) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with running(settings) as server:
        gc.freeze()  # or each full collection walks every imported module, for tens of milliseconds
        dialect = server.registry.database.dialect
        scheme = "https" if settings.tls_cert else "http"
        click.echo(
            f"snapreg is serving on {server.address}, "
            f"dashboard {scheme}://{server.http_address}/, database {dialect}"
        )
        await stop.wait()
