"""Finds input files: those that a caller names, and those that values mention."""

import glob
import os
import pathlib
import stat
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from snapreg._keys.contents import Signature, outwait
from snapreg._storage.cache import cache_directory
from snapreg._storage.paths import StrPath, absolute, is_remote, local_path, unchained
from snapreg._storage.roots import MARKER
from snapreg._storage.sealed import Held, holding
from snapreg._storage.versions import versions
from snapreg.errors import InvalidArgument, Unhashable

Sources = StrPath | Iterable[StrPath]

URL_EVENT = "snapreg.url"  # tells a build that asks for another dataset of that one's source
LISTED = "listed"  # the state of a directory, which counts only by what is in it
DATABASES = (".db", ".sqlite", ".sqlite3", ".duckdb")


class Content(pathlib.PosixPath):
    """A path that counts in a key by what it holds, and not by where it lies."""


def content(path: StrPath) -> pathlib.Path:
    """`path`, marked so that a key leaves out where it lies.

    Use it for a file or directory that machines keep in different places.
    Raises `InvalidArgument` for a URL, which counts by its version tags and not by its bytes.
    """
    if is_remote(os.fspath(path)):
        raise InvalidArgument("content() takes a local path. Pass a URL as it is.")
    return Content(local_path(os.fspath(path)))


class Found(NamedTuple):
    name: str  # as it counts in the key
    location: str  # an absolute path, or a URL
    state: Signature | str  # a file that is yet to be read, or a text that stands for its contents
    held: Held | None = None


class Source(Protocol):
    """Files that a dataset is made from."""

    def scan(self) -> Iterable[Found]:
        """The files as they are now."""


def named_sources(sources: Sources) -> list[Source]:
    """The sources that a caller named, in the caller's order."""
    if isinstance(sources, str | bytes | os.PathLike):
        sources = [sources]
    try:
        named = [(os.fsdecode(source), isinstance(source, Content)) for source in sources]
    except TypeError as error:
        raise Unhashable(f"sources= takes paths, glob patterns and URLs: {error}.") from None
    if isinstance(sources, set | frozenset):
        named.sort()
    if any(not name for name, _ in named):
        raise Unhashable("sources= holds an empty path.")
    return [_Named(unchained(name), os.getcwd(), anywhere) for name, anywhere in named]


def locate(path: str, working_directory: str) -> str:
    joined = path if path.startswith("/") else f"{working_directory}/{path}"
    if not (path.startswith("~") or joined.endswith("/") or "//" in joined or "/." in joined):
        return joined  # most paths need no more, and a job may list a million
    return absolute(os.path.join(working_directory, os.path.expanduser(local_path(path))))


def name_within(held: Held) -> str:
    """What a path in a snapshot counts as, wherever the root lies."""
    return f"snapshot {held.content_digest}{held.inside}"


def is_ignored(location: str, ignore: Collection[str]) -> bool:
    return any(f"{location}/".startswith(f"{path}/") for path in ignore)


def scan_path(name: str, location: str, ignore: Collection[str] | None = None) -> Iterator[Found]:
    """A file, or all that is under a directory, through links. Nothing if it is not there.

    With `ignore`, the path was only mentioned. Then these paths are left out, and so is what cannot
    be data: pipes, `.git` and virtual environments.
    """
    held = holding(location)
    if held and held.content_digest:
        yield Found(name_within(held), location, held.content_digest, held)
        return
    strict = ignore is None
    pending = [(name, location, frozenset[tuple[int, int]]())]
    while pending:
        name, location, above = pending.pop()
        if ignore and is_ignored(location, ignore):
            continue
        try:
            info = os.stat(location)
        except FileNotFoundError, NotADirectoryError:
            continue
        if stat.S_ISREG(info.st_mode):
            yield Found(name, location, Signature.of(info), held)
            if not above and location.endswith(DATABASES) and (log := write_ahead_log(location)):
                pending.append((f"{name} log", log, above))
        elif not stat.S_ISDIR(info.st_mode):
            if strict:
                raise Unhashable(
                    f"The input {location!r} is a pipe, socket or device. Copy it to a file."
                )
        elif (identity := (info.st_dev, info.st_ino)) not in above:
            names, within = os.listdir(location), above | {identity}
            if MARKER in names or (not strict and "pyvenv.cfg" in names):
                continue
            if "contents" in names and _is_cache(location):  # making a key writes there
                continue
            # An empty one may stand for a class with no examples.
            yield Found(name, location, "empty directory" if above and not names else LISTED)
            for each in names:
                if each != "__pycache__" and (strict or each != ".git"):
                    inner = f"{location}/{each}"  # one string for both, where they are equal
                    pending.append((inner if name == location else f"{name}/{each}", inner, within))


def write_ahead_log(database: str) -> str | None:
    """Where SQLite or DuckDB holds commits that are not yet in the database's own file."""
    for ending in ("-wal", ".wal"):
        with suppress(OSError):
            if os.path.getsize(log := os.path.realpath(database) + ending):
                return log
    return None


def _is_cache(location: str) -> bool:
    try:
        return cache_directory().samefile(location)
    except OSError:
        return False


def scan_pattern(
    pattern: str, working_directory: str, ignore: Collection[str] | None = None
) -> Iterator[Found]:
    expanded = os.path.expanduser(local_path(pattern))
    for match in glob.glob(expanded, root_dir=working_directory, recursive=True):
        yield from scan_path(match.rstrip("/"), locate(match, working_directory), ignore)


def scan_url(url: str) -> Iterator[Found]:
    if (held := holding(url)) and held.content_digest:
        return iter([Found(name_within(held), url, held.content_digest, held)])
    sys.audit(URL_EVENT, url)
    found = versions(url)
    outwait(version.mtime for version in found.values())
    return (Found(name, name, version.tag) for name, version in found.items())


@dataclass(frozen=True)
class _Named:
    """A file, directory, glob pattern or URL that has to exist."""

    name: str
    working_directory: str
    anywhere: bool  # it came from `content()`, so its name does not count

    def scan(self) -> Iterable[Found]:
        if is_remote(self.name):
            found, location = list(scan_url(self.name)), self.name
        else:
            location = locate(self.name, self.working_directory)
            if os.path.exists(location):  # even if it looks like a pattern
                name = "" if self.anywhere else os.path.normpath(local_path(self.name))
                return scan_path(name, location)
            found = list(scan_pattern(self.name, self.working_directory))
        if not found:
            raise Unhashable(f"The source {location!r} does not exist or matches no file.")
        return found


class Mention(NamedTuple):
    path: str
    where: str  # the way to it, for errors


@dataclass(frozen=True)
class Mentioned:
    """Paths, patterns and URLs among a function's values, by the name under which each counts."""

    paths: dict[str, Mention]
    working_directory: str
    ignore: Collection[str]
    vouched: bool

    def scan(self) -> Iterator[Found]:
        for name, (path, where) in self.paths.items():
            try:
                yield from self._scan(name, path)
            except (OSError, Unhashable) as error:
                if not self.vouched:
                    raise Unhashable(
                        f"{where} names files that cannot be examined: {error}. If they do not "
                        "decide the data, put the variable in ignore=. If they do, "
                        "pass version= with a value that you change whenever they change."
                    ) from error

    def _scan(self, name: str, path: str) -> Iterator[Found]:
        if is_remote(path):
            return iter(()) if is_ignored(path, self.ignore) else scan_url(path)
        location = locate(path, self.working_directory)
        if glob.has_magic(path) and not os.path.exists(location):
            return scan_pattern(path, self.working_directory, self.ignore)
        return scan_path(name, location, self.ignore)
