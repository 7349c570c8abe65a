"""A root behind an fsspec URL."""

import hashlib
import os
import posixpath
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import xxhash

from snapreg._common.parallel import each
from snapreg._storage import cache, checksums, sealing
from snapreg._storage.base import UNREADABLE, Entry, LinkPolicy, Root
from snapreg._storage.stores import Store, dated
from snapreg.errors import Unstorable
from snapreg.v1.resources_pb2 import File

_CHUNK_BYTES = 8 << 20
_MOST_PARTS = 9000  # S3 takes 10,000 for one object
_TRANSFERS = 8
_VERSION_FIELDS = ("ETag", "etag", "generation", "mtime", "LastModified", "modify")
_ETAG = "etag:"  # the checksums of directories that snapreg 0.1 and 0.2 wrote under a URL


class RemoteRoot(Root):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        parts = urlsplit(url)
        self.location = parts.scheme + url[len(parts.scheme) :].rstrip("/")
        self._options = options
        self._store = Store(self.location, options)
        self._top = self._store.path_of(self.location)
        # Azure names the container before "@"; a password only ever follows ":".
        host = parts.netloc.rpartition("@")[2] if parts.password else parts.netloc
        self.uri = f"{self._store.scheme}://{host}{parts.path.rstrip('/')}"

    def local_path(self, path: str) -> None:
        return None

    def own_name(self) -> str:
        return self.uri

    def child(self, path: str) -> Root:
        return RemoteRoot(self.locate(path), self._options)

    def parent(self) -> tuple[Root, str] | None:
        parent, _, name = self.location.rpartition("/")
        return None if parent.endswith(":/") else (RemoteRoot(parent, self._options), name)

    def resolved(self) -> Root:
        return self

    def children(self, path: str = "") -> dict[str, bool]:
        return {name: info["type"] == "directory" for name, info in sorted(self._ls(path).items())}

    def listing(self, path: str, *, as_reader: bool = False) -> dict[str, Entry]:
        if self._store.has_directories:
            return dict(self._walk(path, "", as_reader))
        top = f"{self._name(path)}/"
        with suppress(FileNotFoundError):
            found = self._store.do(lambda fs: fs.find(top, detail=True))
            return {
                name[len(top) :]: _entry(info)
                for name, info in found.items()
                if name.startswith(top) and info["type"] == "file" and not name.endswith("/")
            }
        return {}

    def _walk(self, path: str, prefix: str, follow: bool) -> Iterator[tuple[str, Entry]]:
        """fsspec's own walk leaves out each directory that it fails to list."""
        for name, info in self._ls(f"{path}/{prefix}").items():
            if info["type"] == "link" and follow:
                info = self._info(f"{path}/{prefix}{name}") or {"type": "dangling"}
            if info["type"] == "directory":
                yield from self._walk(path, f"{prefix}{name}/", follow)
            else:
                yield prefix + name, _entry(info) if "size" in info else UNREADABLE

    def stat(self, path: str) -> Entry | None:
        info = self._info(path)
        return None if info is None else _entry(info)

    def is_settled(self, stamp: int) -> bool:
        return True

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        name = self._name(path)
        return bytes(self._store.do(lambda fs: fs.cat_file(name, start=start or None, end=end)))

    def matches(self, path: str, checksum: str) -> bool | None:
        if checksum.startswith(checksums.PREFIX):
            return checksums.of_chunks(self._chunks(path)) == checksum
        if not checksum.startswith(_ETAG):
            return None
        tag = checksum.removeprefix(_ETAG)
        if (self.stat(path) or UNREADABLE)[1] == _stamp(tag):
            return True
        # An object sent in one piece, and not under a key of the user's, has its MD5 as its tag.
        digest = hashlib.md5(usedforsecurity=False)
        for chunk in self._chunks(path):
            digest.update(chunk)
        return digest.hexdigest() == tag if len(tag) == 32 else None

    def create(self, path: str, data: bytes = b"", *, durable: bool = True) -> bool:
        """Not every store can refuse a name that is taken, so of two at once the later may win."""
        if self.exists(path):
            return False
        try:
            self._store.do(lambda fs: fs.pipe_file(self._name(path), data))
        except (FileNotFoundError, PermissionError) as error:  # the store's words name no bucket
            raise type(error)(f"cannot write to {self.uri}: {error}") from error
        return True

    def make_directory(self, path: str) -> None:
        # On a store of objects this would only ask for the bucket, and make one if it is misspelt.
        if self._store.has_directories:
            try:
                self._store.do(lambda fs: fs.makedirs(self._name(path), exist_ok=True))
            except OSError:  # another job may have made a parent just then
                self._store.do(lambda fs: fs.makedirs(self._name(path), exist_ok=True))

    def link(self, path: str, target: str) -> None:
        self.make_directory(posixpath.dirname(path))
        if not self._store.has_directories:
            self._store.do(lambda fs: fs.cp_file(self._name(target), self._name(path)))
            return
        with cache.staging() as staged:
            self.download(target, f"{staged}/file")
            self._upload(f"{staged}/file", path)

    @contextmanager
    def workspace(self, path: str, *, direct: bool) -> Iterator[str]:
        self.make_directory(path)
        if direct:
            yield self.locate(path)
        else:
            with cache.staging() as staged:
                yield staged

    def seal(self, path: str, workspace: str, may_stay: LinkPolicy | None) -> list[File]:
        """An upload is durable once it returns."""
        if workspace == self.locate(path):
            return self._read_back(path)
        files = sealing.describe(workspace)
        for directory in sorted({posixpath.dirname(file.path) for file in files} - {""}):
            self.make_directory(f"{path}/{directory}")
        names = [file.path for file in files]
        each(lambda n: self._upload(f"{workspace}/{n}", f"{path}/{n}"), names, _TRANSFERS)
        arrived = self.listing(path)
        for file in files:
            size, file.stamp = arrived.get(file.path, (None, 0))
            if size != file.size:
                raise Unstorable(
                    f"{file.path!r} did not arrive whole at {self.uri}. The store may not allow "
                    "such a name."
                )
        return files

    def _read_back(self, path: str) -> list[File]:
        if os.path.exists(self.locate(path)):
            raise Unstorable(
                f"the build took its URL for a path, and wrote to {os.path.abspath(self.uri)}. "
                "Leave out direct=True, and it gets a local directory that snapreg uploads."
            )
        found = dict(sorted(self.listing(path).items()))
        sums = each(
            lambda n: checksums.of_chunks(self._chunks(f"{path}/{n}")), [*found], _TRANSFERS
        )
        return [
            File(path=name, size=size, stamp=stamp, checksum=checksum)
            for (name, (size, stamp)), checksum in zip(found.items(), sums, strict=True)
        ]

    def _upload(self, source: str, path: str) -> None:
        options = {}
        if self._store.scheme == "s3":  # it holds ten chunks at a time, of 50 MB by default
            options["chunksize"] = max(_CHUNK_BYTES, os.path.getsize(source) // _MOST_PARTS)
        try:
            self._store.do(lambda fs: fs.put_file(source, self._name(path), **options))
        except OSError as error:
            raise OSError(error.errno, f"cannot upload: {error}", f"{self.uri}/{path}") from error

    def download(self, path: str, destination: str) -> None:
        # s3fs then streams it. Otherwise it holds up to twenty chunks of 50 MB.
        options = {"max_concurrency": 1} if self._store.scheme == "s3" else {}
        self._store.do(lambda fs: fs.get_file(self._name(path), destination, **options))

    def check_removable(self, path: str) -> None:
        """A store says so only when it is asked to delete."""

    def prune(self, path: str, names: Collection[str]) -> None:
        # One at a time: `rm` takes names for patterns, and s3fs drops the errors of a batch.
        each(lambda name: self.unlink(f"{path}/{name}"), [*names])
        if self._store.has_directories:
            self._remove_empty(path)

    def _remove_empty(self, path: str) -> bool:
        left = [
            n
            for n, deep in self.children(path).items()
            if not (deep and self._remove_empty(f"{path}/{n}"))
        ]
        if not left:
            with suppress(FileNotFoundError):
                self._store.do(lambda fs: fs.rmdir(self._name(path)))
        return not left

    def unlink(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._store.do(lambda fs: fs.rm_file(self._name(path)))

    def _name(self, path: str) -> str:
        return f"{self._top}/{path}".rstrip("/")

    def _info(self, path: str) -> dict[str, Any] | None:
        try:
            return self._store.do(lambda fs: dated(fs, fs.info(self._name(path))))
        except FileNotFoundError, NotADirectoryError:
            return None

    def _ls(self, path: str) -> dict[str, dict[str, Any]]:
        top = self._name(path)
        try:
            listed = self._store.do(
                lambda fs: [dated(fs, info) for info in fs.ls(top or "/", detail=True)]
            )
        except FileNotFoundError:
            return {}
        # A store may list the directory itself, or a file of that name.
        below = (info for info in listed if info["name"].strip("/") != top.strip("/"))
        return {posixpath.basename(info["name"].rstrip("/")): info for info in below}

    def _chunks(self, path: str) -> Iterator[bytes]:
        if (entry := self.stat(path)) is None:
            raise FileNotFoundError(f"{self.uri}/{path}")
        for start in range(0, entry[0], _CHUNK_BYTES):
            yield self.read(path, start, min(start + _CHUNK_BYTES, entry[0]))


def _entry(info: Mapping[str, Any]) -> Entry:
    version = next((info[field] for field in _VERSION_FIELDS if info.get(field)), None)
    return int(info.get("size") or 0), _stamp(str(version).strip('"')) if version else 0


def _stamp(version: str) -> int:
    return xxhash.xxh3_64_intdigest(version.encode()) >> 1
