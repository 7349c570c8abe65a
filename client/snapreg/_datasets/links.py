"""Links from a build into other snapshots of its root, which make those its inputs."""

from contextlib import suppress

from snapreg._datasets import layout
from snapreg._rpc import claims
from snapreg._rpc.client import RegistryClient
from snapreg._rpc.session import Pin
from snapreg._storage.base import Root
from snapreg.errors import Error
from snapreg.v1.registry_pb2 import ClaimSnapshotRequest


class LinkedInputs:
    """Pins each input until `close`. By then the finalized snapshot keeps it from collection."""

    def __init__(self, registry: RegistryClient, root: Root, volume: str) -> None:
        self._registry = registry
        self._root = root
        self._volume = volume
        self._ids: dict[str, str | None] = {}  # by directory; None if it cannot be an input
        self._pins: list[Pin] = []

    @property
    def ids(self) -> list[str]:
        return list(filter(None, self._ids.values()))

    def may_stay(self, target: str) -> bool:
        """A link into another root is copied, since the two may be moved apart."""
        top = self._root.resolved().locate("")
        directory, _, inside = target.removeprefix(top).partition("/")
        if not target.startswith(top) or inside.partition("/")[0] != layout.DATA:
            return False
        if directory not in self._ids:
            self._ids[directory] = None
            with suppress(Error):
                self._ids[directory] = self._pin(directory)
        return self._ids[directory] is not None

    def close(self) -> None:
        for pin in self._pins:
            pin.release()

    def _pin(self, directory: str) -> str | None:
        graph_hash = layout.description(self._root, directory).record.graph_hash
        request = ClaimSnapshotRequest(graph_hash=graph_hash, volume=self._volume, reuse_only=True)
        attempt = self._registry._run(claims.acquire(self._registry._session, request, 0))
        self._pins += filter(None, [attempt.pin])
        return attempt.snapshot.id if layout.directory_of(attempt.snapshot) == directory else None
