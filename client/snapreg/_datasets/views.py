"""Gives a job the recorded files and no others, after a reader has added some of its own."""

import time
from collections.abc import Iterable
from contextlib import suppress

from snapreg._common.parallel import each
from snapreg._datasets import inspection, layout, volumes
from snapreg._datasets.inspection import Condition
from snapreg._storage.base import Root
from snapreg.v1.resources_pb2 import Snapshot


def clean_location(root: Root, snapshot: Snapshot, condition: Condition) -> str | None:
    """Its data, or else the newest view if that is still clean, or else a new view.

    None if no view can be made, since the root is read-only or has no links.
    """
    if not condition.has_additions:
        return root.locate(snapshot.path)
    directory = layout.directory_of(snapshot)
    # Its links may name the root, so a view serves only the place at which it was made.
    place = volumes.digest(root.uri)
    if newest := _newest(condition.names).get(place):
        seen = Condition(condition.names)
        with suppress(OSError):
            inspection.compare(root, f"{directory}/{newest}", snapshot, seen)
            if not (seen.problem or seen.has_additions):
                return root.locate(f"{directory}/{newest}")
    view = f"{directory}/view-{time.time_ns():016x}{place}"
    try:
        root.make_directory(view)
        each(lambda f: root.link(f"{view}/{f.path}", f"{snapshot.path}/{f.path}"), snapshot.files)
    except OSError:
        with suppress(OSError):
            root.remove(view)
        return None
    return root.locate(view)


def superseded(names: Iterable[str]) -> set[str]:
    """The views among these names that no job will be given again."""
    views = set(filter(layout.VIEW.fullmatch, names))
    return views - set(_newest(views).values())


def _newest(names: Iterable[str]) -> dict[str, str]:
    """By the place at which each was made."""
    return {name[-16:]: name for name in sorted(names) if layout.VIEW.fullmatch(name)}
