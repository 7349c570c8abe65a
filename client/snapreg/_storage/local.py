"""A root that is a directory, on a disk or a mount."""

import errno
import os
import stat
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from snapreg._storage import checksums, sealing
from snapreg._storage.base import UNREADABLE, Entry, LinkPolicy, Root
from snapreg._storage.paths import absolute
from snapreg._storage.permissions import fsync, set_mode, sharing_group
from snapreg._storage.sealing import stamp_of
from snapreg.v1.resources_pb2 import File

_GONE = (FileNotFoundError, NotADirectoryError)
_COARSEST_TICK = 2 * 10**9  # of any file system's clock, in ns


class LocalRoot(Root):
    def __init__(self, directory: str) -> None:
        self.location = self.uri = absolute(os.path.expanduser(directory))

    def local_path(self, path: str) -> str:
        return self.locate(path)

    def own_name(self) -> None:
        return None

    def child(self, path: str) -> Root:
        return LocalRoot(self.locate(path))

    def parent(self) -> tuple[Root, str] | None:
        parent, name = os.path.split(self.location)
        return (LocalRoot(parent), name) if name else None

    def resolved(self) -> Root:
        return LocalRoot(os.path.realpath(self.location))

    def children(self, path: str = "") -> dict[str, bool]:
        try:
            with os.scandir(self.locate(path)) as entries:
                return dict(sorted((e.name, e.is_dir(follow_symlinks=False)) for e in entries))
        except FileNotFoundError:
            return {}

    def listing(self, path: str, *, as_reader: bool = False) -> dict[str, Entry]:
        found: dict[str, Entry] = {}
        pending: list[tuple[str, tuple[tuple[int, int], ...]]] = [("", ())]
        while pending:
            prefix, above = pending.pop()
            try:
                descriptor = os.open(self.locate(f"{path}/{prefix}"), os.O_RDONLY | os.O_DIRECTORY)
            except _GONE:  # a writer or a collection may be removing it
                continue
            except PermissionError:
                if not (as_reader and prefix):
                    raise
                found[prefix] = UNREADABLE
                continue
            try:
                info = os.fstat(descriptor)
                if (identity := (info.st_dev, info.st_ino)) not in above or not info.st_ino:
                    for name in _scan(descriptor, prefix, as_reader, found):
                        pending.append((name, (*above, identity)))
            finally:
                os.close(descriptor)
        return found

    def stat(self, path: str) -> Entry | None:
        try:
            info = os.stat(self.locate(path))
        except _GONE:
            return None
        return info.st_size, stamp_of(info)

    def is_settled(self, stamp: int) -> bool:
        return abs(time.time_ns() - stamp) > _COARSEST_TICK

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        with open(self.locate(path), "rb") as file:
            file.seek(start)
            return file.read(-1 if end is None else end - start)

    def matches(self, path: str, checksum: str) -> bool | None:
        ours = checksum.startswith(checksums.PREFIX)
        return checksums.of_file(self.locate(path)) == checksum if ours else None

    def create(self, path: str, data: bytes = b"", *, durable: bool = True) -> bool:
        name = self.locate(path)
        try:
            with open(name, "xb") as file:
                try:
                    set_mode(file.fileno(), sharing_group(self.location))
                    file.write(data)
                    file.flush()
                    if durable:
                        os.fsync(file.fileno())
                except OSError:  # half of it must not pass for the whole
                    os.unlink(name)
                    raise
        except FileExistsError:
            return False
        if durable:
            fsync(os.path.dirname(name))
        return True

    def make_directory(self, path: str) -> None:
        os.makedirs(self.location, exist_ok=True)
        directory, group = self.location, sharing_group(self.location)
        for name in path.split("/"):
            directory = os.path.join(directory, name)
            with suppress(FileExistsError):
                os.mkdir(directory)
            set_mode(directory, group)

    def link(self, path: str, target: str) -> None:
        parent = os.path.dirname(self.locate(path))
        if not os.path.isdir(parent):
            self.make_directory(os.path.dirname(path))
        source = os.path.realpath(self.locate(target))
        try:
            os.link(source, self.locate(path))  # which `cp -r` copies as a file
        except OSError:  # Linux allows none to another user's read-only file
            os.symlink(source, self.locate(path))

    @contextmanager
    def workspace(self, path: str, *, direct: bool) -> Iterator[str]:
        self.make_directory(path)
        yield self.locate(path)

    def seal(self, path: str, workspace: str, may_stay: LinkPolicy | None) -> list[File]:
        files = sealing.seal(workspace, sharing_group(self.location), may_stay)
        fsync(self.location)
        return files

    def download(self, path: str, destination: str) -> None:
        import shutil  # with the compression modules that it loads, slow to import

        shutil.copyfile(self.locate(path), destination)

    def check_removable(self, path: str) -> None:
        top = self.locate(path)
        for directory in [self.location, *(directory for directory, _, _ in os.walk(top))]:
            if os.path.isdir(directory) and not os.access(directory, os.W_OK | os.X_OK):
                raise PermissionError(errno.EACCES, "this user may not write here", directory)

    def prune(self, path: str, names: Collection[str]) -> None:
        top = self.locate(path)
        # By descriptor, so that a directory swapped for a link meanwhile leads nowhere.
        with suppress(FileNotFoundError):
            for directory, directories, files, descriptor in os.fwalk(top, topdown=False):
                prefix = f"{directory}/"[len(top) + 1 :]
                for name in [*files, *directories]:
                    if prefix + name in names:
                        with suppress(FileNotFoundError):
                            os.unlink(name, dir_fd=descriptor)
                for name in directories:
                    _remove_if_empty(name, descriptor)
        _remove_if_empty(top)

    def unlink(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.locate(path))


def _scan(descriptor: int, prefix: str, follow: bool, found: dict[str, Entry]) -> list[str]:
    """Adds a directory's files to `found`, and returns its directories."""
    directories = []
    with os.scandir(descriptor) as entries:
        for entry in entries:
            try:
                info = entry.stat(follow_symlinks=follow)
            except OSError as error:
                if follow and entry.is_symlink():
                    found[prefix + entry.name] = UNREADABLE
                elif not isinstance(error, FileNotFoundError):
                    raise
                continue
            if stat.S_ISDIR(info.st_mode):
                directories.append(f"{prefix}{entry.name}/")
            else:
                found[prefix + entry.name] = info.st_size, stamp_of(info)
    return directories


def _remove_if_empty(name: str, parent: int | None = None) -> None:
    try:
        os.rmdir(name, dir_fd=parent)
    except OSError as error:
        # EPERM: a sticky root lets only its owner remove it, and it holds no data any more.
        if error.errno not in (errno.ENOTEMPTY, errno.ENOTDIR, errno.ENOENT, errno.EPERM):
            raise
