"""Sorts what is in a snapshot's directory: snapreg's to delete, or somebody else's to keep."""

import posixpath
import re
from typing import NamedTuple

from snapreg._datasets import layout
from snapreg._storage.base import Entry, Root
from snapreg.v1.resources_pb2 import Snapshot

# What readers write beside the data and can make again: the caches of `datasets` and of Python.
_CACHES = re.compile(r"(.*/)?(cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow|__pycache__/[^/]*\.pyc)")


class Contents(NamedTuple):
    """By name within the directory."""

    ours: dict[str, Entry]
    strays: dict[str, Entry]

    @property
    def size(self) -> int:
        return data_bytes(self.ours)

    @property
    def stray_note(self) -> str:
        more = f" and {len(self.strays) - 1:,} more" if len(self.strays) > 1 else ""
        return f"snapreg did not write {min(self.strays)!r}{more}, and leaves that"


def sort(root: Root, snapshot: Snapshot) -> Contents:
    """Takes a snapshot that came with its file list."""
    recorded: set[str] = set()
    for file in snapshot.files:
        path = file.path  # and its parents, since the job may have made a link to a directory
        while path not in recorded:
            recorded.add(path)
            path = posixpath.dirname(path)
    contents = Contents({}, {})
    for name, entry in root.listing(layout.directory_of(snapshot)).items():
        first, _, inside = name.partition("/")
        if first == layout.DATA or layout.VIEW.fullmatch(first):
            # An unfinished attempt has no list of files, so all of its data counts as the job's.
            ours = not snapshot.finalized_at or inside in recorded or _CACHES.fullmatch(inside)
        else:
            ours = name in (layout.DESCRIPTION, layout.READS) or layout.MARK.fullmatch(name)
        (contents.ours if ours else contents.strays)[name] = entry
    return contents


def data_bytes(entries: dict[str, Entry]) -> int:
    """Without the description, and with the links in views as nothing."""

    def counts(name: str) -> bool:
        first, _, inside = name.partition("/")
        if first.startswith("view-"):
            return entries.get(f"{layout.DATA}/{inside}") != entries[name]
        return name not in (layout.DESCRIPTION, layout.READS)

    return sum(size for name, (size, _) in entries.items() if counts(name))
