"""Checks the files of every finalized snapshot under a root, and invalidates the damaged."""

import time
from functools import partial

from snapreg._client import Client
from snapreg._datasets import inspection, layout, moves, retirement, volumes
from snapreg._datasets.findings import Finding, in_parallel
from snapreg._storage.base import Root
from snapreg._storage.paths import StrPath
from snapreg._storage.roots import StorageOptions, open_root
from snapreg.errors import Error, NotFound, TransientError
from snapreg.files.importing import _imported as imported
from snapreg.v1 import resources_pb2 as pb

__all__ = ["verify"]

_Placed = tuple[Root, pb.Snapshot]  # the snapshot's `path` is relative to the root


def verify(
    registry: Client, root: StrPath, *, deep: bool = False, storage_options: StorageOptions = None
) -> list[Finding]:
    """Checks a root's files. Trouble in looking invalidates nothing.

    Args:
        registry: The client to ask.
        root: A directory or an fsspec URL.
        deep: Read every file, and not only those whose time or version has changed.
        storage_options: For fsspec, if the root is a URL.

    Returns:
        A finding for each snapshot: "whole", "damaged", "left" or "failed".

    Raises:
        NotFound: It is not a snapreg root, or is not mounted.
    """
    where, finalized = open_root(root, storage_options), pb.SNAPSHOT_STATE_FINALIZED
    volume = volumes.current(where) if where.children() else None
    found: dict[str, _Placed] = {}
    if volume:
        listed = registry.list_snapshots(volume=volume, state=finalized)
        found = {snapshot.id: (where, snapshot) for snapshot in listed if snapshot.path}
    for parent, snapshot in imported.under(registry, where.resolved(), state=finalized):
        found[snapshot.id] = parent, snapshot
    if not volume and not found:
        raise NotFound(f"{where.uri} is not a snapreg root, or is not mounted")

    first_looks = in_parallel("checking", partial(_check, registry, deep, False), [*found.values()])
    findings = list(filter(None, first_looks))
    suspects = [found[f.snapshot_id] for f in findings if f.outcome == "damaged"]
    time.sleep(max((inspection.grace_left(s, time.time()) for _, s in suspects), default=0))
    second_looks = in_parallel("checking again", partial(_check, registry, deep, True), suspects)
    return [f for f in findings if f.outcome != "damaged"] + list(filter(None, second_looks))


def _check(registry: Client, deep: bool, final: bool, placed: _Placed) -> Finding | None:
    """Only the `final` look invalidates. None if a collection has taken the snapshot meanwhile."""
    root = placed[0]
    snapshot = registry.get_snapshot(placed[1].id, files=True).snapshot
    finding = partial(Finding.about, snapshot, uri=f"{root.uri.rstrip('/')}/{snapshot.path}")
    is_imported = imported.is_imported(snapshot)
    try:
        condition = inspection.inspect(root, snapshot, deep=deep)
        if is_imported:
            condition.problem = imported.rewritten(root, snapshot) or condition.problem
        if not condition.problem:
            if not snapshot.files and not layout.is_ours(snapshot):
                return finding("left", detail="it was registered with no list of files")
            note = "sizes only: it has no checksums to compare"
            return finding("whole", detail=note if condition.unchecked else "")
        if not root.children() or not (is_imported or snapshot.volume in volumes.history(root)):
            return finding("failed", detail=f"{root.uri} is empty or gone: is it mounted?")
        if final and moves.is_only_in_another_copy(root, snapshot):
            return finding("left", detail="it is only in another copy of this root")
    except TransientError:
        raise
    except (OSError, Error) as error:
        return finding("failed", detail=str(error))
    if final:
        if is_imported:
            snapshot = imported.retire(registry, snapshot, condition.problem)
        else:
            snapshot = retirement.report(registry, root, snapshot, condition)
    gone = snapshot.state == pb.SNAPSHOT_STATE_DELETED
    return None if gone else finding("damaged", detail=condition.problem)
