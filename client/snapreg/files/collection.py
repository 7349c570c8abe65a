"""Frees space under a root: `plan` decides what can go, and `collect` deletes it."""

import time
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import PurePosixPath

from snapreg._client import Client
from snapreg._common import display
from snapreg._common.states import state_name
from snapreg._datasets import layout
from snapreg._datasets.findings import Finding, in_parallel
from snapreg._storage import trees
from snapreg._storage.paths import StrPath
from snapreg._storage.roots import Root, open_root
from snapreg.errors import InUse, NotFound
from snapreg.v1 import resources_pb2 as pb

__all__ = ["Plan", "collect", "plan"]

KEEP_LABEL = "keep"

_AHEAD = "complete on disk, but unfinished in the registry; run `snapreg import`"


@dataclass(frozen=True)
class Plan:
    root: Root
    findings: list[Finding]  # "delete", "kept", "spared", "left" or "failed"
    snapshots: dict[str, pb.Snapshot]  # by id, as they were when it was made


def plan(
    registry: Client,
    root: StrPath,
    *,
    unused_for: timedelta | None = None,
    max_size: int | None = None,
) -> Plan:
    """Changes nothing. A finalized snapshot goes only if `unused_for` or `max_size` says so."""
    where = open_root(root)
    # Directories first: each had its claim before it was made, so the registry's list will have it.
    present = trees.children(where)
    volume = where.volume()
    if volume is None:
        raise NotFound(f"{where.uri} is not a snapreg root, or is not mounted")
    owners = _owners(registry, volume, present)
    pinned = {snapshot.id for snapshot in registry.list_snapshots(volume=volume, pinned=True)}

    def judge(directory: str) -> Finding:
        snapshot, uri = owners.get(directory), f"{where.uri}/{directory}"
        try:
            if not present.get(directory, True):
                return Finding("left", uri, "a link or a file, which snapreg did not make")
            if directory.startswith(layout.UNREGISTERED):
                return Finding("left", uri, layout.UNREGISTERED_NOTE)
            if not layout.DIRECTORY.fullmatch(directory):  # it may be vast, so it is not measured
                return Finding("left", uri, "snapreg did not make it")
            if snapshot is None:
                size = sum(trees.inventory(where, directory).values())
                return Finding("left", uri, "the registry does not know it", size)
            return _judge(registry, where, snapshot, snapshot.id in pinned)
        except OSError as error:
            return Finding("failed", uri, str(error))

    others = (name for name, is_directory in present.items() if _is_reported(name, is_directory))
    findings = in_parallel("planning", judge, sorted({*owners, *others}))
    snapshots = {snapshot.id: snapshot for snapshot in owners.values()}
    return Plan(where, _evict(findings, snapshots, unused_for, max_size), snapshots)


def collect(registry: Client, planned: Plan) -> list[Finding]:
    """The plan's findings, with each "delete" turned into "deleted", "spared" or "failed"."""

    def carry_out(finding: Finding) -> Finding:
        if finding.outcome != "delete":
            return finding
        try:
            return _delete(registry, planned.root, planned.snapshots[finding.snapshot_id], finding)
        except InUse as error:
            return replace(finding, outcome="spared", detail=str(error))
        except OSError as error:
            return replace(finding, outcome="failed", detail=str(error))

    return in_parallel("deleting", carry_out, planned.findings)


def _is_reported(name: str, is_directory: bool) -> bool:
    return not name.startswith(".") if is_directory else bool(layout.DIRECTORY.fullmatch(name))


def _owners(registry: Client, volume: str, present: dict[str, bool]) -> dict[str, pb.Snapshot]:
    """The snapshot that each of snapreg's directories belongs to."""
    owners: dict[str, pb.Snapshot] = {}
    for snapshot in registry.list_snapshots(volume=volume):
        directory = layout.directory_of(snapshot)
        ours = layout.is_ours(snapshot) if snapshot.finalized_at else snapshot.HasField("writer")
        # One whose directory has gone still counts towards its volume's size until it is deleted.
        if ours and (directory in present or snapshot.state == pb.SNAPSHOT_STATE_INVALID):
            owners.setdefault(directory, snapshot)  # the newest, if import has adopted it
    return owners


def _judge(registry: Client, root: Root, snapshot: pb.Snapshot, pinned: bool) -> Finding:
    directory = layout.directory_of(snapshot)
    finding = partial(Finding.about, snapshot, uri=f"{root.uri}/{directory}")
    size = snapshot.total_bytes
    if not snapshot.finalized_at:
        size = sum(trees.inventory(root, directory).values())
    if reason := ("pinned by a job" if pinned else _protection(registry, root, snapshot)):
        return finding("spared", detail=reason, size=size)
    if snapshot.state == pb.SNAPSHOT_STATE_FINALIZED:
        return finding("kept")
    written, strays = _sort_files(registry, root, snapshot)
    if strays and not written and snapshot.state == pb.SNAPSHOT_STATE_DELETED:
        return finding("left", detail=_stray_note(strays), size=sum(strays.values()))
    detail = state_name(snapshot.state) + (snapshot.reason and f": {snapshot.reason}")
    return finding("delete", detail=detail, size=sum(written.values()))


def _protection(registry: Client, root: Root, snapshot: pb.Snapshot) -> str | None:
    if snapshot.finalized_at:
        labelled = KEEP_LABEL in map(str.lower, snapshot.labels)
        kept = labelled and snapshot.state != pb.SNAPSHOT_STATE_DELETED
        return f"labelled {KEEP_LABEL}" if kept else None
    if snapshot.state == pb.SNAPSHOT_STATE_WRITING:
        return "being written"
    if layout.is_marked(root, layout.directory_of(snapshot)):
        return _AHEAD
    # Its build may still be running. It will find that it lost the claim, and tidy up by itself.
    if registry.get_snapshot(snapshot.id).execution.state == pb.EXECUTION_STATE_LIVE:
        return "abandoned, but its writer is still running"
    return None


def _evict(
    findings: list[Finding],
    snapshots: dict[str, pb.Snapshot],
    unused_for: timedelta | None,
    max_size: int | None,
) -> list[Finding]:
    """Turns "kept" into "delete" as the limits demand, least recently used first."""
    now = time.time_ns() // 1000
    total = sum(f.bytes for f in findings if f.outcome in ("kept", "spared"))
    kept = [snapshots[f.snapshot_id] for f in findings if f.outcome == "kept"]
    reasons = {}
    for snapshot in sorted(kept, key=lambda s: (s.used_at, s.created_at)):
        idle = max(0, now - snapshot.used_at)
        if unused_for is not None and timedelta(microseconds=idle) >= unused_for:
            reasons[snapshot.id] = f"unused for {display.duration(idle)}"
        elif max_size is not None and total > max_size:
            reasons[snapshot.id] = f"least recently used, {display.age(snapshot.used_at, now)}"
        else:
            break
        total -= snapshot.total_bytes
    return [
        replace(f, outcome="delete", detail=reasons[f.snapshot_id])
        if f.snapshot_id in reasons
        else f
        for f in findings
    ]


def _delete(registry: Client, root: Root, snapshot: pb.Snapshot, planned: Finding) -> Finding:
    directory = layout.directory_of(snapshot)
    written, strays = _sort_files(registry, root, snapshot)  # what cannot be read is not retired
    reason = snapshot.reason or planned.detail
    registry.delete(snapshot.id, reason, if_unused_since=snapshot.used_at)
    if layout.COMPLETE in written:  # first, so that import never meets half of the data
        trees.prune(root, directory, {layout.COMPLETE})
    trees.prune(root, directory, written.keys() - {layout.COMPLETE})
    detail = planned.detail + (f"; {_stray_note(strays)}" if strays else "")
    return replace(planned, outcome="deleted", detail=detail)


def _sort_files(
    registry: Client, root: Root, snapshot: pb.Snapshot
) -> tuple[dict[str, int], dict[str, int]]:
    """The sizes of the files in its directory: those that its job wrote, and the strays."""
    known = {layout.DESCRIPTION, layout.COMPLETE}
    if snapshot.file_count:
        for file in registry.get_snapshot(snapshot.id, files=True).snapshot.files:
            # Its parents too: the job may have made a link to a directory.
            path = PurePosixPath(layout.DATA, file.path)
            while path.name and str(path) not in known:
                known.add(str(path))
                path = path.parent
    written, strays = {}, {}
    for name, size in trees.inventory(root, layout.directory_of(snapshot)).items():
        # An unfinished attempt has no list of files, so all of its data counts as the job's.
        if name in known or (not snapshot.finalized_at and name.startswith(f"{layout.DATA}/")):
            written[name] = size
        else:
            strays[name] = size
    return written, strays


def _stray_note(strays: dict[str, int]) -> str:
    more = f" and {len(strays) - 1:,} more" if len(strays) > 1 else ""
    return f"snapreg did not write {min(strays)!r}{more}, and leaves that"
