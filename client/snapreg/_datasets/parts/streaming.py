"""Gives a dataset's parts in order, while a thread gets the rest."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import Executor

from snapreg._datasets.directory import Directory, OnUnavailable
from snapreg._datasets.parts.assembling import Assembly
from snapreg._datasets.parts.plans import Plan, Whole
from snapreg._keys import watching
from snapreg._rpc.client import RegistryClient
from snapreg._storage.base import Root
from snapreg.errors import Misuse


class Stream:
    """Threads may iterate over it, at once and again. A forked child gets the parts for itself."""

    def __init__(
        self,
        registry: RegistryClient,
        root: Root,
        plan: Plan,
        timeout: float | None,
        on_unavailable: OnUnavailable,
        executor: Executor | None = None,
    ) -> None:
        self._arguments = registry, root, plan, timeout, on_unavailable
        self._whole: Whole | None = None
        self._closed = False
        self._start(executor)

    def __iter__(self) -> Iterator[Directory]:
        """Raises whatever the build raised, after the parts that came before the trouble."""
        index = 0
        while part := self.part(index):
            yield part
            index += 1

    def part(self, index: int) -> Directory | None:
        """Waits for it. None is the end, which comes only once the whole is finished."""
        self._follow_fork()
        with self._changed:
            self._changed.wait_for(lambda: index < len(self._parts) or self._ended)
            if self._whole:
                return self._whole.parts[index] if index < len(self._whole.parts) else None
            if index < len(self._parts):
                return self._parts[index]
        raise self._error

    def whole(self) -> Whole:
        self.part(self._arguments[2].count)
        assert self._whole
        return self._whole

    def release(self) -> None:
        """Stops once the part in hand is done, and drops the pins."""
        with self._changed:
            self._closed = True
            ended = self._ended
        if ended:
            self._release()

    def _start(self, executor: Executor | None) -> None:
        self._pid, self._changed = os.getpid(), threading.Condition()
        self._parts: list[Directory] = []
        self._ended = False
        self._error: BaseException = Misuse("this dataset was released before it was finished")
        self._assembly = Assembly(*self._arguments, executor, self._deliver)
        watching.stand_apart()
        threading.Thread(target=self._run, name="snapreg-stream", daemon=True).start()

    def _follow_fork(self) -> None:
        if self._pid != os.getpid():
            if self._whole:
                self._pid, self._changed, self._ended = os.getpid(), threading.Condition(), True
            else:
                self._start(None)

    def _deliver(self, parts: list[Directory]) -> None:
        with self._changed:
            if self._closed:
                raise self._error
            self._parts += parts
            self._changed.notify_all()

    def _run(self) -> None:
        try:
            self._whole = self._assembly.get()
        except BaseException as error:
            self._error = error
        with self._changed:
            self._ended, closed = True, self._closed
            self._changed.notify_all()
        if closed:
            self._release()

    def _release(self) -> None:
        self._assembly.release()
        for part in self._parts:
            part.release()
        if self._whole:
            self._whole.release()
