"""Brings the registry into line with snapreg's own directories under one root."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

from snapreg._datasets import batches, inspection, layout, retirement, volumes
from snapreg._datasets.catalog import Catalog
from snapreg._datasets.findings import Finding, failure, in_parallel
from snapreg._rpc.client import RegistryClient
from snapreg._storage.base import Root
from snapreg.errors import Damaged, Error, InvalidArgument, LeaseLost, WrongState
from snapreg.v1 import resources_pb2 as pb
from snapreg.v1.registry_pb2 import FinalizeSnapshotRequest

_Entries = dict[str, pb.Snapshot]  # by directory


def entries(registry: RegistryClient, names: Iterable[str]) -> _Entries:
    """The newest entry of each directory, from the newest of these volumes that has one."""
    found: _Entries = {}
    for volume in reversed(list(names)):
        for stored in registry.list_snapshots(volume=volume):
            if layout.is_ours(stored) if stored.finalized_at else stored.HasField("writer"):
                found.setdefault(layout.directory_of(stored), stored)
    return found


def split(registry: RegistryClient, root: Root, volume: str) -> None:
    """Makes a copy of a root a volume of its own, with all that it holds."""
    names = volumes.history(root)
    if names[-1] == volume:
        # Registered first, or a job that starts meanwhile would build what is here already.
        adopt(registry, root, [*names, volumes.successor(root, volume)])
        volumes.leave(root, volume)


def adopt(
    registry: RegistryClient, root: Root, names: Sequence[str], only: Sequence[str] | None = None
) -> list[Finding]:
    """Registers directories under the last of `names`, which are the root's volumes."""
    directories = only or list(filter(layout.DIRECTORY.fullmatch, root.children()))
    volume, known = names[-1], entries(registry, names)
    catalog = Catalog(
        registry, sum(d not in known or known[d].volume != volume for d in directories)
    )
    examine = partial(_examine, registry, root, volume, known, catalog)
    examined = in_parallel("reading", examine, directories, cacheable=True)
    findings = [item for item in examined if isinstance(item, Finding)]
    whole = _winners_first([item for item in examined if isinstance(item, pb.Snapshot)])

    # A directory has another id on each volume. This maps all of them to its id on this one, so
    # that `inputs` can be rewritten.
    ids = {
        d.rpartition("-")[2]: stored.id for d, stored in known.items() if stored.volume == volume
    }
    new = []
    for snapshot in whole:
        before = known.get(layout.directory_of(snapshot))
        if before and before.volume == volume and (finished := _finalize(registry, snapshot)):
            findings.append(finished)
            continue
        if before or snapshot.volume != volume:
            ids[snapshot.id] = layout.adopted_id(snapshot.id, volume)
            snapshot.id, snapshot.volume = ids[snapshot.id], volume
        new.append(snapshot)
    ids |= {layout.adopted_id(own, name): now for own, now in ids.items() for name in names}
    for snapshot in new:
        snapshot.inputs[:] = [ids.get(source, source) for source in snapshot.inputs]
    return findings + batches.register(registry, new)


def _examine(
    registry: RegistryClient,
    root: Root,
    volume: str,
    known: _Entries,
    catalog: Catalog,
    directory: str,
) -> pb.Snapshot | Finding:
    """The snapshot to register, if there is one."""
    uri, stored = f"{root.uri}/{directory}/{layout.DATA}", known.get(directory)
    try:
        if (
            stored
            and stored.finalized_at
            and (stored.volume == volume or retirement.is_retired(stored))
        ):
            return _reconcile(registry, root, stored, uri)
        names = root.children(directory)
        if layout.RETIRED in names:
            return Finding("left", uri, "invalid, as its directory records")
        if layout.COMPLETE not in names:
            size = sum(size for size, _ in root.listing(directory).values())
            return Finding("unfinished", uri, "not marked complete, so not imported", size)
        snapshot = layout.description(root, directory)
        of_its_hash = catalog.with_hash(snapshot.record.graph_hash)
        if any(
            other.path == snapshot.path and retirement.is_retired(other) for other in of_its_hash
        ):
            return Finding("left", uri, "it was invalidated in another copy of this root")
        if snapshot.volume != volume:
            for file in snapshot.files:
                if file.checksum.startswith("etag:"):  # a copy of an object may get another tag
                    file.checksum = ""
        if problem := inspection.inspect(root, snapshot).problem:
            raise Damaged(problem)
        snapshot.uri = uri
    except (Damaged, ValueError) as error:  # ValueError: a name that no file or URI can have
        return Finding("damaged", uri, str(error))
    except (OSError, Error) as error:
        return failure(uri, error)
    snapshot.record.finalized = True
    return snapshot


def _reconcile(registry: RegistryClient, root: Root, stored: pb.Snapshot, uri: str) -> Finding:
    """The directory and the registry may each know of a retirement that the other has missed."""
    if retirement.is_retired(stored):
        with suppress(OSError):
            retirement.mark_retired(root, stored)
    elif layout.has_mark(root, layout.directory_of(stored), layout.RETIRED):
        reason = "it was invalidated, as its directory records"
        stored = retirement.invalidate(registry, stored.id, reason, root)
    elif stored.recoverable and (back := retirement.recover(registry, root, stored)):
        return batches.finding_for(back, uri, "imported")
    return batches.finding_for(stored, uri, "known")


def _winners_first(snapshots: list[pb.Snapshot]) -> list[pb.Snapshot]:
    """The first of a key to be registered wins it, so each key's newest goes first."""
    oldest_first = sorted(snapshots, key=lambda snapshot: snapshot.created_at)
    newest = {snapshot.record.graph_hash: snapshot.id for snapshot in oldest_first}
    return sorted(oldest_first, key=lambda s: s.id != newest[s.record.graph_hash])


def _finalize(registry: RegistryClient, snapshot: pb.Snapshot) -> Finding | None:
    """Repeats a finalize that a restored registry has forgotten. None if it is too late."""
    wanted = FinalizeSnapshotRequest.DESCRIPTOR.fields_by_name
    fields = {field.name: value for field, value in snapshot.ListFields() if field.name in wanted}
    try:
        stored = registry.finalize(snapshot.id, **fields)
    except LeaseLost, WrongState:
        return None
    except InvalidArgument as error:
        return Finding("damaged", snapshot.uri, f"the registry refused it: {error}")
    return batches.finding_for(stored, snapshot.uri, "imported")
