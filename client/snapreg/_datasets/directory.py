"""What `materialize` returns."""

from typing import Any

from snapreg._rpc.session import Pin
from snapreg.v1.resources_pb2 import Snapshot


class Directory(str):
    """The path or URL of a snapshot's files. It is a `str`, so anything that takes one will do.

    The snapshot is pinned until `release` is called or the client closes, whatever becomes of this
    object. A pickled copy holds no pin and no credentials.

    Attributes:
        snapshot: The registry's entry, with its list of files.
    """

    snapshot: Snapshot
    _pin: Pin | None = None

    @classmethod
    def _of(cls, location: str, snapshot: Snapshot, pin: Pin | None) -> "Directory":
        directory = cls(location)
        directory.snapshot, directory._pin = snapshot, pin
        return directory

    def release(self) -> None:
        """Drops this directory's pin, so that `snapreg gc` may take the snapshot.

        Other directories of the same snapshot keep their pins. A second call does nothing, and so
        does a call in a forked child.
        """
        if self._pin:
            self._pin.release()

    def __getstate__(self) -> dict[str, Any]:
        return {"snapshot": self.snapshot}
