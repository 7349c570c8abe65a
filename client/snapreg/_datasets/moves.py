"""Compares a root with where the registry says it is. It may have moved, or be a copy."""

import socket
from collections import defaultdict
from contextlib import suppress
from urllib.parse import urlsplit

from snapreg._datasets import inspection, layout, volumes
from snapreg._rpc.client import RegistryClient
from snapreg._storage.base import Root
from snapreg._storage.paths import is_remote
from snapreg._storage.roots import MARKER, open_root
from snapreg.errors import Error, InvalidArgument
from snapreg.v1.resources_pb2 import Snapshot


def follow_once(registry: RegistryClient, root: Root, volume: str) -> None:
    """`follow`, the first time that any job sees the root at this place.

    Hosts may mount one share at different paths, and must not keep moving it back and forth. So
    the marker has a note of each place, which goes only when the host that left it sees a move.
    """
    note = _note(root.uri)
    if root.exists(note):
        return
    gone, still_there = follow(registry, root, volume)
    host = socket.gethostname().encode()
    with suppress(OSError):
        for uri in gone:
            if root.exists(_note(uri)) and root.read(_note(uri)) == host:
                root.unlink(_note(uri))
        if not still_there:  # or this is a copy, whose original may yet go
            root.create(note, host, durable=False)


def follow(
    registry: RegistryClient, root: Root, volume: str, *, trusting: bool = False
) -> tuple[list[str], bool]:
    """Relocates what is here, and no longer where the registry says.

    Returns the places that the root has left, and whether it is still at another. With
    `trusting`, it also looks on other stores that the registry names.
    """
    elsewhere = defaultdict(list)
    for snapshot in registry.list_snapshots(volume=volume):
        if layout.is_ours(snapshot) and volumes.root_uri(snapshot) != root.uri:
            elsewhere[volumes.root_uri(snapshot)].append(snapshot)
    gone = [uri for uri in elsewhere if not _holds(uri, volume, None if trusting else root)]
    if gone:
        here = root.children()
        moved = [s.id for uri in gone for s in elsewhere[uri] if layout.directory_of(s) in here]
        registry._relocate(moved, root.uri)
    return gone, len(gone) < len(elsewhere)


def return_home(registry: RegistryClient, root: Root, snapshot: Snapshot) -> None:
    """Points the registry back at the place where a snapshot was made.

    A host that sees only a copy of the root, or another mount of it, takes that for a move.
    """
    strayed = layout.is_ours(snapshot) and volumes.root_uri(snapshot) != root.uri
    if strayed and volumes.was_made_at_this_place(root, layout.directory_of(snapshot)):
        registry._relocate([snapshot.id], root.uri)


def is_only_in_another_copy(root: Root, snapshot: Snapshot) -> bool:
    """Whether its absence here is no damage. Takes a snapshot that came with its file list."""
    if volumes.was_never_here(root, snapshot):
        return True
    return not root.children(layout.directory_of(snapshot)) and is_intact_elsewhere(root, snapshot)


def is_intact_elsewhere(root: Root, snapshot: Snapshot) -> bool:
    """At the location that the registry has, if that is a path other than this root's.

    A URL is not opened, since this job's credentials are not meant for it.
    """
    uri = volumes.root_uri(snapshot)
    if layout.is_ours(snapshot) and uri != root.uri and not is_remote(uri):
        with suppress(OSError, Error):
            place = open_root(uri)
            is_its_volume = volumes.current(place) == snapshot.volume
            return is_its_volume and inspection.inspect(place, snapshot).intact
    return False


def has_original(root: Root, snapshot: Snapshot) -> bool:
    """Whether the registry has it under another path, which still holds its volume."""
    uri = volumes.root_uri(snapshot)
    return uri != root.uri and not is_remote(uri) and _holds(uri, snapshot.volume, root)


def _holds(uri: str, volume: str, seen_from: Root | None) -> bool:
    """Whether the volume is still at this place.

    On another store than `seen_from` it is assumed to be: this job's credentials stay here.
    """
    try:
        place = open_root(uri)
        if (
            seen_from
            and place.own_name()
            and urlsplit(place.uri)[:2] != urlsplit(seen_from.uri)[:2]
        ):
            return True
        return bool(place.children()) and volumes.current(place) == volume
    except InvalidArgument:  # nor can this job open such URLs
        return True
    except OSError, Error:
        return False


def _note(uri: str) -> str:
    return f"{MARKER}/seen-{volumes.digest(uri)}"
