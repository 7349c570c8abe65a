"""Starts, joins or replaces the server behind the address `local`."""

import os
import re
import socket
import subprocess
from pathlib import Path

import filelock

from snapreg._common.local import LocalPaths
from snapreg._common.version import VERSION
from snapreg._rpc.spawning import spawn
from snapreg.errors import Unavailable

_START_SECONDS = 120
# The fork leaves it nobody's child, so that what kills the job's process tree spares it.
_PROGRAM = """
import os
if os.fork() == 0:
    from snapreg_server.local import main
    main(sys.argv[1])
"""


def ensure_running(paths: LocalPaths) -> None:
    """On return, a server of this version or a later one is listening."""
    if paths.host != socket.gethostname():
        raise Unavailable(
            f"the address `local` of this client is the server on {paths.host!r}, which "
            f"{socket.gethostname()!r} cannot reach. Jobs on several hosts need a shared server: "
            "start one with `snapreg-server serve`."
        )
    try:
        for directory in {paths.directory, Path(paths.socket.path).parent}:
            _make_private(directory)
        if not _is_current(paths):
            with filelock.FileLock(paths.directory / "start.lock", timeout=_START_SECONDS):
                if not _is_current(paths):
                    _start(paths)
    except OSError as error:
        raise Unavailable(f"cannot start the local server in {paths.directory}: {error}") from error


def _make_private(directory: Path) -> None:
    directory.mkdir(0o700, parents=True, exist_ok=True)
    info = directory.lstat()
    if info.st_uid != os.geteuid():
        raise PermissionError(f"{directory} belongs to another user")
    if info.st_mode & 0o077:
        directory.chmod(0o700)


def _is_current(paths: LocalPaths) -> bool:
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(1)
            probe.connect(paths.socket.path)
    except FileNotFoundError, ConnectionRefusedError:
        return False
    except BlockingIOError, TimeoutError:
        pass  # it is there, with a queue
    try:
        return _numbers(paths.version.read_text()) >= _numbers(VERSION)
    except FileNotFoundError:  # it is stopping
        return False


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]


def _start(paths: LocalPaths) -> None:
    paths.version.unlink(missing_ok=True)  # an older server stops, and the new one waits for that
    with open(paths.log, "ab") as log:
        start = log.tell()
        starter = spawn(_PROGRAM, paths.directory, stdout=subprocess.PIPE, stderr=log, cwd="/")
    with starter:
        if starter.stdout and starter.stdout.readline():
            return
    said = paths.log.read_bytes()[start:].decode(errors="replace").strip().rpartition("\n")[2]
    raise Unavailable(f"the local server did not start: {said}. Its log is {paths.log}.")
