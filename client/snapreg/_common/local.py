"""Where the address `local` keeps its socket and its database."""

import hashlib
import os
import re
import socket
from pathlib import Path
from typing import NamedTuple

from snapreg._common.addresses import UnixSocket

LOCAL = "local"

# A socket's path holds about 100 bytes, and gRPC reads it as part of a URL.
_USABLE_SOCKET = re.compile(r"[\w/.@+-]{1,100}", re.ASCII)


class LocalPaths(NamedTuple):
    directory: Path

    @classmethod
    def of_this_user(cls) -> LocalPaths:
        """Named after the host, since hosts may share a home and must not share a database."""
        import platformdirs

        return cls(platformdirs.user_state_path("snapreg").absolute() / socket.gethostname())

    @property
    def host(self) -> str:
        return self.directory.name

    @property
    def database(self) -> Path:
        return self.directory / "snapreg.db"

    @property
    def log(self) -> Path:
        return self.directory / "server.log"

    @property
    def version(self) -> Path:
        """Holds the running server's version. Removing it asks that server to stop."""
        return self.directory / "server.version"

    @property
    def socket(self) -> UnixSocket:
        path = str(self.directory / "socket")
        if _USABLE_SOCKET.fullmatch(path):
            return UnixSocket(path)
        # Not TMPDIR, which a scheduler sets anew for each job.
        return UnixSocket(
            f"/tmp/snapreg-{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}/socket"
        )
