"""Gives a job the recorded files and no others, after a reader has added some of its own."""

import os
import time
from contextlib import suppress

from snapreg._datasets import inspection, layout
from snapreg._datasets.inspection import Condition
from snapreg._storage.base import Root
from snapreg._storage.cache import cache_directory
from snapreg._storage.local import LocalRoot
from snapreg._storage.sealing import each
from snapreg.v1.resources_pb2 import Snapshot


def clean_location(root: Root, snapshot: Snapshot, condition: Condition) -> str:
    """Its data, or else the newest view if that is still clean, or else a new view."""
    if not condition.has_additions:
        return root.locate(snapshot.path)
    directory = layout.directory_of(snapshot)
    if newest := max(filter(layout.VIEW.fullmatch, condition.names), default=None):
        seen = Condition(condition.names)
        with suppress(OSError):
            inspection.compare(root, f"{directory}/{newest}", snapshot, seen)
            if not (seen.problem or seen.has_additions):
                return root.locate(f"{directory}/{newest}")
    name = f"view-{time.time_ns():016x}{os.urandom(8).hex()}"
    view, names = f"{directory}/{name}", [file.path for file in snapshot.files]
    try:
        root.make_directory(view)
        each(lambda file: root.link(f"{view}/{file}", f"{snapshot.path}/{file}"), names)
    except OSError:  # the root may be read-only, or have no links
        with suppress(OSError):
            root.remove(view)
        return _private_view(root, snapshot, name)
    return root.locate(view)


def _private_view(root: Root, snapshot: Snapshot, name: str) -> str:
    from multiprocessing.util import Finalize

    views = LocalRoot(str(cache_directory("views")))
    views.make_directory(name)
    Finalize(None, views.remove, (name,), exitpriority=0)
    for file in snapshot.files:
        source, target = f"{snapshot.path}/{file.path}", views.locate(f"{name}/{file.path}")
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if local := root.local_path(source):
            os.symlink(local, target)
        else:
            root.download(source, target)
    return views.locate(name)
