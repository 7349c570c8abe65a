"""What snapreg needs of a place that holds files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager

from snapreg.v1.resources_pb2 import File

# A file's size and stamp. The stamp changes when the file is written again; 0 means unknown.
Entry = tuple[int, int]
UNREADABLE: Entry = (0, 0)  # a dangling link, or a directory that may not be listed

# Given the real path that a link leads to, says whether the link may stay.
LinkPolicy = Callable[[str], bool]


class Root(ABC):
    """A directory or a URL. Threads may share one.

    Every path that its methods take is relative to it, with "/" between names. Whatever the store
    raises becomes an `OSError`. Nothing is cached, and trouble in looking is never reported as
    absence.
    """

    location: str  # what a job opens
    uri: str  # the same with no password, for the registry and for messages

    def locate(self, path: str) -> str:
        return f"{self.location.rstrip('/')}/{path}"

    def exists(self, path: str) -> bool:
        return self.stat(path) is not None

    @abstractmethod
    def local_path(self, path: str) -> str | None:
        """What `open` would take, or None if the files are not on a file system of this machine."""

    @abstractmethod
    def own_name(self) -> str | None:
        """A name for the place that means the same on every host, if it has one."""

    @abstractmethod
    def child(self, path: str) -> Root: ...

    @abstractmethod
    def parent(self) -> tuple[Root, str] | None:
        """With this one's name there. None at the top of a file system or a bucket."""

    @abstractmethod
    def resolved(self) -> Root:
        """The same place, spelt so that two ways to reach it compare equal."""

    @abstractmethod
    def children(self, path: str = "") -> dict[str, bool]:
        """Each name in order, and whether it is a directory. A link is not. Empty if it is gone."""

    @abstractmethod
    def listing(self, path: str, *, as_reader: bool = False) -> dict[str, Entry]:
        """Every file under a directory. Empty if it is gone.

        By default a link counts as a file. With `as_reader` links are followed, and what cannot
        be opened is listed as `UNREADABLE`, so only `stat` proves that a file is missing.
        """

    @abstractmethod
    def stat(self, path: str) -> Entry | None: ...

    @abstractmethod
    def is_settled(self, stamp: int) -> bool:
        """Whether a write from now on would be sure to change a file that has this stamp."""

    @abstractmethod
    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes: ...

    @abstractmethod
    def matches(self, path: str, checksum: str) -> bool | None:
        """Reads a file to compare it. None if this checksum cannot decide."""

    @abstractmethod
    def create(self, path: str, data: bytes = b"", *, durable: bool = True) -> bool:
        """Writes a small new file in a directory that exists. False if the name is taken.

        It never overwrites or renames, since some mounts can do neither.
        """

    @abstractmethod
    def make_directory(self, path: str) -> None:
        """With its parents, unless it is there."""

    @abstractmethod
    def link(self, path: str, target: str) -> None:
        """Makes `path`, and its parents, give the contents of the file `target`."""

    @abstractmethod
    def workspace(self, path: str, *, direct: bool) -> AbstractContextManager[str]:
        """Where a build writes what is to end up at `path`: a local directory, unless `direct`."""

    @abstractmethod
    def seal(self, path: str, workspace: str, may_stay: LinkPolicy | None) -> list[File]:
        """Puts a workspace's files at `path`, on stable storage, and lists them in order.

        `may_stay` is None if it holds no links.
        The name `path` itself is flushed by the next durable `create` beside it.
        """

    @abstractmethod
    def download(self, path: str, destination: str) -> None: ...

    @abstractmethod
    def check_removable(self, path: str) -> None:
        """Raises if this process can be seen beforehand to lack the right to empty a directory."""

    @abstractmethod
    def prune(self, path: str, names: Collection[str]) -> None:
        """Removes these names of a directory's listing, then each directory left empty.

        It follows no link, and raises if any of them is still there.
        """

    @abstractmethod
    def unlink(self, path: str) -> None:
        """Removes one file, if it is there."""

    def remove(self, path: str) -> None:
        """Removes a whole directory, if it is there."""
        self.prune(path, self.listing(path))
