"""Checks a snapshot's files before a job trusts them."""

import socket
import time

from snapreg._datasets import layout, retirement
from snapreg._rpc.client import RegistryClient
from snapreg._storage.roots import Root
from snapreg.errors import Damaged, Error, NotFound
from snapreg.v1.resources_pb2 import Snapshot

# How long after a finalize its files may still be out of sight. NFS clients cache for a minute.
GRACE_SECONDS = 60.0
SAME_HOST_GRACE_SECONDS = 3.0


def damage(root: Root, snapshot: Snapshot) -> str | None:
    """What is wrong with a snapshot that came with its file list, if anything."""
    if not snapshot.files and layout.is_ours(snapshot):
        described = root.exists(f"{layout.directory_of(snapshot)}/{layout.DESCRIPTION}")
        return None if described else "its directory is missing"
    return root.damage(snapshot.path, snapshot.files)


def grace_left(snapshot: Snapshot, now: float) -> float:
    """How much longer the files of a snapshot just finalized may rightly be out of sight."""
    if not snapshot.HasField("writer"):
        return 0
    here = snapshot.writer.host == socket.gethostname()
    age = max(0, now - snapshot.finalized_at / 1e6)
    return max(0, (SAME_HOST_GRACE_SECONDS if here else GRACE_SECONDS) - age)


def checked(registry: RegistryClient, root: Root, snapshot: Snapshot) -> str | None:
    """Invalidates a snapshot that has just been pinned if it is damaged, and says how it is."""
    if not snapshot.path:
        raise Error(f"snapshot {snapshot.id} was registered with no path under {root.uri}")
    # Pinning has just set `used_at`, so that is the time by the server's clock.
    deadline = time.monotonic() + grace_left(snapshot, snapshot.used_at / 1e6)
    while (problem := (damage(root, snapshot))) and time.monotonic() < deadline:
        time.sleep(0.25)
    if problem is None:
        layout.mark(root, snapshot)  # its writer may have died before marking it
    elif (root.volume()) != snapshot.volume:
        raise Damaged(f"{root.uri} was emptied or unmounted while this job was using it")
    else:
        layout.unmark(snapshot, root)
        retirement.invalidate(registry, snapshot.id, problem[:250])
    return problem


def existing(registry: RegistryClient, root: Root, graph_hash: str) -> Snapshot:
    """Pins and checks a snapshot that this job could not rebuild."""
    volume = root.volume()
    if volume is None:
        raise NotFound(f"{root.uri} holds no snapshots")
    snapshot = registry.reuse(graph_hash, volume=volume, files=True)
    if problem := (checked(registry, root, snapshot)):
        raise Damaged(f"snapshot {snapshot.id} is damaged, and now invalid: {problem}")
    return snapshot
