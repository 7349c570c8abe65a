"""Decides what a collection may take. It changes nothing."""

from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from snapreg._common.states import state_name
from snapreg._datasets import adoption, contents, eviction, inspection, layout, retirement, volumes
from snapreg._datasets.findings import Finding, in_parallel
from snapreg._datasets.presence import OtherRegistries
from snapreg._rpc.client import RegistryClient
from snapreg._storage.base import Root
from snapreg.errors import NotFound
from snapreg.v1 import resources_pb2 as pb

KEEP_LABEL = "keep"

_NEEDS_IMPORT = "complete on disk, but unfinished in the registry; run `snapreg import`"


@dataclass(frozen=True)
class Plan:
    """What a collection would do.

    Attributes:
        findings: One for each directory: "delete", "recover", "kept", "spared", "left" or "failed".
        snapshots: Their entries by id, as they were when the plan was made.
        evicted: The ids of those that are healthy, and go only for their age or the root's size.
    """

    root: Root
    findings: list[Finding]
    snapshots: dict[str, pb.Snapshot]
    evicted: set[str]


def plan(
    registry: RegistryClient, root: Root, unused_for: timedelta | None, max_size: int | None
) -> Plan:
    # List the root before the registry. A directory is made after its claim, so none is missed.
    present = root.children()
    if not (names := volumes.history(root)):
        raise NotFound(f"{root.uri} is not a snapreg root, or is not mounted")
    # An invalid entry with no directory counts towards its volume's size until it is deleted.
    owners = {
        directory: entry
        for directory, entry in adoption.entries(registry, names).items()
        if directory in present
        or (entry.state, entry.volume) == (pb.SNAPSHOT_STATE_INVALID, names[-1])
    }
    judge = _Judge(registry, root, names)

    def finding(directory: str) -> Finding:
        snapshot, uri = owners.get(directory), f"{root.uri}/{directory}"
        try:
            if not present.get(directory, True):
                return Finding("left", uri, "a link or a file, which snapreg did not make")
            if directory.startswith(layout.UNREGISTERED):
                return Finding("left", uri, layout.UNREGISTERED_NOTE)
            if not layout.DIRECTORY.fullmatch(directory):  # it may be vast, so it is not measured
                return Finding("left", uri, "snapreg did not make it")
            if snapshot is None:
                detail = "the registry does not know it; `snapreg import` would add it"
                return Finding("left", uri, detail, _size(root, directory))
            return judge.finding(snapshot, measure=max_size is not None)
        except OSError as error:
            return Finding("failed", uri, str(error))

    others = (name for name, is_directory in present.items() if _is_reported(name, is_directory))
    findings = in_parallel("planning", finding, sorted({*owners, *others}), cacheable=True)
    snapshots = {snapshot.id: snapshot for snapshot in owners.values()}
    healthy = {f.snapshot_id for f in findings if f.outcome in eviction.HEALTHY}
    findings = eviction.apply(registry, findings, snapshots, unused_for, max_size)
    evicted = {f.snapshot_id for f in findings if f.outcome == "delete"} & healthy
    findings = in_parallel("planning", judge.if_removable, findings, cacheable=True)
    return Plan(root, findings, snapshots, evicted)


def pinned_directories(registry: RegistryClient, names: list[str]) -> set[str]:
    return {
        layout.directory_of(snapshot)
        for volume in names
        for snapshot in registry.list_snapshots(volume=volume, pinned=True)
    }


def _is_reported(name: str, is_directory: bool) -> bool:
    return not name.startswith(".") if is_directory else bool(layout.DIRECTORY.fullmatch(name))


def _size(root: Root, directory: str) -> int:
    return contents.data_bytes(root.listing(directory))


class _Judge:
    """Decides on one snapshot at a time, before any limit of age or size applies."""

    def __init__(self, registry: RegistryClient, root: Root, names: list[str]) -> None:
        self._registry = registry
        self._root = root
        self._volume = names[-1]
        others = OtherRegistries(registry, root)
        self._other_user = others.user()
        self._heard_from_all_at = others.heard_from_all_at
        self._pinned = pinned_directories(registry, names)

    def finding(self, entry: pb.Snapshot, *, measure: bool) -> Finding:
        """With `measure`, a kept snapshot's size includes what readers have added."""
        root, directory = self._root, layout.directory_of(entry)
        about = partial(Finding.about, entry, uri=f"{root.uri}/{directory}")
        size = _size(root, directory) if measure or not entry.finalized_at else entry.total_bytes
        if reason := "pinned by a job" if directory in self._pinned else self._protection(entry):
            return about("spared", detail=reason, size=size)
        detail = state_name(entry.state) + (entry.reason and f": {entry.reason}")
        if entry.state == pb.SNAPSHOT_STATE_FINALIZED:
            if layout.has_mark(root, directory, layout.RETIRED):
                detail = "invalid, as its directory records"
            elif entry.volume == self._volume:
                return about("kept", size=size)
            else:
                return about("spared", detail=_NEEDS_IMPORT, size=size)
        snapshot = self._registry.get_snapshot(entry.id, files=True).snapshot
        # The registry's state may come from another copy of the root, or from a moment's trouble.
        if retirement.may_come_back(entry) and inspection.inspect(root, snapshot).intact:
            if entry.volume != self._volume:
                return about("spared", detail=_NEEDS_IMPORT, size=size)
            if entry.recoverable:
                return about("recover", detail=f"it is whole here, though {detail}", size=size)
            if not self._is_replaced(entry):
                return about("kept", detail="a duplicate of a snapshot that is not here", size=size)
        found = contents.sort(root, snapshot)
        if found.strays and not found.ours and entry.state == pb.SNAPSHOT_STATE_DELETED:
            return about("left", detail=found.stray_note, size=contents.data_bytes(found.strays))
        return about("delete", detail=detail, size=found.size)

    def if_removable(self, finding: Finding) -> Finding:
        """Takes back a "delete" that would not succeed, so that its entry stays as it is."""
        if finding.outcome == "delete":
            if self._other_user:
                return finding.but("spared", self._other_user)
            try:
                self._root.check_removable(finding.uri.rpartition("/")[2])
            except OSError as error:
                return finding.but("failed", str(error))
        return finding

    def _is_replaced(self, duplicate: pb.Snapshot) -> bool:
        """Whether its key has a snapshot that is intact here, or a later one that was retired."""
        key = duplicate.record.graph_hash
        for other in self._registry.list_snapshots(graph_hash=key, volume=duplicate.volume):
            if other.state == pb.SNAPSHOT_STATE_FINALIZED:
                winner = self._registry.get_snapshot(other.id, files=True).snapshot
                return not inspection.inspect(self._root, winner).problem
            if retirement.is_retired(other) and other.created_at > duplicate.created_at:
                return True
        return False

    def _protection(self, snapshot: pb.Snapshot) -> str | None:
        """Why it must stay though nothing pins it, if it must."""
        if snapshot.finalized_at:
            # A job may be reading what the registry had lost. It pins that at its next heartbeat.
            if not snapshot.HasField("writer") and snapshot.created_at > self._heard_from_all_at:
                return "just imported, and a running job has yet to say whether it uses it"
            labelled = KEEP_LABEL in map(str.lower, snapshot.labels)
            kept = labelled and snapshot.state != pb.SNAPSHOT_STATE_DELETED
            return f"labelled {KEEP_LABEL}" if kept else None
        if snapshot.state == pb.SNAPSHOT_STATE_WRITING:
            return "being written"
        if layout.has_mark(self._root, layout.directory_of(snapshot), layout.COMPLETE):
            return _NEEDS_IMPORT
        # Its build may still be running. It will find that it lost the claim, and tidy up.
        if self._registry.get_snapshot(snapshot.id).execution.state == pb.EXECUTION_STATE_LIVE:
            return "abandoned, but its writer is still running"
        return None
