"""Gets many datasets: reuses those that exist, builds those that are free, and only then waits."""

import logging
import math
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

from snapreg._datasets import (
    building,
    layout,
    moves,
    progress,
    rebuilding,
    recorded,
    retirement,
    reuse,
    using,
    views,
    volumes,
)
from snapreg._datasets.background import BRIEF_SECONDS, Task
from snapreg._datasets.building import Recipe
from snapreg._datasets.directory import Directory, OnUnavailable
from snapreg._datasets.narration import Narrator
from snapreg._keys.keys import Key, as_key
from snapreg._keys.workers import refuse_to_wait_for_parent
from snapreg._rpc import claims
from snapreg._rpc.client import Claim, RegistryClient, before_each_call
from snapreg._rpc.retries import OUTAGE_TIMEOUT
from snapreg._rpc.session import Pin, release_all
from snapreg._storage.base import Root
from snapreg.errors import Busy, InvalidArgument, LeaseLost, NotFound, Unavailable
from snapreg.v1.registry_pb2 import ClaimSnapshotRequest
from snapreg.v1.resources_pb2 import Snapshot

log = logging.getLogger("snapreg")

# While waiting for one part, how often to look whether another has lost its writer.
POLL_SECONDS = 5.0


def get_all(
    registry: RegistryClient,
    root: Root,
    recipes: Sequence[Recipe],
    timeout: float | None,
    on_unavailable: OnUnavailable,
) -> list[Directory]:
    """A whole, pinned snapshot for each recipe."""
    hashes = [layout.graph_hash_of(recipe.key) for recipe in recipes]
    recipes = [replace(recipe, key=as_key(recipe.key)) for recipe in recipes]
    getter = Getter(registry, root, timeout, on_unavailable)
    try:
        with closing(getter.narrator):
            getter.get_all(dict(zip(hashes, recipes, strict=True)))
    except BaseException:  # the caller gets no directory, and so could never release these
        getter.release()
        raise
    return [getter.found[graph_hash] for graph_hash in hashes]


class Getter:
    def __init__(
        self,
        registry: RegistryClient,
        root: Root,
        timeout: float | None,
        on_unavailable: OnUnavailable,
        *,
        for_whole: bool = False,
    ) -> None:
        """With `for_whole`, snapshots keep their file lists, and are no outer build's inputs."""
        if on_unavailable not in ("raise", "compute"):
            raise InvalidArgument('on_unavailable: must be "raise" or "compute"')
        claims.check_timeout(timeout)
        self._for_whole = for_whole
        self._registry = registry
        self._root = root
        self.volume = volumes.current(root, create=True) or ""
        self.wait_left = math.inf if timeout is None else timeout
        self._may_go_offline = on_unavailable == "compute"
        self.offline = False
        self._outage_timeout = registry._session.settings.timeout
        self._taken_over: set[str] = set()
        self._finishing: dict[str, tuple[Claim, Task]] = {}
        self._overlaps = registry._calls_during_builds
        self._waiting_since: dict[str, int] = {}  # by graph hash, across one key's claims
        self._further: dict[str, Key] = {}  # for a key whose snapshot read other files
        self._rebuild = rebuilding.Rebuild(registry, root)
        self.narrator = Narrator(registry, self._further)
        self.found: dict[str, Directory] = {}

    def get_all(self, recipes: dict[str, Recipe]) -> None:
        if len(recipes) < 2:
            self._overlaps = False
            return self._get_each(recipes)
        name = next(iter(recipes.values())).name
        title = f"{len(recipes):,} datasets" + f" named {name!r}" * bool(name)
        tally = self.narrator.tally = progress.Tally(
            title, len(recipes), lambda: min(len(self.found), len(recipes))
        )
        with tally.shown():
            return self._get_each(recipes)

    def _get_each(self, recipes: dict[str, Recipe]) -> None:
        while True:
            with closing(self.try_each(recipes.values())) as outcomes:
                busy = [(key, why) for key, why in zip(recipes, outcomes, strict=True) if why]
            if not busy:
                return
            graph_hash, problem = busy[0]
            if self.wait_left <= 0:
                raise problem
            wait = POLL_SECONDS if busy[1:] else math.inf
            self._get(graph_hash, recipes[graph_hash], wait)

    def get(self, recipe: Recipe, wait: float) -> Directory:
        """Raises `Busy` after waiting that long, and `NotFound` if it may only reuse."""
        graph_hash = layout.graph_hash_of(recipe.key)
        with closing(self.narrator):
            if busy := self._get(graph_hash, replace(recipe, key=as_key(recipe.key)), wait):
                raise busy
        return self.found[graph_hash]

    def release(self, but: Directory | None = None) -> None:
        release_all([each._pin for each in list(self.found.values()) if each is not but])

    def try_each(self, recipes: Iterable[Recipe]) -> Generator[Busy | None]:
        """Gets those that no other job is building, and tells of each in order.

        Each build is sealed and finalized while the next runs, so it tells of each one late.
        """
        begun: deque[tuple[str, Recipe, Busy | None]] = deque()

        def oldest() -> Busy | None:
            graph_hash, recipe, busy = begun.popleft()
            return busy or self._get(graph_hash, recipe, 0)

        try:
            for given in recipes:
                graph_hash = layout.graph_hash_of(given.key)
                recipe = replace(given, key=as_key(given.key))
                busy = self._get(graph_hash, recipe, 0, in_background=self._overlaps)
                begun.append((graph_hash, recipe, busy))
                if len(begun) > 1:
                    yield oldest()
            if begun:
                yield oldest()
        except Exception, GeneratorExit:
            self._wait_for_finishing()  # the next job can use it
            raise
        except BaseException as stop:  # Ctrl-C does not wait for a long upload
            for claim, task in self._finishing.values():
                task.wait(BRIEF_SECONDS)
                self._registry._run(claim._attempt.leave(stop))
            raise

    def _get(
        self, graph_hash: str, recipe: Recipe, wait: float, *, in_background: bool = False
    ) -> Busy | None:
        """With `in_background` it may leave a build finishing, which the next call collects."""
        if graph_hash in self._finishing:
            self._finishing[graph_hash][1].join()
            del self._finishing[graph_hash]
        while graph_hash not in self.found and graph_hash not in self._finishing:
            if further := self._further.get(graph_hash):
                if not (problem := self._get(further, replace(recipe, key=further), wait)):
                    self.found[graph_hash] = self.found[further]
                return problem
            if self.offline:
                if recipe.reuse_only:
                    raise NotFound("the registry cannot be reached")
                self.narrator.building()
                built = building.build_unregistered(self._registry, self._root, recipe)
                self._add(graph_hash, built, None)
                continue
            try:
                claim = self._claim(graph_hash, recipe, min(wait, self.wait_left))
                self.narrator.close()
                if not claim.granted:
                    self._reuse(recipe, claim)
                    continue
                if self._recover(recipe, claim):
                    continue
            except Busy as busy:
                refuse_to_wait_for_parent(busy.holder)
                if busy.holder:
                    self._waiting_since.setdefault(graph_hash, busy.holder.created_at)
                return busy
            except Unavailable as error:
                self.go_offline(error)
                continue
            # Outside the `try`: its errors are the caller's own.
            self._build(recipe, claim, in_background)
        return None

    def _claim(self, graph_hash: str, recipe: Recipe, wait: float) -> Claim:
        request = ClaimSnapshotRequest(
            graph_hash=graph_hash,
            volume=self.volume,
            name=recipe.name,
            labels=recipe.labels,
            ingredients=getattr(recipe.key, "ingredients", None),
            include_files=True,
            waiting_since=self._waiting_since.get(graph_hash, 0),
            reuse_only=recipe.reuse_only,
        )
        if recipe.is_rebuild:
            request.labels[rebuilding.LABEL] = self._registry.run_id
        registry, started = self._registry, time.monotonic()
        outage_timeout = min(
            self._outage_timeout, self.wait_left + self._registry._session.settings.timeout
        )
        try:
            show = partial(self.narrator.waiting, recipe)
            plan = claims.acquire(registry._session, request, wait, show, outage_timeout)
            return Claim(registry, registry._run(plan))
        finally:
            if wait:
                self.wait_left = max(0, self.wait_left - (time.monotonic() - started))
            if not self._may_go_offline:  # from here on there is work to lose, so sit out an outage
                self._outage_timeout = OUTAGE_TIMEOUT

    def _reuse(self, recipe: Recipe, claim: Claim) -> None:
        snapshot, pin = claim.snapshot, claim._attempt.pin
        using.enter(self._registry, self._root, self.volume)
        condition = reuse.checked(self._registry, self._root, snapshot)
        if condition.problem:
            log.warning("snapshot %s cannot be used: %s", snapshot.id, condition.problem)
            self.volume = volumes.current(self._root) or self.volume
            using.give_back(self._registry, snapshot, pin, reuse_only=recipe.reuse_only)
            return
        if key := recorded.further_key(self._root, as_key(recipe.key), snapshot):
            self._further[snapshot.record.graph_hash] = key
            using.give_back(self._registry, snapshot, pin, reuse_only=recipe.reuse_only)
            return
        if recipe.is_rebuild and self._rebuild.retire_if_old(snapshot):
            using.give_back(self._registry, snapshot, pin, reuse_only=recipe.reuse_only)
            return
        moves.return_home(self._registry, self._root, snapshot)
        condition.has_additions &= recipe.lists_files
        location = views.clean_location(self._root, snapshot, condition)
        self._add(graph_hash := snapshot.record.graph_hash, snapshot, pin, location or "")
        if location is None:
            self.found[graph_hash] = self.found[graph_hash]._cached()

    def _recover(self, recipe: Recipe, claim: Claim) -> bool:
        """Gives the claim up if an earlier snapshot of its key turns out to be whole here."""
        registry, key = self._registry, claim.snapshot.record.graph_hash
        try:
            using.enter(registry, self._root, self.volume)
            if claim._attempt.is_first:
                return False
            if recipe.is_rebuild:
                self._rebuild.retire_dormant(claim.snapshot)
            recovered = retirement.recover_key(registry, self._root, key, self.volume)
        except BaseException as error:
            registry._run(claim._attempt.leave(error))
            raise
        if recovered:
            claim.abort("an earlier snapshot was found whole")
        return recovered

    def _build(self, recipe: Recipe, claim: Claim, in_background: bool) -> None:
        build = building.Build(self._root, recipe, claim)
        with self._holding(claim):
            # A build may look up the ones before it.
            with before_each_call(self._wait_for_finishing):
                self.narrator.explain(recipe, self.volume, claim.snapshot.created_at)
                self.narrator.building()
                build.run()
            if in_background:
                task = Task(lambda: self._finish(build, claim))
                self._finishing[claim.snapshot.record.graph_hash] = claim, task
            else:
                self._finish(build, claim)

    def _finish(self, build: building.Build, claim: Claim) -> None:
        built = build.snapshot
        with self._holding(claim):
            try:
                if build.finish(self._outage_timeout):
                    if self._for_whole:
                        claim.snapshot.files.extend(built.files)
                    self._add(built.record.graph_hash, claim.snapshot, claim._attempt.pin)
            except Unavailable as error:
                self.go_offline(error)
                pin = self._registry._session.pin(built.id, on_server=False)
                self._add(built.record.graph_hash, built, pin)
                self._registry._run(claim._attempt.leave(error))

    def _wait_for_finishing(self) -> None:
        for _, task in list(self._finishing.values()):
            task.wait()

    @contextmanager
    def _holding(self, claim: Claim) -> Iterator[None]:
        """An error gives the claim up. If it was taken over, the key is left to be claimed anew."""
        try:
            yield
        except BaseException as error:
            graph_hash = claim.snapshot.record.graph_hash
            lost = isinstance(error, LeaseLost) and claim.lost
            self._registry._run(claim._attempt.leave(error))
            # Only once, or two jobs that keep stalling could take the key from each other forever.
            if not lost or graph_hash in self._taken_over:
                raise
            self._taken_over.add(graph_hash)
            log.warning("%s", error)

    def _add(
        self, graph_hash: str, snapshot: Snapshot, pin: Pin | None, location: str = ""
    ) -> None:
        location = location or self._root.locate(snapshot.path)
        self.found[graph_hash] = using.directory(
            self._registry, self._root, location, snapshot, pin, self._for_whole
        )

    def go_offline(self, error: Unavailable) -> None:
        if not self._may_go_offline:
            raise error
        log.warning("%s Going on without it.", error)
        self.offline = True
