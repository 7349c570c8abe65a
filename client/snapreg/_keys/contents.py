"""Digests of local files. Each is read once, and then remembered for as long as `stat` agrees.

The memo only saves reading, and is never part of a key. So failing to use it is no error.
"""

import logging
import os
import secrets
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import groupby
from typing import NamedTuple

import xxhash

from snapreg._storage.cache import cache_directory

log = logging.getLogger("snapreg.progress")

UNREADABLE = "unreadable"
_SHARDS = 256
_SHARD_ENTRIES = 2_000_000  # beyond this, the oldest are forgotten
_LOCK_BYTES = 32 * 2**20  # from this size on, waiting for another job beats reading too
_SLOWEST_DISK = 20 * 2**20  # bytes a second; a job that holds a lock for longer has stalled
_CHUNK_BYTES = 2**20
_LINE_BYTES = 65  # of a memo
_REPORT_SECONDS = 5.0


class Signature(NamedTuple):
    """No write leaves all of these as they were, once the file system's clock has ticked."""

    inode: int
    size: int
    mtime: int
    ctime: int

    @classmethod
    def of(cls, info: os.stat_result) -> Signature:
        return cls(info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns)


def tick(then: int) -> float:
    """How long a file system that gave this time, in ns, may go on giving it, in seconds."""
    return 0.02 if then % 10**9 else 2


def outwait(times: Iterable[int]) -> None:
    """Waits until a write would give a file another modification time than these, in ns."""
    now = time.time_ns()
    waits = (tick(then) - (now - then) / 1e9 for then in times if then <= now)
    time.sleep(max(0, max(waits, default=0)))


def digest_files(
    files: Mapping[str, Signature], shared: str | None, progress: Progress | None = None
) -> dict[str, str]:
    """By absolute path. `shared` is a directory for a memo that other machines use too."""
    by_shard: dict[int, list[str]] = defaultdict(list)
    for parent, together in groupby(files, lambda path: path.rpartition("/")[0]):
        by_shard[zlib.crc32(os.fsencode(parent)) % _SHARDS] += together
    digests: dict[str, str] = {}
    progress = progress or Progress()
    for shard, paths in sorted(by_shard.items()):
        # Each part of a dataset asks by itself, so first try what needs no I/O.
        loaded = [memo.loaded for memo in [*_memos[shard].values()]]
        if not (paths := _recall(loaded, paths, files, digests)):
            continue
        memos = _memos_of(shard, shared)
        if not (paths := _recall(map(_Memo.entries, memos), paths, files, digests)):
            continue
        with _one_reader(memos, sum(files[path].size for path in paths)) as has_waited:
            learnt = {}
            if has_waited:
                paths = _recall(map(_Memo.entries, memos), paths, files, digests)
            for path in paths:
                digests[path], is_settled = _read(path, files[path], progress)
                if is_settled:
                    learnt[_name(path)] = _entry(files[path], digests[path])
            for memo in memos:
                memo.add(learnt)
    return digests


def _recall(
    memos: Iterable[Mapping[bytes, bytes]],
    paths: list[str],
    files: Mapping[str, Signature],
    digests: dict[str, str],
) -> list[str]:
    """Fills in `digests`, and returns the paths that no memo knows."""
    for entries in filter(None, memos):
        unknown = []
        for path in paths:
            entry = entries.get(_name(path), b"")
            if entry and entry == _entry(files[path], digest := entry[:32].decode("latin-1")):
                digests[path] = digest
            else:
                unknown.append(path)
        if not (paths := unknown):
            break
    return paths


def _name(path: str) -> bytes:
    return b"%016x" % xxhash.xxh3_64_intdigest(path.encode(errors="surrogatepass"))


def _entry(signature: Signature, digest: str) -> bytes:
    """It checks itself, so a line that two writers have mangled matches no file."""
    text = digest.encode("latin-1")
    return b"%b%016x" % (text, xxhash.xxh3_64_intdigest(b"%x %x %x %x %b" % (*signature, text)))


def _read(path: str, signature: Signature, progress: Progress) -> tuple[str, bool]:
    """A file's digest, and whether any later write is sure to change its signature."""
    is_old = time.time_ns() - signature.ctime > tick(signature.ctime) * 1e9
    digest = xxhash.xxh3_128()
    try:
        file = os.open(path, os.O_RDONLY)  # quicker than a file object, for small files
    except PermissionError:  # then the job cannot read it either
        return UNREADABLE, False
    try:
        progress.files += 1
        while chunk := os.read(file, min(signature.size + 4096, _CHUNK_BYTES)):
            digest.update(chunk)
            progress.add(path, len(chunk))
            if len(chunk) == signature.size < _CHUNK_BYTES:  # a short read of all that it holds
                break
        return digest.hexdigest(), is_old and Signature.of(os.fstat(file)) == signature
    finally:
        os.close(file)


@contextmanager
def _one_reader(memos: Sequence[_Memo], size: int) -> Iterator[bool]:
    """Lets one job at a time read large inputs. True if another may have just read them."""
    with ExitStack() as stack:
        if is_large := bool(memos) and size >= _LOCK_BYTES:
            from filelock import FileLock

            with suppress(OSError, NotImplementedError):  # a time-out is an OSError
                name = f"{memos[-1].path}.lock"
                _append(name, ())
                stack.enter_context(FileLock(name, timeout=size / _SLOWEST_DISK))
        yield is_large


class _Memo:
    """A file of lines that jobs append to. A later line replaces an earlier one of its name."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.loaded: dict[bytes, bytes] = {}
        self._inode = self._offset = 0

    def entries(self) -> dict[bytes, bytes]:
        with suppress(OSError), open(self.path, "rb") as file:
            if (inode := os.fstat(file.fileno()).st_ino) != self._inode:
                self._inode, self._offset = inode, 0
            file.seek(self._offset)
            for line in file:
                self.loaded[line[:16]] = line[16:-1]
            self._offset = file.tell()
        return self.loaded

    def add(self, learnt: dict[bytes, bytes]) -> None:
        if not learnt:
            return
        with suppress(OSError):
            # The file is rewritten once most of its lines have been replaced.
            if self._offset // _LINE_BYTES < 1000 + 2 * min(len(self.loaded), _SHARD_ENTRIES):
                _append(self.path, learnt.items())
            else:
                draft = f"{self.path}.{secrets.token_hex(8)}"
                _append(draft, list((self.loaded | learnt).items())[-_SHARD_ENTRIES:])
                os.replace(draft, self.path)


def _append(path: str, entries: Iterable[tuple[bytes, bytes]]) -> None:
    with open(path, "ab") as file:
        file.write(b"".join(b"%b%b\n" % entry for entry in entries))
        with suppress(PermissionError):  # whoever may write to the directory may add to it
            os.fchmod(file.fileno(), os.stat(os.path.dirname(path)).st_mode & 0o666)


_memos: dict[int, dict[str, _Memo]] = defaultdict(dict)  # by shard and directory


def _memos_of(shard: int, shared: str | None) -> list[_Memo]:
    directories = [shared] if shared else []
    with suppress(OSError):
        directories.insert(0, str(cache_directory("contents")))
    return [_memos[shard].setdefault(d, _Memo(f"{d}/{shard:02x}")) for d in directories]


class Progress:
    """Tells the user why a job is slow to start."""

    def __init__(self) -> None:
        self.files = self._bytes = 0
        self._due = time.monotonic() + _REPORT_SECONDS

    def add(self, path: str, size: int) -> None:
        self._bytes += size
        if (now := time.monotonic()) >= self._due:
            self._due = now + 6 * _REPORT_SECONDS
            log.warning(
                "Reading inputs once, to know them by content: %s files, %.1f GB, now %r. "
                "If this does not decide the data, put its variable or Path in ignore=.",
                f"{self.files:,}",
                self._bytes / 1e9,
                path,
            )
