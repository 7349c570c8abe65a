"""Rebuilds the registry's entries from snapreg's own directories."""

from functools import partial

from snapreg._client import Client
from snapreg._datasets import layout
from snapreg._datasets.findings import Finding, in_parallel
from snapreg._storage import trees
from snapreg._storage.roots import MARKER, Root
from snapreg.errors import Damaged, Error, InvalidArgument, LeaseLost, WrongState
from snapreg.files.importing import _batches as batches
from snapreg.v1 import resources_pb2 as pb
from snapreg.v1.registry_pb2 import FinalizeSnapshotRequest


def import_root(registry: Client, root: Root, directories: list[str]) -> list[Finding]:
    try:
        volume = root.volume()
    except (OSError, Error) as error:
        return [Finding("failed", root.uri, str(error))]
    if volume is None:
        advice = (
            f"it has lost its marker: write a new, unique word to {MARKER}/id, and import again"
        )
        return [Finding("failed", root.uri, advice)]

    known: dict[str, pb.Snapshot] = {}
    for stored in registry.list_snapshots(volume=volume):
        known.setdefault(layout.directory_of(stored), stored)  # the newest, if it was adopted
    examined = in_parallel("reading", partial(_examine, root, known), directories)
    findings = [item for item in examined if isinstance(item, Finding)]

    new = []
    whole = [item for item in examined if isinstance(item, pb.Snapshot)]
    for snapshot in _winners_first(whole):
        before = known.get(layout.directory_of(snapshot))
        if before and (finished := _finalize(registry, snapshot)):
            findings.append(finished)
            continue
        if before or snapshot.volume != volume:
            _adopt(snapshot, volume)
        new.append(snapshot)
    return findings + batches.register(registry, new)


def _examine(root: Root, known: dict[str, pb.Snapshot], directory: str) -> pb.Snapshot | Finding:
    """The snapshot to register, if there is one."""
    uri, stored = f"{root.uri}/{directory}/{layout.DATA}", known.get(directory)
    if stored and stored.finalized_at:
        return batches.finding_for(stored, uri, "known")
    try:
        if not layout.is_marked(root, directory):
            size = sum(trees.inventory(root, directory).values())
            return Finding("unfinished", uri, "not marked complete, so not imported", size)
        snapshot = layout.description(root, directory)
        if problem := root.damage(snapshot.path, snapshot.files):
            raise Damaged(problem)
        snapshot.uri = uri
    except (Damaged, ValueError) as error:  # ValueError: a name that no file or URI can have
        return Finding("damaged", uri, str(error))
    except (OSError, Error) as error:
        return Finding("failed", uri, str(error))
    snapshot.record.finalized = True
    return snapshot


def _winners_first(snapshots: list[pb.Snapshot]) -> list[pb.Snapshot]:
    """The newest of each key must come before its rivals. Otherwise they keep their old order."""
    oldest_first = sorted(snapshots, key=lambda snapshot: snapshot.created_at)
    newest = {snapshot.record.graph_hash: snapshot.id for snapshot in oldest_first}
    return sorted(oldest_first, key=lambda s: s.id != newest[s.record.graph_hash])


def _finalize(registry: Client, snapshot: pb.Snapshot) -> Finding | None:
    """Repeats a finalize that a restored registry has forgotten. None if it is too late."""
    wanted = FinalizeSnapshotRequest.DESCRIPTOR.fields_by_name
    fields = {field.name: value for field, value in snapshot.ListFields() if field.name in wanted}
    try:
        stored = registry.finalize(snapshot.id, **fields)
    except (LeaseLost, WrongState):
        return None
    except InvalidArgument as error:
        return Finding("damaged", snapshot.uri, f"the registry refused it: {error}")
    return batches.finding_for(stored, snapshot.uri, "imported")


def _adopt(snapshot: pb.Snapshot, volume: str) -> None:
    if snapshot.volume != volume:
        for file in snapshot.files:
            if file.checksum.startswith("etag:"):  # a copy of an object may get another tag
                file.checksum = ""
    snapshot.id, snapshot.volume = layout.adopted_id(snapshot.id, volume), volume
