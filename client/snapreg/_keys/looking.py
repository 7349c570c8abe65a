"""Looks at the present state of something that a build read."""

import glob
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from snapreg._keys.anatomy import resolve
from snapreg._keys.contents import Signature, digest_files
from snapreg._keys.digests import digest_json
from snapreg._keys.sources import write_ahead_log
from snapreg._keys.walk import Walk
from snapreg._storage.roots import MARKER
from snapreg._storage.versions import object_version, object_versions


def names_in(location: str) -> list[str] | None:
    try:
        return sorted(name for name in os.listdir(location) if name != "__pycache__")
    except FileNotFoundError, NotADirectoryError, PermissionError:
        return None


def matches_of(pattern: str) -> list[str]:
    tops = pattern.removesuffix("/**")
    found = glob.glob(tops, recursive=True, include_hidden=True)  # as pathlib does
    if tops != pattern:
        found = [path for top in found for path in _tree(top)]
    return sorted(path for path in found if "__pycache__" not in path)


def _tree(top: str) -> Iterator[str]:
    """Unlike glob's `**`, it is not caught in a loop of links, and leaves out snapshot roots."""
    seen = set()
    if not os.path.isdir(top):
        yield top
    for directory, directories, files in os.walk(top, followlinks=True):
        if MARKER in directories:
            directories.clear()
        elif (real := os.path.realpath(directory)) in seen:
            directories.clear()
            yield directory
        else:
            seen.add(real)
            directories.sort()
            yield from (os.path.join(directory, name) for name in ("", *files))


def signature_of(location: str) -> Signature | None:
    """None unless it is a regular file."""
    try:
        info = os.stat(location)
    except OSError:
        return None
    return Signature.of(info) if stat.S_ISREG(info.st_mode) else None


def _presence(location: str) -> str | None:
    return "directory" if os.path.isdir(location) else "file" if os.path.exists(location) else None


def _size(location: str) -> str | None:
    return str(found.size) if (found := signature_of(location)) else _presence(location)


def _target(location: str) -> str | None:
    try:
        return os.readlink(location)
    except OSError:
        return None


def _commits(database: str) -> str | None:
    if (log := write_ahead_log(database)) and (found := signature_of(log)):
        return digest_files({log: found}, None)[log]
    return None


def variable(name: str, environment: Mapping[str, str] = os.environ) -> str | None:
    return digest_json([name, environment[name]]) if name in environment else None


def _code(name: str) -> str | None:
    """The digest of the user's `module:attribute`, with all the code and values that it reaches."""
    if (found := resolve(name)) is None:
        return None
    walk = Walk(vouched=True)
    return digest_json([walk.spell(found, name), sorted(walk.finish().items())])


# By the kind of read. Each gives None for what is not there.
LOOKS: dict[str, Callable[[str], Any]] = {
    "file": signature_of,
    "possible file": signature_of,  # native code or another program was given its name
    "listing": names_in,
    "pattern": matches_of,
    "path": _presence,
    "size": _size,
    "link": _target,
    "commits": _commits,
    "object": object_version,
    "objects": object_versions,
    "environment": variable,
    "code": _code,
}
NOT_PATHS = ("environment", "code")
URLS = ("object", "objects", "made object")
NOT_LOCAL = (*NOT_PATHS, *URLS)  # so their names are never made absolute
