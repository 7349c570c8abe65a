"""Names of files: paths on this machine, and URLs."""

import os
import re
from collections.abc import Iterator

StrPath = str | os.PathLike[str]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_LINKS = re.compile(r"^(\w+(://(?!\S*\[[0-9a-f:]+])[^:]*)?::)+")  # not the `::` of an IPv6 address


def is_remote(name: str) -> bool:
    return bool(_URL.match(local_path(name)))


def unchained(name: str) -> str:
    """Where the bytes of a chain of fsspec URLs lie: the `b.zip` of `zip://a::b.zip`."""
    return _LINKS.sub("", name) if "::" in name and "://" in name else name


def local_path(name: str) -> str:
    return name.removeprefix("file://")


def absolute(path: str) -> str:
    """Like `os.path.abspath`, but right when `..` follows a symbolic link."""
    head, parent, tail = f"/{path}/".rpartition("/../")
    if parent:
        path = os.path.join(os.path.realpath(f"{head}/.."[1:]), tail.lstrip("/"))
    return os.path.abspath(path)


def walk(path: str) -> Iterator[str]:
    """The files under a directory, through links, or else the path itself."""
    if not os.path.isdir(path):
        yield path
        return
    pending = [(path, frozenset[str]())]
    while pending:
        directory, above = pending.pop()
        real = os.path.realpath(directory)
        if real in above:
            continue
        with os.scandir(directory) as entries:
            for entry in entries:
                if entry.is_dir():
                    pending.append((entry.path, above | {real}))
                else:
                    yield entry.path
