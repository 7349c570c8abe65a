"""Modes and flushes, on file systems that may have neither."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from snapreg._storage.paths import StrPath

# How FUSE mounts of buckets, FAT and SMB decline what they cannot do.
_UNSUPPORTED = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EINVAL}


@contextmanager
def where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def fsync(name: StrPath) -> None:
    """Puts a file or a directory on stable storage."""
    descriptor = os.open(name, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED or not os.path.isdir(name):
            raise
    finally:
        os.close(descriptor)


def sharing_group(root: str) -> int | None:
    """The group that may write to a root, and so is meant to use all that is in it."""
    info = os.stat(root)
    return info.st_gid if info.st_mode & stat.S_IWGRP else None


def set_mode(name: str | int, group: int | None, *, read_only: bool = False) -> None:
    """Lets the owner and the sharing group read a file, or empty a directory. It gives no more."""
    info = os.stat(name)
    mode = before = stat.S_IMODE(info.st_mode)
    rights = 0o7 if stat.S_ISDIR(info.st_mode) else 0o4 | mode >> 6 & 0o1
    mode |= rights << 6
    if group is not None:
        with suppress(OSError):  # this user may not be in that group
            if info.st_gid != group:
                os.chown(name, -1, group)
            mode |= rights << 3
    if read_only:
        mode &= ~0o222
    if mode != before:
        with where_supported():
            os.chmod(name, mode)
