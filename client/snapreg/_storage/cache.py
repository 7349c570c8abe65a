"""This user's cache on this machine: staged builds, downloads, and what is known of files."""

import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_UNLOCKED_SECONDS = 60  # a staging directory this new may not have been locked yet


def cache_directory(*names: str) -> Path:
    """Made if need be. It is closed to other users, since it holds what needed credentials."""
    from platformdirs import user_cache_dir

    given = os.environ.get("SNAPREG_CACHE_DIR", "").strip()
    place = os.path.abspath(os.path.expanduser(given or user_cache_dir("snapreg")))
    if os.path.isdir(whole := os.path.join(place, *names)):
        return Path(whole)
    top = Path(place)
    top.parent.mkdir(parents=True, exist_ok=True)
    for depth in range(len(names) + 1):
        top.joinpath(*names[:depth]).mkdir(0o700, exist_ok=True)
    return top.joinpath(*names)


@contextmanager
def staging() -> Iterator[str]:
    """A new, empty directory. Those that killed jobs left behind are removed first."""
    # By host, since a lock in a shared home may not be seen by other hosts.
    area = cache_directory("staging", socket.gethostname())
    for other in area.iterdir():
        with suppress(OSError):
            if time.time() - other.stat().st_mtime > _UNLOCKED_SECONDS:
                with open(other / "lock", "ab") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove(other)
    own, owner = area / os.urandom(8).hex(), os.getpid()
    (own / "data").mkdir(parents=True)
    try:
        with open(own / "lock", "ab") as lock:
            with suppress(OSError):  # where locks fail, so does the one above
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield str(own / "data")
    finally:
        if os.getpid() == owner:
            _remove(own)


def _remove(directory: Path) -> None:
    import shutil  # with the compression modules that it loads, slow to import

    shutil.rmtree(directory, ignore_errors=True)
