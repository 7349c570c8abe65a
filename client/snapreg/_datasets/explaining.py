"""Logs why a job has to build. It never fails the job, and costs it one short call."""

import logging
import sys
from collections import defaultdict
from collections.abc import Sequence

from snapreg._common import display, misses
from snapreg._common.parts import PART_OF_LABEL
from snapreg._datasets import layout, progress
from snapreg._datasets.building import Recipe
from snapreg._keys.digests import digest_json
from snapreg._keys.keys import NAMED_FILES, Key
from snapreg._rpc.client import RegistryClient
from snapreg.v1.registry_pb2 import ListSnapshotsRequest
from snapreg.v1.resources_pb2 import Snapshot

log = logging.getLogger("snapreg")

_SECONDS = 1.0


def explain(registry: RegistryClient, recipe: Recipe, volume: str, claimed_at: int = 0) -> None:
    """`claimed_at` is the `created_at` of the job's own claim, if it holds one."""
    if not recipe.name or not progress.log.isEnabledFor(logging.INFO):
        return
    try:
        wanted = Snapshot(
            name=recipe.name,
            labels=recipe.labels,
            volume=volume,
            ingredients=getattr(recipe.key, "ingredients", None),
            created_at=claimed_at or sys.maxsize,
        )
        wanted.record.graph_hash = graph_hash = layout.graph_hash_of(recipe.key)
        name = recipe.labels.get(PART_OF_LABEL, recipe.name)
        earlier = _previous(registry, wanted)
        if not earlier and name != wanted.name:  # the dataset never had so many parts
            wanted.name = name
            wanted.ClearField("labels")
            earlier = _previous(registry, wanted)
        # Keys that are plain text have no ingredients, and so nothing to tell.
        if earlier and (wanted.ingredients or earlier.record.graph_hash == graph_hash):
            why = misses.explain(wanted, earlier)
            progress.say(display.printable(f"cannot reuse {name!r} ({earlier.id[:8]}). {why}"))
    except Exception:
        log.debug("could not explain the miss of %s", recipe.title, exc_info=True)


def _previous(registry: RegistryClient, wanted: Snapshot) -> Snapshot | None:
    request = ListSnapshotsRequest(
        name=wanted.name,
        labels=misses.part_labels(wanted),
        created_before=wanted.created_at,
        page_size=misses.LOOK_BACK,
    )
    page = registry._run(registry._session.call("ListSnapshots", request, timeout=_SECONDS))
    return misses.previous(wanted, page.snapshots)


def of_whole(parts: Sequence[Key]) -> dict[str, str]:
    """A whole's ingredients are its parts'. Like a key, it names its files only if they are few."""
    digests = defaultdict[str, dict[str, None]](dict)
    for part in parts:
        for name, digest in part.ingredients.items():
            digests[name][digest] = None
    files = {name for name in digests if name.startswith("file ")}
    return {
        name: digest_json([*each]) if len(each) > 1 else next(iter(each))
        for name, each in digests.items()
        if name not in files or len(files) <= NAMED_FILES
    }
