"""Recognizes a path or URL that lies in a sealed snapshot, from its directory alone."""

import functools
import json
import re
from typing import NamedTuple

from snapreg._storage.roots import open_root

DATA = "data"
DESCRIPTION = "snapshot.json"
VIEW = re.compile("view-[0-9a-f]{32}")  # links to the recorded files, and no others
DIRECTORY = re.compile(r"[0-9A-Za-z_]{1,24}-(?P<id>[0-9a-f]{32})")
COPY_LABEL = "copy_of"  # of a downloaded copy: the id of its original

_INSIDE = re.compile(rf"/{DIRECTORY.pattern}(?P<files>/{DATA}|/{VIEW.pattern})(?=/|$)")


class Held(NamedTuple):
    id: str
    content_digest: str  # empty in some that were sealed before 0.3
    top: str  # where its files are
    inside: str  # the rest of the path, with its leading slash


def holding(location: str) -> Held | None:
    """The snapshot that holds an absolute path or a URL, if one does. It follows no link."""
    found = _INSIDE.search(location)
    if not found or "/.." in location[found.end() :]:
        return None
    try:
        snapshot_id, content_digest = _identity(location[: found.start("files")])
    except FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError:
        return None  # it is still being built, or its files must speak for themselves
    top, inside = location[: found.end()], location[found.end() :]
    return Held(snapshot_id, content_digest, top, inside.rstrip("/"))


@functools.lru_cache(maxsize=4096)  # a description never changes
def _identity(directory: str) -> tuple[str, str]:
    fields = json.loads(open_root(directory).read(DESCRIPTION))["snapshot"]
    return fields.get("labels", {}).get(COPY_LABEL) or fields["id"], fields.get(
        "content_digest", ""
    )
