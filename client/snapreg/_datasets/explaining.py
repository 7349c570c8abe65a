"""Logs why a job has to build. It never fails the job, and costs it a few short calls at most."""

import logging
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from google.protobuf.message import Message

from snapreg._common import display, misses
from snapreg._common.parts import PART_OF_LABEL
from snapreg._datasets import layout, progress
from snapreg._datasets.building import Recipe
from snapreg._keys.digests import digest_json
from snapreg._keys.keys import NAMED_FILES, Key
from snapreg._rpc.client import RegistryClient
from snapreg.errors import NotFound
from snapreg.v1.registry_pb2 import GetSnapshotRequest, ListSnapshotsRequest
from snapreg.v1.resources_pb2 import Snapshot

log = logging.getLogger("snapreg")

_SECONDS = 1.0


def explain(registry: RegistryClient, recipe: Recipe, volume: str, claimed_at: int = 0) -> None:
    """`claimed_at` is the `created_at` of the job's own claim, if it holds one."""
    if not recipe.name or recipe.downloads or not progress.log.isEnabledFor(logging.INFO):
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
        if name != wanted.name and not (earlier and _same_inputs(wanted, earlier)):
            earlier = _moved_part(registry, wanted, name) or earlier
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
    return misses.previous(wanted, _ask(registry, "ListSnapshots", request).snapshots)


def _moved_part(registry: RegistryClient, wanted: Snapshot, name: str) -> Snapshot | None:
    """The part that an earlier whole had at this index, if it has the same inputs.

    A part's label keeps the index at which it was built, even if a later whole moves it.
    """
    request = ListSnapshotsRequest(name=name, page_size=misses.LOOK_BACK)
    index = int(wanted.labels[misses.PART_LABEL])
    wholes = [s for s in _ask(registry, "ListSnapshots", request).snapshots if s.inputs[index:]]
    if not wholes:
        return None
    mine = {*wanted.ingredients.items()}
    closest = min(wholes, key=lambda whole: len(mine - {*whole.ingredients.items()}))
    with suppress(NotFound):  # it may have been pruned
        ask = GetSnapshotRequest(snapshot_id=closest.inputs[index])
        part: Snapshot = _ask(registry, "GetSnapshot", ask).snapshot
        if _same_inputs(wanted, part):
            return part
    return None


def _same_inputs(part: Snapshot, other: Snapshot) -> bool:
    return part.ingredients.get("inputs") == other.ingredients.get("inputs")


def _ask(registry: RegistryClient, method: str, request: Message) -> Any:
    return registry._run(registry._session.call(method, request, timeout=_SECONDS))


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
