"""Carries out a collection's plan, and reports what really happened."""

from contextlib import suppress

from snapreg._datasets import (
    contents,
    inspection,
    layout,
    moves,
    planning,
    retirement,
    views,
    volumes,
)
from snapreg._datasets.findings import Finding, in_parallel
from snapreg._datasets.planning import Plan
from snapreg._datasets.presence import OtherRegistries
from snapreg._rpc.client import RegistryClient
from snapreg.errors import InUse, WrongState
from snapreg.v1 import resources_pb2 as pb


def collect(registry: RegistryClient, plan: Plan) -> list[Finding]:
    collector = _Collector(registry, plan)
    findings = list(plan.findings)
    waiting = [index for index, finding in enumerate(findings) if finding.snapshot_id]
    while waiting:
        # The registry refuses to delete an input before what was made from it.
        doomed = (findings[i].snapshot_id for i in waiting if findings[i].outcome == "delete")
        needed = {source for each in doomed for source in plan.snapshots[each].inputs}
        ready = [i for i in waiting if findings[i].snapshot_id not in needed] or waiting
        done = in_parallel("deleting", collector.carry_out, [findings[i] for i in ready])
        for index, finding in zip(ready, done, strict=True):
            findings[index] = finding
        waiting = sorted(set(waiting) - set(ready))
    collector.finish()
    return findings


class _Collector:
    def __init__(self, registry: RegistryClient, plan: Plan) -> None:
        self._registry = registry
        self._root = plan.root
        self._snapshots = plan.snapshots
        self._evicted = plan.evicted
        self._volumes = volumes.history(plan.root)
        self._others = OtherRegistries(registry, plan.root)
        self._to_restore: list[tuple[pb.Snapshot, pb.Snapshot]] = []  # see _restore_original

    def finish(self) -> None:
        for snapshot, deleted in reversed(self._to_restore):  # inputs first
            self._restore_original(snapshot, deleted)
        with suppress(OSError):
            self._others.tidy()

    def carry_out(self, finding: Finding) -> Finding:
        entry = self._snapshots[finding.snapshot_id]
        try:
            if finding.outcome == "delete":
                return self._delete(entry, finding)
            if finding.outcome == "recover":
                if moves.has_original(self._root, entry):  # whose own collection may be under way
                    return finding.but("spared", "its entry belongs to another copy of this root")
                if retirement.recover(self._registry, self._root, entry):
                    return finding.but("recovered", finding.detail)
                return finding.but("spared", "it changed, or a file has other contents")
            with suppress(OSError):  # it stays either way
                if retirement.is_retired(entry):
                    retirement.mark_retired(self._root, entry)
                elif finding.outcome == "kept":
                    self._drop_old_views(entry)
        except InUse as error:
            return finding.but("spared", str(error))
        except OSError as error:
            return finding.but("failed", str(error))
        return finding

    def _delete(self, entry: pb.Snapshot, planned: Finding) -> Finding:
        registry, root, directory = self._registry, self._root, layout.directory_of(entry)
        snapshot = registry.get_snapshot(entry.id, files=True).snapshot
        names = root.children(directory)
        self._check_unused(entry)
        if layout.RETIRED in names and not retirement.is_retired(snapshot):
            retirement.invalidate(registry, entry.id, planned.detail, root)
        is_sound = layout.COMPLETE in names and not retirement.is_retired(snapshot)
        may_be_back = is_sound and snapshot.recoverable and entry.id not in self._evicted
        if may_be_back and inspection.inspect(root, snapshot).intact:
            return planned.but("spared", "it has become whole since the plan was made")
        found = contents.sort(root, snapshot)  # if this fails, the entry stays as it is
        # The mark goes first, so that no job or import recovers what is about to be deleted.
        # This also shows whether the store allows deleting at all.
        root.unlink(f"{directory}/{layout.COMPLETE}")
        try:
            deleted = registry._change_state(
                "DeleteSnapshot",
                snapshot_id=entry.id,
                reason=entry.reason or planned.detail,
                if_unused_since=entry.used_at,
                recoverable=True,
            )
            # A job leaves its note and then looks for this mark, so one of the two sees the other.
            if layout.DESCRIPTION in names and layout.RETIRED not in names:
                layout.add_mark(root, directory, layout.DELETING, durable=False)
            self._check_unused(entry)
            data = {name for name in found.ours if "/" in name}
            root.prune(directory, data)
            root.prune(directory, {*found.ours, layout.DELETING} - data - {layout.COMPLETE})
        except OSError, InUse:
            if is_sound:
                self._undo(snapshot)
            raise
        if is_sound and snapshot.state == pb.SNAPSHOT_STATE_FINALIZED:
            if snapshot.inputs:  # while it stands, they cannot be deleted
                self._to_restore.append((snapshot, deleted))
            else:
                self._restore_original(snapshot, deleted)
        note = f"; {found.stray_note}" if found.strays else ""
        return planned.but("deleted", planned.detail + note, found.size)

    def _restore_original(self, snapshot: pb.Snapshot, deleted: pb.Snapshot) -> None:
        """A copy of a root shares its entries with the original, whose files are still there.

        The entry was deleted all the same, since only that keeps jobs from the files that go.
        """
        if moves.is_intact_elsewhere(self._root, snapshot):
            with suppress(InUse):
                self._recover(deleted)

    def _check_unused(self, entry: pb.Snapshot) -> None:
        """Looks for the jobs that `DeleteSnapshot` cannot see.

        They use another registry, or pinned the directory under an earlier volume of this root.
        """
        if user := self._others.user():
            raise InUse(user)
        if self._volumes[1:] and layout.directory_of(entry) in planning.pinned_directories(
            self._registry, self._volumes
        ):
            raise InUse("pinned by a job")

    def _undo(self, snapshot: pb.Snapshot) -> None:
        """If no file has gone after all, the snapshot goes on being served."""
        with suppress(OSError, InUse):
            now = self._registry.get_snapshot(snapshot.id).snapshot
            deleted = now.state == pb.SNAPSHOT_STATE_DELETED
            if retirement.is_retired(now) or (
                deleted and inspection.inspect(self._root, snapshot).problem
            ):
                return
            directory = layout.directory_of(snapshot)
            layout.add_mark(self._root, directory, layout.COMPLETE)
            self._root.unlink(f"{directory}/{layout.DELETING}")
            if deleted:
                self._recover(now)

    def _recover(self, entry: pb.Snapshot) -> pb.Snapshot:
        try:
            return self._registry._change_state(
                "RecoverSnapshot", snapshot_id=entry.id, if_revision=entry.revision
            )
        except WrongState as error:
            raise InUse(str(error)) from None

    def _drop_old_views(self, entry: pb.Snapshot) -> None:
        """Safe while nothing pins it: a job that starts later gets the newest view."""
        directory = layout.directory_of(entry)
        if not (old := views.superseded(self._root.children(directory))):
            return
        stored = self._registry.get_snapshot(entry.id, files=True)
        with suppress(InUse):
            self._check_unused(entry)
            if not stored.pinned_by:
                names = contents.sort(self._root, stored.snapshot).ours
                self._root.prune(directory, {n for n in names if n.partition("/")[0] in old})
