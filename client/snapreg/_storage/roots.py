"""A root: the directory or URL under which snapshots are kept."""

from __future__ import annotations

import os
import secrets
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import xxhash

from snapreg._storage.paths import StrPath, absolute, is_remote, local_path, walk
from snapreg.errors import Damaged, InvalidArgument, Unstorable
from snapreg.v1.resources_pb2 import File

MARKER = ".snapreg-volume"


def open_root(root: StrPath) -> Root:
    text = os.fspath(root)
    if not text:
        raise InvalidArgument("root: must not be empty")
    return RemoteRoot(text) if is_remote(text) else LocalRoot(local_path(text))


class Root(ABC):
    """Every path that its methods take is relative to it, with "/" between names."""

    location: str  # what a job opens
    uri: str  # the same with no password, for the registry and for messages

    def locate(self, path: str) -> str:
        return f"{self.location}/{path}"

    def damage(self, path: str, files: Iterable[File]) -> str | None:
        """Names a file that is missing or resized. Trouble in looking, such as a denied
        permission, says nothing about the files, and is raised."""
        files = list(files)
        for file, size in zip(files, self._sizes(path, files), strict=True):
            if size is None:
                return f"{file.path!r} is missing"
            if size != file.size:
                return f"{file.path!r} has {size:,} bytes, not {file.size:,}"
        return None

    @abstractmethod
    def volume(self, *, create: bool = False) -> str | None:
        """What the registry calls this storage. None for a directory that was never used."""

    @abstractmethod
    def make_directory(self, path: str) -> None: ...

    @abstractmethod
    def seal(self, path: str) -> list[File]:
        """Puts a directory's files on stable storage, and lists them with their checksums."""

    @abstractmethod
    def checksum(self, path: str) -> str: ...

    @abstractmethod
    def exists(self, path: str) -> bool: ...

    @abstractmethod
    def read(self, path: str) -> bytes: ...

    @abstractmethod
    def write(self, path: str, data: bytes) -> None:
        """Durably."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Removes a file or a whole directory, if it is there. It follows no link."""

    @abstractmethod
    def _sizes(self, path: str, files: list[File]) -> Iterator[int | None]: ...


class LocalRoot(Root):
    def __init__(self, directory: str) -> None:
        self.location = self.uri = absolute(os.path.expanduser(directory))

    def volume(self, *, create: bool = False) -> str | None:
        marker = Path(self.location, MARKER, "id")
        if create and not marker.exists():
            self._create_marker()
        try:
            found = marker.read_text("utf-8-sig").strip()
        except FileNotFoundError:
            return None
        if not found:
            raise Damaged(f"{marker} is empty. Put a unique word in it, then run `snapreg import`.")
        return f"dir:{found}"

    def _create_marker(self) -> None:
        # Renaming a directory onto a full one fails, so of many jobs one wins. A hard link would
        # do the same, but not every file system has them.
        volume_id = secrets.token_hex(16)
        draft = f"{MARKER}-{volume_id}"
        try:
            self.make_directory(draft)
            self.write(f"{draft}/id", f"{volume_id}\n".encode())
            os.rename(self.locate(draft), self.locate(MARKER))
            fsync(self.location)
        except OSError:
            self.remove(draft)
            if not self.exists(f"{MARKER}/id"):
                raise

    def make_directory(self, path: str) -> None:
        os.makedirs(self.locate(path))

    def seal(self, path: str) -> list[File]:
        top = self.locate(path)
        if not os.path.isdir(top):
            raise Unstorable(f"the build removed its directory, {top}")
        names = sorted(walk(top))
        step = len(names) // 256 + 1  # handing over a small file costs as much as sealing it
        shares = [names[start : start + step] for start in range(0, len(names), step)]
        with ThreadPoolExecutor(16) as pool:  # a disk overlaps flushes
            sealed = pool.map(lambda share: [_sealed(name, top) for name in share], shares)
            files = [file for share in sealed for file in share]
            directories = [directory for directory, _, _ in os.walk(top)]
            list(pool.map(fsync, [*directories, os.path.dirname(top), self.location]))
        return files

    def checksum(self, path: str) -> str:
        return _checksum(self.locate(path))

    def exists(self, path: str) -> bool:
        return _size(self.locate(path)) is not None

    def read(self, path: str) -> bytes:
        return Path(self.locate(path)).read_bytes()

    def write(self, path: str, data: bytes) -> None:
        target = Path(self.locate(path))
        target.write_bytes(data)
        fsync(target)
        fsync(target.parent)

    def remove(self, path: str) -> None:
        import shutil  # with the compression modules that it loads, slow to import

        target = Path(self.locate(path))
        with suppress(FileNotFoundError):
            if target.is_dir() and not target.is_symlink():
                shutil.rmtree(target)
            else:
                target.unlink()

    def _sizes(self, path: str, files: list[File]) -> Iterator[int | None]:
        top = self.locate(path)
        return (_size(f"{top}/{file.path}") for file in files)


def _size(name: str) -> int | None:
    try:
        return os.stat(name).st_size
    except (FileNotFoundError, NotADirectoryError):
        return None


def fsync(name: StrPath) -> None:
    """Puts a file or a directory on stable storage."""
    descriptor = os.open(name, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _checksum(name: str) -> str:
    digest = xxhash.xxh3_64()
    with open(name, "rb", buffering=0) as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return f"xxh3:{digest.hexdigest()}"


def _sealed(name: str, top: str) -> File:
    info = os.stat(name)
    if not stat.S_ISREG(info.st_mode):
        raise Unstorable(f"{name!r} is a pipe, socket or device, which a snapshot cannot hold")
    fsync(name)
    try:
        return File(path=name[len(top) + 1 :], size=info.st_size, checksum=_checksum(name))
    except UnicodeError:
        raise Unstorable(f"the name {name!r} is not UTF-8") from None


class RemoteRoot(Root):
    def __init__(self, url: str) -> None:
        from fsspec.core import url_to_fs  # slow to import, and most roots are directories

        self.location = url.rstrip("/")
        parts = urlsplit(self.location)
        try:
            self.filesystem, path = url_to_fs(self.location)
        except (ImportError, ValueError) as error:
            raise InvalidArgument(f"root: cannot open {parts.scheme}:// URLs: {error}") from error
        self.path = path.rstrip("/")
        protocol = self.filesystem.protocol
        scheme = protocol if isinstance(protocol, str) else protocol[0]  # s3a:// is s3://
        # Azure names the container before "@"; a password only ever follows ":".
        host = parts.netloc.rpartition("@")[2] if parts.password else parts.netloc
        self.uri = f"{scheme}://{host}{parts.path}"

    def volume(self, *, create: bool = False) -> str | None:
        return self.uri

    def make_directory(self, path: str) -> None:
        self.filesystem.makedirs(self._fresh(path), exist_ok=True)

    def seal(self, path: str) -> list[File]:
        # An upload is durable once it returns. Reading it back for a checksum would double the
        # traffic, so the store's own tag stands in.
        return [
            File(path=name, size=info["size"], checksum=_tag(info))
            for name, info in sorted(self.listing(path).items())
        ]

    def checksum(self, path: str) -> str:
        return _tag(self.filesystem.info(self._fresh(path)))

    def exists(self, path: str) -> bool:
        return self._size(path) is not None

    def read(self, path: str) -> bytes:
        return bytes(self.filesystem.cat_file(self._fresh(path)))

    def write(self, path: str, data: bytes) -> None:
        self.filesystem.pipe_file(self._fresh(path), data)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.rm(self._fresh(path), recursive=True)

    def _sizes(self, path: str, files: list[File]) -> Iterator[int | None]:
        listing = self.listing(path)
        for file in files:
            # fsspec's listings swallow errors, so only asking for a file proves that it is gone.
            info = listing.get(file.path)
            yield info["size"] if info else self._size(f"{path}/{file.path}")

    def _size(self, path: str) -> int | None:
        try:
            return int(self.filesystem.info(self._fresh(path))["size"])
        except FileNotFoundError:
            return None

    def listing(self, path: str) -> dict[str, dict[str, int]]:
        top = self._fresh(path)
        found = self.filesystem.find(top, detail=True)
        return {
            name[len(top) + 1 :]: info
            for name, info in found.items()
            if info["type"] == "file" and not name.endswith("/")
        }

    def _fresh(self, path: str) -> str:
        """The file system's name for a path. A cached listing would hide other jobs' changes."""
        self.filesystem.invalidate_cache()
        return f"{self.path}/{path}"


def _tag(info: dict[str, int]) -> str:
    tag = str(info.get("ETag") or info.get("etag") or "").strip('"')
    return tag and f"etag:{tag}"
