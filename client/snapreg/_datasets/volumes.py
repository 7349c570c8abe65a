"""A root's marker: what the registry calls this storage, and which snapshots were made in it.

A copy of a root starts as the same volume as its original. Once a job finds that the registry has
a snapshot that was never made here, its root becomes a volume of its own. The marker keeps each
name that the root has had, since jobs may still hold pins under an earlier one.
"""

import hashlib
import secrets
import time
from contextlib import suppress

from snapreg._datasets import layout
from snapreg._storage.base import Root
from snapreg._storage.roots import MARKER
from snapreg.errors import Damaged, Error
from snapreg.v1.resources_pb2 import Snapshot

_MADE = f"{MARKER}/made"
_WRITE_SECONDS = 3  # how long the job that created a file may take to fill it


def current(root: Root, *, create: bool = False) -> str | None:
    """None for a directory that was never used."""
    return names[-1] if (names := history(root, create=create)) else None


def history(root: Root, *, create: bool = False) -> list[str]:
    """Oldest first."""
    first = _read(root, "id")
    if first is None:
        first = _unmarked_name(root)
        if create:
            try:
                root.make_directory(MARKER)
                root.create(f"{MARKER}/id", f"{first or secrets.token_hex(16)}\n".encode())
            except PermissionError:
                if first is None:
                    raise
            first = _read(root, "id") or first
    names = [first] if first else []
    while names and root.exists(f"{MARKER}/left-{digest(names[-1])}"):
        names.append(successor(root, names[-1]))
    return names


def successor(root: Root, volume: str) -> str:
    """The name that this root is to have next. Of jobs that ask at once, one chooses it."""
    name = f"after-{digest(volume)}"
    if (found := _read(root, name)) is None:
        root.create(f"{MARKER}/{name}", f"{secrets.token_hex(16)}\n".encode())
    return found or successor(root, volume)


def leave(root: Root, volume: str) -> None:
    """From now on the root goes by its `successor`."""
    root.create(f"{MARKER}/left-{digest(volume)}")


def note_made(root: Root, directory: str) -> None:
    """Losing the note costs only a new volume, should the directory go missing too."""
    with suppress(OSError):
        root.make_directory(_MADE)
        root.create(f"{_MADE}/{directory}", digest(root.uri).encode(), durable=False)


def was_made_at_this_place(root: Root, directory: str) -> bool:
    with suppress(OSError):
        return root.read(f"{_MADE}/{directory}") == digest(root.uri).encode()
    return False


def was_never_here(root: Root, snapshot: Snapshot) -> bool:
    """Whether a snapshot, given with its files, was made in another copy of this root."""
    directory = layout.directory_of(snapshot)
    if not layout.is_ours(snapshot) or root.children(directory):
        return False
    # Before 0.3 there were neither stamps nor notes, so only its address can tell.
    if not any(file.stamp for file in snapshot.files) and root_uri(snapshot) == root.uri:
        return False
    return not root.exists(f"{_MADE}/{directory}")


def root_uri(snapshot: Snapshot) -> str:
    return snapshot.uri.removesuffix(f"/{snapshot.path}")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]


def _read(root: Root, name: str) -> str | None:
    deadline = time.monotonic() + _WRITE_SECONDS
    while True:
        try:
            if word := root.read(f"{MARKER}/{name}").decode("utf-8-sig").strip():
                return word if "://" in word else f"dir:{word}"
            problem: Exception = Damaged(
                f"{root.uri}/{MARKER}/{name} is empty. "
                "Put a unique word in it, then run `snapreg import`."
            )
        except FileNotFoundError:
            return None
        except PermissionError as error:  # its writer may be about to open it to the group
            problem = error
        if time.monotonic() > deadline:
            raise problem
        time.sleep(0.05)


def _unmarked_name(root: Root) -> str | None:
    """A URL is its own volume, spelt as its snapshots spell it, if it has any."""
    if (url := root.own_name()) is None:
        return None
    for directory in filter(layout.DIRECTORY.fullmatch, root.children()):
        with suppress(Error):
            stored = layout.description(root, directory).volume
            return stored if stored.partition("://")[2] == url.partition("://")[2] else url
    return url
