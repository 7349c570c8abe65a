"""Keeps what a build read beside its snapshot, and compares it before each reuse."""

from collections.abc import Sequence
from contextlib import suppress

from snapreg._datasets import layout
from snapreg._keys import reads
from snapreg._keys.keys import Key
from snapreg._storage.base import Root
from snapreg._storage.roots import MARKER
from snapreg.v1.resources_pb2 import Snapshot

_MEMO = f"{MARKER}/contents"


def shared_memo(root: Root, *, create: bool = False) -> str | None:
    """Where the jobs of a root share the digests of their input files, if they can."""
    if (path := root.local_path(_MEMO)) is not None:
        with suppress(OSError):  # the root may be read-only
            if create:
                root.make_directory(_MEMO)
            return path if root.exists(_MEMO) else None
    return None


def write(root: Root, snapshot: Snapshot, found: Sequence[reads.Read]) -> None:
    root.create(f"{layout.directory_of(snapshot)}/{layout.READS}", reads.encode(found))


def read(root: Root, snapshot: Snapshot) -> list[reads.Read] | None:
    try:
        return reads.decode(root.read(f"{layout.directory_of(snapshot)}/{layout.READS}"))
    except FileNotFoundError, ValueError, TypeError:
        return None


def further_key(root: Root, key: Key, snapshot: Snapshot) -> Key | None:
    """None if this job may reuse `key`'s snapshot. Else the key to ask for instead."""
    if not key.has_code or not layout.is_ours(snapshot):
        return None
    if (found := read(root, snapshot)) is None:  # nobody can tell what it was made from
        return key.further({"reads": snapshot.id})
    return reads.further_key(key, found, shared_memo(root))
