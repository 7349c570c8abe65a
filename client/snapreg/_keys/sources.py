"""The identity of input files: their paths, sizes and times, and the contents of small ones."""

import datetime
import functools
import glob
import heapq
import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import xxhash

from snapreg._storage.paths import StrPath, absolute, is_remote, local_path, walk
from snapreg.errors import Unhashable

Sources = StrPath | Iterable[StrPath]
# For each file's full name, a text that changes when the file does.
Stamps = dict[str, str]

ABSENT = "absent"
# What fsspec's file systems call the time or version of a file. S3's time has whole seconds only.
_VERSION_FIELDS = (
    *("mtime", "LastModified", "last_modified", "Last-Modified", "updated", "modify"),
    *("ETag", "etag", "generation", "blob_id"),
)
# How much of its input a scan reads, so that its cost does not grow with the dataset.
_READ_FILES = 256
_READ_BYTES = 16 * 2**20


class Source(Protocol):
    """Files that a dataset is made from."""

    def scan(self) -> Stamps:
        """The files as they are now."""


def named_sources(sources: Sources) -> list[Source]:
    """The sources that a caller named, in the caller's order."""
    if isinstance(sources, str | bytes | os.PathLike):
        sources = [sources]
    try:
        names = [os.fsdecode(source) for source in sources]
    except TypeError as error:
        raise Unhashable(f"sources= takes paths, glob patterns and URLs: {error}.") from None
    if isinstance(sources, set | frozenset):
        names.sort()
    if "" in names:
        raise Unhashable("sources= holds an empty path.")
    here = os.getcwd()
    return [
        _Remote(name) if is_remote(name) else _Local(os.path.expanduser(local_path(name)), here)
        for name in names
    ]


def stamp_files(paths: Iterable[str]) -> Stamps:
    """Stamp local files. One that is not there is stamped too, so that its arrival shows."""
    real_directory = functools.cache(os.path.realpath)
    stamps, sizes, times = {}, {}, set()
    for path in map(absolute, paths):
        try:
            info = os.lstat(path)
            if stat.S_ISLNK(info.st_mode):
                info, place = os.stat(path), os.path.realpath(path)
            else:
                place = real_directory(os.path.dirname(path))
        except (FileNotFoundError, NotADirectoryError):
            stamps[path] = ABSENT
            continue
        if stat.S_ISREG(info.st_mode):
            # With the real place, turning a link such as `latest` to another copy is a change.
            stamps[path] = f"{info.st_size} {info.st_mtime_ns} {place}"
            sizes[path] = info.st_size
            times.add(info.st_mtime_ns)
        elif stat.S_ISDIR(info.st_mode):
            stamps[path] = "directory"
        else:
            raise Unhashable(f"The input {path!r} is a pipe, socket or device. Copy it to a file.")
    outwait(times)
    # Archives and build tools can give every version of a file the same time.
    for path in _smallest(sizes):
        with suppress(PermissionError, FileNotFoundError):  # then the job cannot read it either
            stamps[path] += f" {xxhash.xxh3_128_hexdigest(Path(path).read_bytes())}"
    return stamps


def outwait(times: Iterable[int]) -> None:
    """Waits until a write would give a file another modification time than these, in ns.

    The clock of a file system moves in ticks: 16 ms at most, or 2 s where times are whole seconds.
    """
    now = time.time_ns()
    waits = ((0.02 if then % 10**9 else 2) - (now - then) / 1e9 for then in times if then <= now)
    time.sleep(max(0, max(waits, default=0)))


def _smallest(sizes: dict[str, int]) -> Iterator[str]:
    left = _READ_BYTES
    for path in heapq.nsmallest(_READ_FILES, sizes, key=lambda path: (sizes[path], path)):
        if (left := left - sizes[path]) >= 0:
            yield path


def _missing(name: str) -> Unhashable:
    return Unhashable(f"The source {name!r} does not exist or matches no file.")


@dataclass(frozen=True)
class _Local:
    """A file, directory or glob pattern."""

    name: str
    working_directory: str

    def scan(self) -> Stamps:
        base = self.working_directory
        if os.path.exists(os.path.join(base, self.name)):  # even if it looks like a pattern
            matches = [self.name]
        elif glob.has_magic(self.name):
            matches = glob.glob(self.name, root_dir=base, recursive=True)
        else:
            matches = []
        if not matches:
            raise _missing(os.path.join(base, self.name))
        return stamp_files(file for match in matches for file in walk(os.path.join(base, match)))


def _mtime_ns(info: dict[str, Any]) -> int:
    """The time of a file on a store with no version tags, such as SFTP or HDFS. Else 0."""
    mtime = info.get("mtime")
    seconds = mtime.timestamp() if isinstance(mtime, datetime.datetime) else mtime
    return int(seconds * 10**6) * 1000 if isinstance(seconds, int | float) else 0


@dataclass(frozen=True)
class _Remote:
    """A file, directory or glob pattern behind an fsspec URL."""

    url: str

    def scan(self) -> Stamps:
        import fsspec

        try:
            fs, path = fsspec.core.url_to_fs(self.url)
        except (ImportError, ValueError) as error:
            raise Unhashable(f"Cannot open the source {self.url!r}: {error}") from error
        fs.invalidate_cache()
        if fs.exists(path):
            matches = {path: fs.info(path)}
        elif not (matches := fs.glob(path, detail=True)):
            raise _missing(self.url)
        files: dict[str, dict[str, Any]] = {}
        for name, info in matches.items():
            files |= fs.find(name, detail=True) if info["type"] == "directory" else {name: info}
        outwait(_mtime_ns(info) for info in files.values())
        return {fs.unstrip_protocol(name): self._stamp(info) for name, info in files.items()}

    def _stamp(self, info: dict[str, Any]) -> str:
        # A store that only ever replaces files whole may keep just their creation time.
        fields = [field for field in _VERSION_FIELDS if info.get(field)] or ["created"]
        if not info.get(fields[0]):
            raise Unhashable(
                f"The source {self.url!r} has no modification time, so a change would go unseen. "
                "Copy it to storage that has one."
            )
        # The URL holds the host, which some file systems leave out of their names.
        return " ".join(map(str, [info["size"], *(info[field] for field in fields), self.url]))
