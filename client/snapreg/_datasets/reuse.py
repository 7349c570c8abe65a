"""Checks a snapshot's files before a job trusts them."""

import time
from contextlib import suppress

from snapreg._datasets import adoption, inspection, layout, moves, retirement, volumes
from snapreg._datasets.inspection import Condition
from snapreg._rpc.client import RegistryClient
from snapreg._storage.base import Root
from snapreg.errors import Damaged, Error
from snapreg.v1.resources_pb2 import Snapshot


def checked(registry: RegistryClient, root: Root, snapshot: Snapshot) -> Condition:
    """Looks at a snapshot that has just been pinned.

    If there is a problem, the registry no longer gives this snapshot for the root's volume, which
    may be a new one.
    """
    if not snapshot.path:
        raise Error(f"snapshot {snapshot.id} was registered with no path under {root.uri}")
    # Pinning has just set `used_at`, so that is the time by the server's clock.
    deadline = time.monotonic() + inspection.grace_left(snapshot, snapshot.used_at / 1e6)
    while (condition := inspection.inspect(root, snapshot)).problem:
        if condition.altered or time.monotonic() >= deadline:
            _act_on(registry, root, snapshot, condition)
            return condition
        time.sleep(0.25)
    if layout.is_ours(snapshot) and layout.COMPLETE not in condition.names:
        if layout.DELETING in condition.names:
            condition.problem = "`snapreg gc` has begun to delete it"
            _act_on(registry, root, snapshot, condition)
        else:
            mark_complete(root, snapshot)  # its writer died before it could
    return condition


def mark_complete(root: Root, snapshot: Snapshot) -> None:
    """It needs no flush: if the mark is lost, the next job to reuse the snapshot makes it again."""
    directory = layout.directory_of(snapshot)
    volumes.note_made(root, directory)
    layout.add_mark(root, directory, layout.COMPLETE, durable=False)


def _act_on(registry: RegistryClient, root: Root, snapshot: Snapshot, condition: Condition) -> None:
    names = volumes.history(root)
    if snapshot.volume not in names:
        raise Damaged(f"{root.uri} was emptied or unmounted while this job was using it")
    if moves.is_only_in_another_copy(root, snapshot):
        condition.problem = "it is only in another copy of this root"
        with suppress(OSError):  # if the marker cannot be written, the two stay one volume
            return adoption.split(registry, root, snapshot.volume)
    retirement.report(registry, root, snapshot, condition)
    return None
