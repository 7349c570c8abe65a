"""Gets a whole: reuses it in one claim, or else gets each part and then lists them."""

import math
import os
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property

from snapreg._common import limits
from snapreg._common.parts import PARTS_BYTES_LABEL, WHOLE_FORMAT
from snapreg._datasets import explaining, layout, progress, recorded, wholes
from snapreg._datasets.building import Recipe
from snapreg._datasets.directory import Directory, OnUnavailable
from snapreg._datasets.getting import POLL_SECONDS, Getter
from snapreg._datasets.parts import remote
from snapreg._datasets.parts.plans import Plan, Whole, parts_of
from snapreg._keys.digests import digest_json
from snapreg._keys.files import changed
from snapreg._keys.keys import Key, as_key
from snapreg._keys.reads import UNSETTLED, Read
from snapreg._keys.watching import note_inputs
from snapreg._rpc.client import RegistryClient
from snapreg._storage.base import Root
from snapreg.errors import Busy, Diverged, InvalidArgument, NotFound, Unavailable
from snapreg.v1.resources_pb2 import Snapshot

_LAG = 2 * 10**9  # of a file's time behind the clock, in ns
_SHARE_TO_WAIT = 0.1  # of the time that the last part took
_MOST_TASKS = 256  # handed to an executor at a time, since each carries the function


def get(
    registry: RegistryClient,
    root: Root,
    plan: Plan,
    timeout: float | None,
    on_unavailable: OnUnavailable,
    executor: Executor | None = None,
) -> Whole:
    """A whole, pinned. Errors are those of `get_all`, and the parts that were finished stay."""
    assembly = Assembly(registry, root, plan, timeout, on_unavailable, executor)
    try:
        return assembly.get()
    except BaseException:
        assembly.release()
        raise


def _start_anywhere(todo: deque[int]) -> None:
    """The last stays last, since `rows` watches it for a change in what all inputs share."""
    if len(todo) > 1:
        last = todo.pop()
        todo.rotate(secrets.randbelow(len(todo)))
        todo.append(last)


class Assembly:
    """`deliver` is called after each step with the parts that have newly come in order."""

    def __init__(
        self,
        registry: RegistryClient,
        root: Root,
        plan: Plan,
        timeout: float | None,
        on_unavailable: OnUnavailable,
        executor: Executor | None = None,
        deliver: Callable[[list[Directory]], None] | None = None,
    ) -> None:
        if plan.count > limits.INPUTS:
            raise InvalidArgument(
                f"a dataset has at most {limits.INPUTS:,} parts, not {plan.count:,}"
            )
        self._registry, self._root, self._plan = registry, root, plan
        self._executor, self._deliver = executor, deliver
        self._getter = Getter(registry, root, timeout, on_unavailable, for_whole=True)
        self._recipes: dict[int, Recipe] = {}
        self._parts: dict[int, Directory] = {}
        self._reads: dict[tuple[str, str], Read] = {}  # by all the parts' builds
        self._delivered = 0
        self._checked_at = time.time_ns() - _LAG
        self._title = f"the parts of {plan.name!r}" if plan.name else "parts"
        self._tally = progress.Tally(self._title, plan.count, self._parts.__len__)
        self._getter.narrator.tally = self._tally
        if plan.key:  # otherwise the whole's key would take reading every input
            self._getter.narrator.subject = Recipe(plan.key(), id, plan.name, plan.labels)

    def get(self) -> Whole:
        if not (whole := self._reuse()):
            with self._tally.shown():
                self._get_parts()
                whole = self._join()
        note_inputs(whole.directory.snapshot.id)
        return whole

    def release(self) -> None:
        self._getter.release()

    @cached_property
    def _last_part(self) -> Recipe:
        return self._plan.part(self._plan.count - 1)

    @cached_property
    def _plan_label(self) -> str:
        """Groups the parts for people, since the whole's key would take reading every input."""
        return f"{digest_json([self._plan.name, self._last_part.key])[:16]}/{self._plan.count}"

    def _recipe(self, index: int) -> Recipe:
        if index not in self._recipes:
            plan = self._plan
            recipe = self._last_part if index == plan.count - 1 else plan.part(index)
            self._recipes[index] = remote.as_part(recipe, plan.name, self._plan_label, index)
        return self._recipes[index]

    def _keys(self, count: int) -> list[Key]:
        return [as_key(self._recipe(index).key) for index in range(count)]

    def _is_rebuild(self) -> bool:
        return any(recipe.is_rebuild for recipe in self._recipes.values())

    def _reuse(self) -> Whole | None:
        """The whole's key takes reading every input, so first see that the last part exists."""
        if self._plan.count:
            last = layout.graph_hash_of(self._recipe(self._plan.count - 1).key)
            try:
                if not self._registry.lookup(last, volume=self._getter.volume):
                    return None
            except Unavailable as error:
                self._getter.go_offline(error)
                return None
        recipe = Recipe(self._key_of_whole(), id, reuse_only=True, rebuild=self._is_rebuild())
        try:
            directory = self._getter.get(recipe, 0)
        except NotFound:
            return None
        return Whole(directory, parts_of(directory))

    def _key_of_whole(self) -> Key:
        """It checks no input, since the parts' keys do."""
        keys = self._keys(self._plan.count)
        if self._plan.key:
            given = as_key(self._plan.key())
            key = Key._join(given, [])
            key.ingredients = given.ingredients
        else:
            key = Key._join(WHOLE_FORMAT, [])
            key.ingredients = explaining.of_whole(keys)
            key = key.further({"parts": digest_json(keys)})
        key.has_code = any(part.has_code for part in keys)
        return key

    def _get_parts(self) -> None:
        """Builds the parts that are free, and only then waits for those of other jobs."""
        todo = deque(range(self._plan.count))
        get_free = self._stream_free if self._deliver else self._build_free
        get_free = self._hand_out if self._executor else get_free
        while todo:
            busy = get_free(todo)
            todo = deque(sorted(busy.keys() - self._parts.keys()))
            if todo:
                if self._getter.wait_left <= 0:
                    raise busy[todo[0]]
                self._try(todo[0], POLL_SECONDS if len(todo) > 1 else math.inf)

    def _build_free(self, todo: deque[int]) -> dict[int, Busy]:
        busy = {}
        begun: deque[int] = deque()

        def recipes() -> Iterator[Recipe]:
            while todo:
                begun.append(todo.popleft())
                yield self._recipe(begun[-1])

        with closing(self._getter.try_each(recipes())) as outcomes:
            for problem in outcomes:
                index = begun.popleft()
                if problem := problem or self._try(index):
                    busy[index] = problem
                    # Jobs that kept in step would each ask for every part twice.
                    _start_anywhere(todo)
        return busy

    def _stream_free(self, todo: deque[int]) -> dict[int, Busy]:
        """A reader is waiting, so each part is finished before the next is begun."""
        busy: dict[int, Busy] = {}
        moment, waited_for = 0.0, -1
        for index in todo:
            # The writer of the first that is missing may be done, or dead. If it began when this
            # job did, it is nearly done, so wait a moment once rather than start a whole part.
            while (missing := self._delivered) in busy:
                if self._try(missing, moment if missing > waited_for else 0):
                    waited_for = missing if moment else waited_for
                    break
            started, moment = time.monotonic(), 0
            if problem := self._try(index):
                busy[index] = problem
            else:
                moment = (time.monotonic() - started) * _SHARE_TO_WAIT
        return busy

    def _hand_out(self, todo: deque[int]) -> dict[int, Busy]:
        """Afterwards this job tries each itself, which reuses it unless its worker gave up."""
        assert self._executor and self._plan.portable
        busy = {}
        tasks: dict[Future[bool], int] = {}
        try:
            while todo or tasks:
                while todo and len(tasks) < _MOST_TASKS and not any(t.done() for t in [*tasks][:1]):
                    if task := self._submit(index := todo.popleft()):
                        tasks[task] = index
                for task in wait(tasks, return_when=FIRST_COMPLETED).done:
                    task.result()
                    if problem := self._try(index := tasks.pop(task)):
                        busy[index] = problem
                    while self._delivered in busy and not self._try(self._delivered):
                        pass
        finally:
            for task in tasks:
                task.cancel()
        return busy

    def _submit(self, index: int) -> Future[bool] | None:
        """None if the part needs no worker."""
        assert self._executor and self._plan.portable
        recipe = self._recipe(index)
        with suppress(NotFound):
            self._add(index, self._getter.get(replace(recipe, reuse_only=True), 0))
            return None
        if self._getter.offline:
            self._try(index)
            return None
        self._getter.narrator.explain(recipe, self._getter.volume)
        self._tally.show("building")
        expected = str.__str__(recipe.key), getattr(recipe.key, "ingredients", {})
        task = self._plan.portable(index), expected, self._plan.name, self._plan_label, index
        return self._executor.submit(remote.work, self._registry, self._root, *task)

    def _try(self, index: int, wait: float = 0) -> Busy | None:
        if index in self._parts:
            return None
        try:
            directory = self._getter.get(self._recipe(index), wait)
        except Busy as busy:
            if self._deliver:
                self._deliver([])
            return busy
        self._add(index, directory)
        return None

    def _add(self, index: int, directory: Directory) -> None:
        self._parts[index] = directory
        if directory.snapshot.id and as_key(self._recipe(index).key).has_code:
            self._note_reads(directory.snapshot)
        ready = []
        while self._delivered in self._parts:
            if self._deliver:
                self._check_not_mixed(self._delivered)
            ready.append(self._parts[self._delivered])
            self._plan.check(self._delivered, ready[-1])
            self._delivered += 1
        if self._deliver:
            self._deliver(ready)

    def _note_reads(self, part: Snapshot) -> None:
        for read in recorded.read(self._root, part) or ():
            before = self._reads.setdefault((read.kind, read.path), read)
            if before.digest != read.digest and read.kind in ("file", "object", "commits"):
                raise changed(read.path, "modified")
            if before.digest != read.digest:  # no state matches both, so the whole is not reused
                self._reads[read.kind, read.path] = read._replace(digest=UNSETTLED)

    def _check_not_mixed(self, index: int) -> None:
        """A part whose inputs are newer than this call may not fit those that have been read."""
        newest = 0
        for location in as_key(self._recipe(index).key).locations():
            with suppress(OSError):  # a URL has no time, and is checked at the end
                newest = max(newest, os.stat(location).st_ctime_ns)
        if newest > self._checked_at:
            self._checked_at = max(newest, time.time_ns() - _LAG)
            self._check_inputs(index)

    def _check_inputs(self, count: int) -> None:
        Key._join("", self._keys(count)).check_inputs()

    def _join(self) -> Whole:
        # The parts were keyed at different times. Only now is it sure that they are of one moment.
        self._check_inputs(self._plan.count)
        parts = [self._parts[index] for index in range(self._plan.count)]
        snapshots = [part.snapshot for part in parts]

        def describe(_: object) -> Snapshot:
            whole = Snapshot(content_digest=digest_json([s.content_digest for s in snapshots]))
            whole.record.num_elements = sum(s.record.num_elements for s in snapshots)
            whole.MergeFrom(self._plan.describe(parts))
            whole.format = WHOLE_FORMAT
            return whole

        sizes = {s.path: sum(file.size for file in s.files) for s in snapshots}
        recipe = Recipe(
            self._key_of_whole(),
            lambda directory: wholes.write(directory, snapshots),
            self._plan.name,
            {**self._plan.labels, PARTS_BYTES_LABEL: str(sum(sizes.values()))},
            describe,
            inputs=[s.id for s in snapshots if s.id],
            lists_files=False,
            rebuild=self._is_rebuild(),
            reads=sorted(self._reads.values()),
        )
        self._getter.narrator.tally = None  # listing the parts is no news
        directory = self._getter.get(recipe, math.inf)
        if not directory.snapshot.finalized_at:
            return Whole(directory, parts)
        whole = Whole(directory, parts_of(directory))
        digests = [part.snapshot.content_digest for part in whole.parts]
        if self._deliver and digests != [s.content_digest for s in snapshots]:
            directory.release()
            raise Diverged(
                f"Some of {self._title} were built twice with different results, and this job has "
                "read those that were not kept. The build is random: set a seed."
            )
        self._getter.release(but=directory)
        return whole
