"""Keeps the registry's locations true after a root has moved."""

import socket
from collections import defaultdict
from contextlib import suppress

from snapreg._datasets import layout, volumes
from snapreg._rpc.client import RegistryClient
from snapreg._storage.base import Root
from snapreg._storage.roots import MARKER, open_root
from snapreg.errors import Error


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


def follow(registry: RegistryClient, root: Root, volume: str) -> tuple[list[str], bool]:
    """Relocates what is here, and no longer where the registry says.

    Returns the places that the root has left, and whether it is still at another.
    """
    elsewhere = defaultdict(list)
    for snapshot in registry.list_snapshots(volume=volume):
        if layout.is_ours(snapshot) and volumes.root_uri(snapshot) != root.uri:
            elsewhere[volumes.root_uri(snapshot)].append(snapshot)
    gone = [uri for uri in elsewhere if not _holds(uri, volume)]
    if gone:
        here = root.children()
        moved = [s.id for uri in gone for s in elsewhere[uri] if layout.directory_of(s) in here]
        registry._relocate(moved, root.uri)
    return gone, len(gone) < len(elsewhere)


def _holds(uri: str, volume: str) -> bool:
    """A URL from the registry is not opened: it may name any host, and get this job's secrets."""
    try:
        place = open_root(uri)
        return place.own_name() is None and volumes.current(place) == volume
    except (OSError, Error):
        return False


def _note(uri: str) -> str:
    return f"{MARKER}/seen-{volumes.digest(uri)}"
