"""The registry's entries for TensorFlow's directories.

Import leaves no marker, so such a directory's volume is the URL of its parent. Its entry carries
a label, by which it is found again from any directory above it.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

from snapreg._client import Client
from snapreg._datasets import batches, inspection
from snapreg._datasets.findings import Finding, failure, in_parallel
from snapreg._storage.base import Root
from snapreg.errors import Damaged, Error
from snapreg.files.importing import _tf_layouts as tf_layouts
from snapreg.v1 import resources_pb2 as pb

LABELS = {"imported": "tensorflow"}

_IDENTITY = "tensorflow_metadata"  # an ingredient
_CHANGED = "its files changed: "
_STANDING = (pb.SNAPSHOT_STATE_WRITING, pb.SNAPSHOT_STATE_FINALIZED, pb.SNAPSHOT_STATE_DUPLICATE)


def is_imported(snapshot: pb.Snapshot) -> bool:
    return _IDENTITY in snapshot.ingredients


def entries(registry: Client, **filters: Any) -> Iterator[pb.Snapshot]:
    return filter(is_imported, registry.list_snapshots(labels=LABELS, **filters))


def under(registry: Client, root: Root, **filters: Any) -> Iterator[tuple[Root, pb.Snapshot]]:
    """The entries at or below a resolved root, each after the parent of its directory."""
    prefix = f"{root.uri.rstrip('/')}/"
    for snapshot in entries(registry, **filters):
        if f"{snapshot.uri}/".startswith(prefix) and "/../" not in snapshot.uri:
            place = root.child(snapshot.uri[len(prefix) :]).parent()
            if place and place[1] == snapshot.path:
                yield place[0], snapshot


def damage(parent: Root, snapshot: pb.Snapshot) -> str | None:
    return rewritten(parent, snapshot) or inspection.inspect(parent, snapshot).problem or None


def rewritten(parent: Root, snapshot: pb.Snapshot) -> str | None:
    """A new save leaves the old one's files, so those alone would not tell."""
    try:
        if tf_layouts.identity(parent, snapshot.path) != snapshot.ingredients[_IDENTITY]:
            return "TensorFlow has written to the directory again"
    except Damaged as error:
        return str(error)
    return None


def retire(registry: Client, snapshot: pb.Snapshot, problem: str) -> pb.Snapshot:
    """Import takes the directory back if its files return."""
    end = registry.abort if snapshot.state == pb.SNAPSHOT_STATE_WRITING else registry.invalidate
    return end(snapshot.id, _CHANGED + problem[:200])


def import_trees(registry: Client, directories: list[Root]) -> list[Finding]:
    known = defaultdict(list)
    wanted = {directory.uri for directory in directories}
    for stored in entries(registry):
        if stored.uri in wanted:
            known[stored.uri].append(stored)
    examined = in_parallel("reading", partial(_examine, registry, known), directories)
    items = [item for items in examined for item in items]
    new = [item for item in items if isinstance(item, pb.Snapshot)]
    new.sort(key=lambda snapshot: snapshot.record.creation_timestamp)
    return [item for item in items if isinstance(item, Finding)] + batches.register(registry, new)


def _examine(
    registry: Client, known: dict[str, list[pb.Snapshot]], directory: Root
) -> list[pb.Snapshot | Finding]:
    """The snapshot to register, if there is one, and what to report."""
    uri, place = directory.uri, directory.parent()
    if place is None:
        return [Finding("failed", uri, "it is the top of its storage: move it into a directory")]
    try:
        try:
            snapshot = _describe(*place, uri)
        except (Damaged, UnicodeError) as error:
            _retire_stale(registry, place[0], known[uri])
            return [Finding("damaged", uri, str(error))]
        entry = _reconcile(registry, place[0], snapshot, known[uri])
        return [entry, *_orphans(directory, snapshot.record.run_id)]
    except (OSError, Error) as error:
        return [failure(uri, error)]


def _describe(parent: Root, name: str, uri: str) -> pb.Snapshot:
    identity = tf_layouts.identity(parent, name)
    snapshot = tf_layouts.describe(parent, name)
    snapshot.id = tf_layouts.digest(uri, identity)
    snapshot.volume = parent.own_name() or f"file://{parent.uri}"
    snapshot.uri, snapshot.path = uri, name
    # snapshot() names its directory after the hash, inside the one that the user named.
    by_hash = snapshot.format in (tf_layouts.SNAPSHOT, tf_layouts.LEGACY)
    snapshot.name = parent.uri.rpartition("/")[2] if by_hash else name
    snapshot.labels.update(LABELS)
    snapshot.ingredients[_IDENTITY] = identity
    return snapshot


def _damage(registry: Client, parent: Root, stored: pb.Snapshot) -> str | None:
    # The files of an unfinished write are still growing.
    files = stored.record.finalized
    return damage(parent, registry.get_snapshot(stored.id, files=files).snapshot)


def _retire_stale(registry: Client, parent: Root, known: list[pb.Snapshot]) -> dict[str, str]:
    """What was wrong with each entry that it retired, by id."""
    problems = {}
    for stored in known:
        if stored.state in _STANDING and (problem := _damage(registry, parent, stored)):
            retire(registry, stored, problem)
            problems[stored.id] = problem
    return problems


def _reconcile(
    registry: Client, parent: Root, snapshot: pb.Snapshot, known: list[pb.Snapshot]
) -> pb.Snapshot | Finding:
    problems = _retire_stale(registry, parent, known)
    same = next((s for s in known if s.ingredients == snapshot.ingredients), None)
    if same is None:
        return snapshot
    if not (same.id in problems or same.reason.startswith(_CHANGED)):
        return batches.finding_for(same, snapshot.uri, "known")
    # Only the old entry knows what the files were: a shorter set must not pass for the whole.
    if problem := _damage(registry, parent, same):
        return Finding.about(same, "damaged", snapshot.uri, problem)
    snapshot.id = tf_layouts.digest(same.id)
    return snapshot


def _orphans(directory: Root, run_id: str) -> Iterator[Finding]:
    for name, is_directory in directory.children().items():
        if is_directory and name != run_id and tf_layouts.RUN.fullmatch(name):
            size = sum(size for size, _ in directory.listing(name).values())
            yield Finding("orphan", f"{directory.uri}/{name}", "left by another write", size)
