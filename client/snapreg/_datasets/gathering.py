"""Gets many datasets: reuses those that exist, builds those that are free, and only then waits."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Literal

from snapreg._datasets import building, layout, progress, reuse
from snapreg._datasets.building import Recipe
from snapreg._rpc import claims
from snapreg._rpc.link import LONG_PATIENCE
from snapreg._rpc.operations import Operations
from snapreg._rpc.steps import Plan, work
from snapreg._storage.roots import Root
from snapreg.errors import Busy, InvalidArgument, LeaseLost, Unavailable
from snapreg.v1.registry_pb2 import ClaimSnapshotRequest
from snapreg.v1.resources_pb2 import Snapshot

log = logging.getLogger("snapreg")

OnUnavailable = Literal["raise", "compute"]

# While waiting for one part, how often to look whether another has lost its writer.
_GLANCE_SECONDS = 5.0


def gather(
    ops: Operations,
    root: Root,
    recipes: Sequence[Recipe],
    timeout: float | None,
    on_unavailable: OnUnavailable,
) -> Plan[list[Snapshot]]:
    """A whole, pinned snapshot for each recipe."""
    if on_unavailable not in ("raise", "compute"):
        raise InvalidArgument('on_unavailable: must be "raise" or "compute"')
    claims.check_timeout(timeout)
    hashes = [layout.graph_hash_of(recipe.key) for recipe in recipes]
    volume = yield from work(lambda: root.volume(create=True))
    gathering = _Gathering(ops, root, volume or "", timeout, on_unavailable)
    with closing(gathering.display):
        yield from gathering.get_all(dict(zip(hashes, recipes, strict=True)))
    return [gathering.found[graph_hash] for graph_hash in hashes]


class _Gathering:
    def __init__(
        self,
        ops: Operations,
        root: Root,
        volume: str,
        timeout: float | None,
        on_unavailable: OnUnavailable,
    ) -> None:
        self._ops = ops
        self._root = root
        self._volume = volume
        self._wait_left = math.inf if timeout is None else timeout
        self._may_go_alone = on_unavailable == "compute"
        self._alone = False
        self._patience = ops.settings.timeout
        self._taken_over: set[str] = set()
        self.display = progress.Display()
        self.found: dict[str, Snapshot] = {}

    def get_all(self, recipes: dict[str, Recipe]) -> Plan[None]:
        while True:
            busy = []
            for graph_hash, recipe in recipes.items():
                if problem := (yield from self._get(graph_hash, recipe, wait=0)):
                    busy.append((graph_hash, problem))
            if not busy:
                return
            graph_hash, problem = busy[0]
            if self._wait_left <= 0:
                raise problem
            wait = _GLANCE_SECONDS if busy[1:] else math.inf
            yield from self._get(graph_hash, recipes[graph_hash], wait)

    def _get(self, graph_hash: str, recipe: Recipe, wait: float) -> Plan[Busy | None]:
        while graph_hash not in self.found:
            if self._alone:
                self.found[graph_hash] = yield from building.build_unregistered(self._root, recipe)
                continue
            try:
                attempt = yield from self._claim(graph_hash, recipe, min(wait, self._wait_left))
                self.display.close()
                if not attempt.granted:
                    yield from self._reuse(attempt.snapshot)
            except Busy as busy:
                return busy
            except Unavailable as error:
                self._go_alone(error)
                continue
            if attempt.granted:  # outside the `try`: an error from the build is the caller's own
                yield from self._build(recipe, attempt)
        return None

    def _claim(self, graph_hash: str, recipe: Recipe, wait: float) -> Plan[claims.Attempt]:
        def show(holder: Snapshot) -> None:
            title = f"waiting for {claims.writer_of(holder)} to build {recipe.title}"
            self.display.show(title, holder.writer.progress)

        request = ClaimSnapshotRequest(
            graph_hash=graph_hash,
            volume=self._volume,
            name=recipe.name,
            labels=recipe.labels,
            ingredients=getattr(recipe.key, "ingredients", None),
            include_files=True,
        )
        link, execution, started = self._ops.link, self._ops.execution, time.monotonic()
        patience = min(self._patience, self._wait_left + self._ops.settings.timeout)
        try:
            return (yield from claims.acquire(link, execution, request, wait, show, patience))
        finally:
            if wait:
                self._wait_left = max(0, self._wait_left - (time.monotonic() - started))
            if not self._may_go_alone:  # from here on there is work to lose, so sit out an outage
                self._patience = LONG_PATIENCE

    def _reuse(self, snapshot: Snapshot) -> Plan[None]:
        if problem := (yield from reuse.checked(self._ops, self._root, snapshot)):
            log.warning("snapshot %s will be rebuilt: %s", snapshot.id, problem)
        else:
            self.found[snapshot.record.graph_hash] = snapshot

    def _build(self, recipe: Recipe, attempt: claims.Attempt) -> Plan[None]:
        graph_hash = attempt.snapshot.record.graph_hash
        try:
            built = yield from building.build(self._root, recipe, attempt)
            try:
                if (yield from building.finalize(self._root, built, attempt, self._patience)):
                    self.found[graph_hash] = attempt.snapshot
            except Unavailable as error:
                self._go_alone(error)
                self.found[graph_hash] = built
                self._ops.execution.pin_later(built.id)
                yield from attempt.leave(error)
        except BaseException as error:
            lost = isinstance(error, LeaseLost) and attempt.lost
            yield from attempt.leave(error)
            # Only once, or two jobs that keep stalling could take the key from each other forever.
            if not lost or graph_hash in self._taken_over:
                raise
            self._taken_over.add(graph_hash)
            log.warning("%s", error)

    def _go_alone(self, error: Unavailable) -> None:
        if not self._may_go_alone:
            raise error
        log.warning("%s Going on without it.", error)
        self._alone = True
