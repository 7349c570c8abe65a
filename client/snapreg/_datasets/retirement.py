"""Retires a snapshot, reports it damaged, or brings it back: in the registry and in its directory.

A retired snapshot was invalidated on purpose. That is permanent and holds in every copy of the
root. It is also marked in the directory, so that restoring the registry cannot undo it.

A damaged snapshot is one whose files a process failed to find as recorded, in one place. Its entry
is `recoverable`, and whoever finds the files intact may bring it back.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress

from snapreg._datasets import inspection, layout, volumes, wholes
from snapreg._datasets.inspection import Condition
from snapreg._rpc.client import RegistryClient
from snapreg._storage.base import Root
from snapreg._storage.roots import open_root
from snapreg.errors import Error, WrongState
from snapreg.v1 import resources_pb2 as pb

log = logging.getLogger("snapreg")

_REASON_LENGTH = 250


def is_retired(snapshot: pb.Snapshot) -> bool:
    ended = snapshot.state in (pb.SNAPSHOT_STATE_INVALID, pb.SNAPSHOT_STATE_DELETED)
    return ended and bool(snapshot.finalized_at) and not snapshot.recoverable


def may_come_back(snapshot: pb.Snapshot) -> bool:
    waiting = snapshot.recoverable or snapshot.state == pb.SNAPSHOT_STATE_DUPLICATE
    return waiting and layout.is_ours(snapshot)


def invalidate(
    registry: RegistryClient, snapshot_id: str, reason: str, root: Root | None = None
) -> pb.Snapshot:
    """Retires it, its entries in other copies of the root, and all that was made from them.

    Without a root, it marks the files at the location that the registry has.
    """

    def retire(each: str) -> pb.Snapshot:
        return registry._change_state("InvalidateSnapshot", snapshot_id=each, reason=reason)

    snapshot = retire(snapshot_id)
    pending = [snapshot]
    if wholes.is_whole(snapshot) and not root:  # or the next job would list the same parts again
        pending += map(retire, snapshot.inputs)
    seen = {each.id for each in pending}
    while pending:
        retired = pending.pop()
        _mark_everywhere(retired, root)
        for other in _the_same_or_made_from(registry, retired):
            if other.id not in seen and other.finalized_at:
                seen.add(other.id)
                pending.append(other if is_retired(other) else retire(other.id))
    return snapshot


def _the_same_or_made_from(
    registry: RegistryClient, snapshot: pb.Snapshot
) -> Iterator[pb.Snapshot]:
    """The same directory may have an entry in each copy of its root."""
    yield from registry.list_snapshots(made_from=snapshot.id)
    if layout.is_ours(snapshot):
        of_its_hash = registry.list_snapshots(graph_hash=snapshot.record.graph_hash)
        yield from (other for other in of_its_hash if other.path == snapshot.path)


def _mark_everywhere(snapshot: pb.Snapshot, root: Root | None) -> None:
    """In this root, and at the location that the registry has."""
    if not layout.is_ours(snapshot):
        return
    try:
        if root:
            mark_retired(root, snapshot)
        if not root or root.uri != volumes.root_uri(snapshot):
            place = open_root(volumes.root_uri(snapshot))
            if not (root or place.children()) and snapshot.state != pb.SNAPSHOT_STATE_DELETED:
                raise FileNotFoundError("its root cannot be seen from here")
            mark_retired(place, snapshot)
    except (OSError, Error) as error:
        log.warning(
            "could not mark %s as invalid (%s). The next job that asks for it will.",
            snapshot.uri,
            error,
        )


def mark_retired(root: Root, snapshot: pb.Snapshot) -> None:
    directory = layout.directory_of(snapshot)
    names = root.children(directory)
    if layout.DESCRIPTION in names and layout.RETIRED not in names:
        root.create(f"{directory}/{layout.RETIRED}")
    if layout.COMPLETE in names:
        root.unlink(f"{directory}/{layout.COMPLETE}")


def report(
    registry: RegistryClient, root: Root, snapshot: pb.Snapshot, condition: Condition
) -> pb.Snapshot:
    """Tells the registry of a problem, so that the next job builds the key again."""
    reason = condition.problem[:_REASON_LENGTH]
    if condition.retired:
        return invalidate(registry, snapshot.id, reason, root)
    if condition.altered and layout.is_ours(snapshot):
        layout.add_mark(root, layout.directory_of(snapshot), layout.SUSPECT)
    for made in registry.list_snapshots(made_from=snapshot.id, state=pb.SNAPSHOT_STATE_FINALIZED):
        if wholes.is_whole(made):
            report(registry, root, made, Condition(problem=f"its part {snapshot.path}: {reason}"))
    return registry._change_state(
        "InvalidateSnapshot", snapshot_id=snapshot.id, reason=reason, recoverable=True
    )


def recover(registry: RegistryClient, root: Root, entry: pb.Snapshot) -> pb.Snapshot | None:
    """Brings back a snapshot that `may_come_back`, if it is intact here."""
    if not layout.has_mark(root, layout.directory_of(entry), layout.COMPLETE):
        return None
    snapshot = registry.get_snapshot(entry.id, files=True).snapshot
    # Whoever found it damaged may have been unable to leave a mark, so every file is read.
    if may_come_back(snapshot) and _is_intact(root, snapshot):
        with suppress(WrongState):
            return registry._change_state(
                "RecoverSnapshot", snapshot_id=snapshot.id, if_revision=snapshot.revision
            )
    return None


def _is_intact(root: Root, snapshot: pb.Snapshot) -> bool:
    # The quick look spares reading a whole's other parts when one is missing.
    if wholes.is_whole(snapshot) and not inspection.inspect(root, snapshot).intact:
        return False
    return inspection.inspect(root, snapshot, deep=True, deep_parts=True).intact


def recover_key(registry: RegistryClient, root: Root, graph_hash: str, volume: str) -> bool:
    """Before a build: whether an earlier snapshot of the key could be brought back instead."""
    for earlier in registry.list_snapshots(graph_hash=graph_hash, volume=volume, page_size=20):
        with suppress(OSError):  # a build needs nothing from it
            if is_retired(earlier):
                if layout.is_ours(earlier):  # whoever retired it may not have reached this root
                    mark_retired(root, earlier)
            elif may_come_back(earlier) and recover(registry, root, earlier):
                return True
        if is_retired(earlier):
            break
    return False
