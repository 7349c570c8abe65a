"""The server behind the address `local`. A client starts it, and it stops by itself."""

import asyncio
import logging
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import filelock
import uvloop

from snapreg._common.local import LocalPaths
from snapreg._common.version import VERSION
from snapreg.errors import Error
from snapreg_server.app import Running, Settings, allow_many_connections, running

IDLE_SECONDS = 600.0

_POLL_SECONDS = 0.2
_PREDECESSOR_SECONDS = 60  # how long a server that is stopping may take


def main(directory: str, idle_seconds: float = IDLE_SECONDS) -> None:
    """Prints a line once it is serving. Its last line on standard error says why it is not."""
    os.umask(0o077)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("snapreg").setLevel(logging.INFO)
    allow_many_connections()
    paths = LocalPaths(Path(directory))
    try:
        with filelock.FileLock(paths.directory / "server.lock", timeout=_PREDECESSOR_SECONDS):
            uvloop.run(_serve(paths, idle_seconds))
    except (Error, OSError) as error:
        sys.exit(str(error))


async def _serve(paths: LocalPaths, idle_seconds: float) -> None:
    def stop() -> None:
        paths.version.unlink(missing_ok=True)

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    # No HTTP port: every user of the machine could reach one.
    async with running(Settings(str(paths.database), paths.socket, http=None)) as server:
        paths.version.write_text(VERSION)
        with suppress(BrokenPipeError):  # the job that started it may have gone
            os.write(sys.stdout.fileno(), b"ready\n")
        seen, last_used = 0, time.monotonic()
        while _is_wanted(paths) and time.monotonic() - last_used < idle_seconds:
            await asyncio.sleep(_POLL_SECONDS)
            if (calls := _calls(server)) != seen or _is_busy(server):
                seen, last_used = calls, time.monotonic()
        stop()


def _is_wanted(paths: LocalPaths) -> bool:
    """Without its socket nobody can reach it, and it would only keep its successor out."""
    return paths.version.exists() and os.path.exists(paths.socket.path)


def _calls(server: Running) -> int:
    """Heartbeats count, so a job that holds anything keeps the server up."""
    return sum(sum(calls.by_code.values()) for calls in server.metrics.calls.values())


def _is_busy(server: Running) -> bool:
    return any(calls.running for calls in server.metrics.calls.values())
