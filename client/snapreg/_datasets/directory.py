"""The types in `materialize`'s signature."""

from typing import Any, Literal

from snapreg._rpc.session import Pin, Session
from snapreg._storage.base import Root
from snapreg._storage.paths import is_remote
from snapreg.v1.resources_pb2 import Snapshot

OnUnavailable = Literal["raise", "compute"]


class Directory(str):
    """The path or URL of a snapshot's files. It is a `str`, so anything that takes one will do.

    The snapshot is pinned until `release` is called or the client closes, whatever becomes of this
    object. A pickled copy holds no pin and no storage options, and uses the process-wide client.

    Attributes:
        snapshot: The registry's entry for it.
    """

    snapshot: Snapshot
    _pin: Pin | None = None
    _source: tuple[Session, Root] | None = None
    _copy: Directory | None = None

    def local(self) -> Directory:
        """Gives the same files on this machine's file system.

        Under a directory that is this one itself. Under a URL it is a copy in the user's cache,
        which one job on the machine downloads and checks. It blocks until the copy is there.

        Returns:
            The local directory. Releasing this one releases it too.

        Raises:
            Damaged: A file is not what was written. The next job builds the snapshot again.
            Misuse: Its client is closed.
            OSError: The store or the local disk failed.
        """
        if not is_remote(self):
            return self
        if self._copy is None or (self._copy._pin and self._copy._pin.released):
            self._copy = self._download()
        return self._copy

    def release(self) -> None:
        """Drops this directory's pin, so that `snapreg gc` may take the snapshot.

        Other directories of the same snapshot keep their pins. A second call does nothing, and so
        does a call in a forked child.
        """
        if self._pin:
            self._pin.release()
        if self._copy:
            self._copy.release()

    def _download(self) -> Directory:
        from snapreg._datasets import downloads  # which makes Directories in its turn

        return downloads.local_copy(self)

    def _cached(self) -> Directory:
        """The same snapshot and pin, at the place of a copy in the cache."""
        self._copy = self._copy or self._download()
        moved = Directory(self._copy)
        vars(moved).update(vars(self))
        return moved

    def __copy__(self) -> Directory:
        return self

    def __deepcopy__(self, memo: object) -> Directory:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"snapshot": self.snapshot}
