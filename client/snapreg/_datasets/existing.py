"""Gets a dataset by its key alone, for a job that has no way to build it."""

from snapreg._datasets import (
    retirement,
    reuse,
    using,
    volumes,
)
from snapreg._datasets.directory import Directory
from snapreg._rpc import claims
from snapreg._rpc.client import RegistryClient
from snapreg._storage.base import Root
from snapreg.errors import Damaged, NotFound
from snapreg.v1.registry_pb2 import ClaimSnapshotRequest


def get_existing(registry: RegistryClient, root: Root, graph_hash: str) -> Directory:
    """A whole, pinned snapshot that this job could not build. Files added to it are not hidden."""
    while volume := volumes.current(root):
        request = ClaimSnapshotRequest(
            graph_hash=graph_hash, volume=volume, reuse_only=True, include_files=True
        )
        try:
            attempt = registry._run(claims.acquire(registry._session, request, 0))
        except NotFound:
            if retirement.recover_key(registry, root, graph_hash, volume):
                continue
            raise
        using.enter(registry, root, volume)
        snapshot = attempt.snapshot
        if not (problem := reuse.checked(registry, root, snapshot).problem):
            return using.directory(
                registry, root, root.locate(snapshot.path), snapshot, attempt.pin
            )
        using.give_back(registry, snapshot, attempt.pin, reuse_only=True)
        if volumes.current(root) == volume and not retirement.recover_key(
            registry, root, graph_hash, volume
        ):
            raise Damaged(f"snapshot {snapshot.id} is damaged, and now invalid: {problem}")
    raise NotFound(f"{root.uri} holds no snapshots")
