"""Checks the files of every finalized snapshot under a root, and invalidates the damaged."""

import time
from functools import partial

from snapreg._client import Client
from snapreg._datasets import layout, reuse
from snapreg._datasets.findings import Finding, in_parallel
from snapreg._storage import trees
from snapreg._storage.paths import StrPath
from snapreg._storage.roots import Root, open_root
from snapreg.errors import Error, NotFound
from snapreg.files.importing import _imported as imported
from snapreg.v1 import resources_pb2 as pb

__all__ = ["verify"]

Placed = tuple[Root, pb.Snapshot]  # the snapshot's `path` is relative to the root


def verify(registry: Client, root: StrPath, *, deep: bool = False) -> list[Finding]:
    """Each is "whole", "damaged", "left" or "failed". Trouble in looking invalidates nothing."""
    where, finalized = open_root(root), pb.SNAPSHOT_STATE_FINALIZED
    volume = where.volume() if trees.children(where) else None
    found: dict[str, Placed] = {}
    if volume:
        listed = registry.list_snapshots(volume=volume, state=finalized)
        found = {snapshot.id: (where, snapshot) for snapshot in listed if snapshot.path}
    for parent, snapshot in imported.under(registry, trees.resolve(root), state=finalized):
        found[snapshot.id] = parent, snapshot
    if not volume and not found:
        raise NotFound(f"{where.uri} is not a snapreg root, or is not mounted")

    findings = in_parallel("checking", partial(_check, registry, deep), list(found.values()))
    suspects = [found[f.snapshot_id] for f in findings if f.outcome == "damaged"]
    time.sleep(
        max((reuse.grace_left(snapshot, time.time()) for _, snapshot in suspects), default=0)
    )
    second_looks = in_parallel("checking again", partial(_convict, registry, deep), suspects)
    return [f for f in findings if f.outcome != "damaged"] + list(filter(None, second_looks))


def _finding(placed: Placed, outcome: str, detail: str = "") -> Finding:
    root, snapshot = placed
    return Finding.about(snapshot, outcome, trees.child(root, snapshot.path).uri, detail)


def _check(registry: Client, deep: bool, placed: Placed) -> Finding:
    root = placed[0]
    snapshot = registry.get_snapshot(placed[1].id, files=True).snapshot
    damage = imported.damage if imported.is_imported(snapshot) else reuse.damage
    try:
        if problem := damage(root, snapshot):
            return _finding(placed, "damaged", problem)
        if not snapshot.files and not layout.is_ours(snapshot):
            return _finding(placed, "left", "it was registered with no list of files")
        if deep:
            return _compare_checksums(root, snapshot)
    except (OSError, Error) as error:
        return _finding(placed, "failed", str(error))
    return _finding(placed, "whole")


def _compare_checksums(root: Root, snapshot: pb.Snapshot) -> Finding:
    detail = ""
    for file in snapshot.files:
        now = file.checksum and root.checksum(f"{snapshot.path}/{file.path}")
        if not now or now.partition(":")[0] != file.checksum.partition(":")[0]:
            detail = "sizes only: it has no checksums to compare"
        elif now != file.checksum:
            return _finding((root, snapshot), "damaged", f"{file.path!r} has other contents")
    return _finding((root, snapshot), "whole", detail)


def _convict(registry: Client, deep: bool, placed: Placed) -> Finding | None:
    """Looks again, and invalidates. None if a collection has taken the snapshot meanwhile."""
    root, snapshot = placed
    finding = _check(registry, deep, placed)
    if finding.outcome != "damaged":
        return finding
    try:
        mounted = bool(trees.children(root)) and (
            imported.is_imported(snapshot) or root.volume() == snapshot.volume
        )
    except (OSError, Error):
        mounted = False
    if not mounted:
        return _finding(placed, "failed", f"{root.uri} is empty or gone: is it mounted?")
    if imported.is_imported(snapshot):
        retired = imported.retire(registry, snapshot, finding.detail)
    else:
        retired = registry.invalidate(snapshot.id, finding.detail[:250])
        layout.unmark(snapshot, root)
    return None if retired.state == pb.SNAPSHOT_STATE_DELETED else finding
