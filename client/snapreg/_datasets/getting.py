"""Gets many datasets: reuses those that exist, builds those that are free, and only then waits."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Literal

from snapreg._datasets import building, layout, progress, reuse
from snapreg._datasets.building import Recipe
from snapreg._datasets.directory import Directory
from snapreg._rpc import claims
from snapreg._rpc.client import Claim, RegistryClient
from snapreg._rpc.retries import OUTAGE_TIMEOUT
from snapreg._rpc.session import Pin
from snapreg._storage.roots import Root
from snapreg.errors import Busy, InvalidArgument, LeaseLost, Unavailable
from snapreg.v1.registry_pb2 import ClaimSnapshotRequest
from snapreg.v1.resources_pb2 import Snapshot

log = logging.getLogger("snapreg")

OnUnavailable = Literal["raise", "compute"]

# While waiting for one part, how often to look whether another has lost its writer.
_POLL_SECONDS = 5.0


def get_all(
    registry: RegistryClient,
    root: Root,
    recipes: Sequence[Recipe],
    timeout: float | None,
    on_unavailable: OnUnavailable,
) -> list[Directory]:
    """A whole, pinned snapshot for each recipe."""
    if on_unavailable not in ("raise", "compute"):
        raise InvalidArgument('on_unavailable: must be "raise" or "compute"')
    claims.check_timeout(timeout)
    hashes = [layout.graph_hash_of(recipe.key) for recipe in recipes]
    volume = root.volume(create=True)
    getter = _Getter(registry, root, volume or "", timeout, on_unavailable)
    with closing(getter.display):
        getter.get_all(dict(zip(hashes, recipes, strict=True)))
    return [getter.found[graph_hash] for graph_hash in hashes]


class _Getter:
    def __init__(
        self,
        registry: RegistryClient,
        root: Root,
        volume: str,
        timeout: float | None,
        on_unavailable: OnUnavailable,
    ) -> None:
        self._registry = registry
        self._root = root
        self._volume = volume
        self._wait_left = math.inf if timeout is None else timeout
        self._may_go_offline = on_unavailable == "compute"
        self._offline = False
        self._outage_timeout = registry._session.settings.timeout
        self._taken_over: set[str] = set()
        self.display = progress.Display()
        self.found: dict[str, Directory] = {}

    def get_all(self, recipes: dict[str, Recipe]) -> None:
        while True:
            busy = []
            for graph_hash, recipe in recipes.items():
                if problem := (self._get(graph_hash, recipe, wait=0)):
                    busy.append((graph_hash, problem))
            if not busy:
                return
            graph_hash, problem = busy[0]
            if self._wait_left <= 0:
                raise problem
            wait = _POLL_SECONDS if busy[1:] else math.inf
            self._get(graph_hash, recipes[graph_hash], wait)

    def _get(self, graph_hash: str, recipe: Recipe, wait: float) -> Busy | None:
        while graph_hash not in self.found:
            if self._offline:
                self._add(
                    graph_hash,
                    building.build_unregistered(self._registry, self._root, recipe),
                    None,
                )
                continue
            try:
                claim = self._claim(graph_hash, recipe, min(wait, self._wait_left))
                self.display.close()
                if not claim.granted:
                    self._reuse(claim)
            except Busy as busy:
                return busy
            except Unavailable as error:
                self._go_offline(error)
                continue
            if claim.granted:  # outside the `try`: an error from the build is the caller's own
                self._build(recipe, claim)
        return None

    def _claim(self, graph_hash: str, recipe: Recipe, wait: float) -> Claim:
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
        registry, started = self._registry, time.monotonic()
        outage_timeout = min(
            self._outage_timeout, self._wait_left + self._registry._session.settings.timeout
        )
        try:
            plan = claims.acquire(registry._session, request, wait, show, outage_timeout)
            return Claim(registry, registry._run(plan))
        finally:
            if wait:
                self._wait_left = max(0, self._wait_left - (time.monotonic() - started))
            if not self._may_go_offline:  # from here on there is work to lose, so sit out an outage
                self._outage_timeout = OUTAGE_TIMEOUT

    def _reuse(self, claim: Claim) -> None:
        snapshot = claim.snapshot
        if problem := (reuse.checked(self._registry, self._root, snapshot)):
            log.warning("snapshot %s will be rebuilt: %s", snapshot.id, problem)
        else:
            self._add(snapshot.record.graph_hash, snapshot, claim._attempt.pin)

    def _build(self, recipe: Recipe, claim: Claim) -> None:
        graph_hash = claim.snapshot.record.graph_hash
        try:
            built = building.build(self._root, recipe, claim)
            try:
                if building.finalize(self._root, built, claim, self._outage_timeout):
                    claim.snapshot.files.extend(built.files)
                    self._add(graph_hash, claim.snapshot, claim._attempt.pin)
            except Unavailable as error:
                self._go_offline(error)
                self._add(graph_hash, built, self._registry._session.pin(built.id, on_server=False))
                self._registry._run(claim._attempt.leave(error))
        except BaseException as error:
            lost = isinstance(error, LeaseLost) and claim.lost
            self._registry._run(claim._attempt.leave(error))
            # Only once, or two jobs that keep stalling could take the key from each other forever.
            if not lost or graph_hash in self._taken_over:
                raise
            self._taken_over.add(graph_hash)
            log.warning("%s", error)

    def _add(self, graph_hash: str, snapshot: Snapshot, pin: Pin | None) -> None:
        self.found[graph_hash] = Directory._of(self._root.locate(snapshot.path), snapshot, pin)

    def _go_offline(self, error: Unavailable) -> None:
        if not self._may_go_offline:
            raise error
        log.warning("%s Going on without it.", error)
        self._offline = True
