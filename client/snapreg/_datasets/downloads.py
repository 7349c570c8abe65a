"""Copies of snapshots under URLs, in a cache that is just another root."""

import os
import shutil
from contextlib import nullcontext, suppress
from functools import partial

from snapreg._common import limits, values
from snapreg._common.parallel import each
from snapreg._common.parts import PART_OF_LABEL, is_part
from snapreg._datasets import adoption, deleting, layout, planning, progress, retirement, volumes
from snapreg._datasets.building import Recipe
from snapreg._datasets.directory import Directory
from snapreg._datasets.getting import get_all
from snapreg._datasets.inspection import Condition
from snapreg._rpc.client import RegistryClient
from snapreg._rpc.default import default_session
from snapreg._storage import checksums
from snapreg._storage.base import Root
from snapreg._storage.cache import cache_directory
from snapreg._storage.roots import open_root
from snapreg._storage.sealed import COPY_LABEL
from snapreg.errors import Damaged, InvalidArgument, Misuse, NotFound, TransientError
from snapreg.v1.resources_pb2 import Snapshot

_MOST_BYTES = 100 * 10**9
_DISK_SHARE = 5  # a fifth of the disk, if that is less
_TRIM_SHARE = 20  # a trim lists the whole cache, so it makes room for a twentieth at a time

_room: dict[str, int] = {}  # what this process may still add to each cache before it trims again
_announced: set[str] = set()  # the datasets in parts whose download this process has shown


def local_copy(directory: Directory) -> Directory:
    snapshot = directory.snapshot
    session, root = directory._source or (
        default_session(),
        open_root(directory.rsplit("/", snapshot.path.count("/") + 1)[0]),
    )
    if session.closed:
        raise Misuse("local() needs the directory's client, which pins the copy, to be open")
    registry, cache = RegistryClient._on(session), open_root(cache_directory("snapshots"))
    # A key of its own, or `lookup` would send other machines to this one's cache.
    key = f"copy-{snapshot.id or snapshot.path}"
    download = partial(_download, registry, root, snapshot, cache)
    labels, is_announced = {COPY_LABEL: snapshot.id}, False
    original = snapshot.labels.get(PART_OF_LABEL) or snapshot.name or snapshot.path[:16]
    if is_part(snapshot):  # there may be thousands: lists leave them out, and one line will do
        labels[PART_OF_LABEL] = original
        is_announced = original in _announced
        _announced.add(original)
    name = f"copy of {original}".encode()[: limits.KEY_BYTES].decode(errors="ignore")
    recipe = Recipe(key, download, name, labels, downloads=original)
    offline = not snapshot.finalized_at
    with progress.muted() if is_announced else nullcontext():
        return get_all(registry, cache, [recipe], None, "compute" if offline else "raise")[0]


def _download(
    registry: RegistryClient, root: Root, snapshot: Snapshot, cache: Root, into: str
) -> None:
    if snapshot.finalized_at:
        try:
            snapshot = registry.get_snapshot(snapshot.id, files=True).snapshot
        except NotFound:  # a pickled directory may have come from another registry
            snapshot = layout.description(root, layout.directory_of(snapshot))
        _make_room(registry, cache, snapshot.total_bytes)
    files = {file.path: file for file in snapshot.files}

    def fetch(name: str) -> str:
        """Downloads one file, and says what is wrong with it, if anything."""
        file, copy = files[name], f"{into}/{name}"
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        try:
            root.download(f"{snapshot.path}/{name}", copy)
        except FileNotFoundError:
            if root.exists(f"{snapshot.path}/{name}"):  # it is the cache that has gone
                raise
            return f"{name!r} is missing"
        ours = file.checksum.startswith(checksums.PREFIX)
        if os.path.getsize(copy) != file.size or (
            ours and checksums.of_file(copy) != file.checksum
        ):
            return f"{name!r} has other contents"
        return ""

    if problem := next(filter(None, each(fetch, [*files], 8)), None):
        if snapshot.finalized_at:
            retirement.report(registry, root, snapshot, Condition(problem=problem, altered=True))
        raise Damaged(f"{snapshot.uri} is damaged, and the next job builds it again: {problem}")


def _make_room(registry: RegistryClient, cache: Root, needed: int) -> None:
    """Removes the copies that have gone unused the longest. Those in use always stay."""
    if needed > _room.get(cache.uri, -1):
        limit = _limit(cache)
        _room[cache.uri] = room = max(needed, limit // _TRIM_SHARE)
        with suppress(OSError, TransientError):
            # Copies made through another registry take up room too.
            adoption.adopt(registry, cache, volumes.history(cache))
            deleting.collect(registry, planning.plan(registry, cache, None, max(0, limit - room)))
    _room[cache.uri] -= needed


def _limit(cache: Root) -> int:
    if given := os.environ.get("SNAPREG_CACHE_SIZE", "").strip():
        try:
            return values.size(given)
        except ValueError as error:
            raise InvalidArgument(f"SNAPREG_CACHE_SIZE: {error}") from None
    return min(_MOST_BYTES, shutil.disk_usage(cache.location).total // _DISK_SHARE)
