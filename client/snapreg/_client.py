"""The blocking client."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from snapreg._datasets.materialize import materialize, materialize_many
from snapreg._rpc.base import BaseClaim, BaseClient, BaseWatch, Face
from snapreg._rpc.claims import Attempt
from snapreg._rpc.operations import Operations
from snapreg._rpc.settings import Settings
from snapreg._rpc.steps import Plan
from snapreg._rpc.streams import Pages
from snapreg.v1.resources_pb2 import Snapshot

P = ParamSpec("P")
T = TypeVar("T")
Core = TypeVar("Core")


def blocking(
    plan: Callable[Concatenate[Core, P], Plan[T]],
) -> Callable[Concatenate[Face[Core], P], T]:
    @wraps(plan)
    def method(self: Face[Core], /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = self._driver.run(plan(self._core, *args, **kwargs))
        return result

    return method


def _paged(
    listing: Callable[Concatenate[Core, P], Pages[T]],
) -> Callable[Concatenate[Face[Core], P], Iterator[T]]:
    @wraps(listing)
    def method(self: Face[Core], /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        pages = listing(self._core, *args, **kwargs)
        while pages.more:
            yield from self._driver.run(pages.next())

    return method


def _opening(
    plan: Callable[Concatenate[Operations, P], Plan[Core]], face: Callable[[Core, Any], T]
) -> Callable[Concatenate[Face[Operations], P], T]:
    @wraps(plan)
    def method(self: Face[Operations], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return face(self._driver.run(plan(self._core, *args, **kwargs)), self._driver)

    return method


class Claim(BaseClaim):
    """Use it in `with`: leaving without `finalize` aborts a granted claim."""

    finalize = blocking(Attempt.finalize)
    abort = blocking(Attempt.abort)

    def __enter__(self) -> Claim:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._driver.run(self._core.leave(error))


class Watch(BaseWatch):
    """An iterator of snapshots, each as it was just after a change."""

    def __iter__(self) -> Watch:
        return self

    def __next__(self) -> Snapshot:
        snapshot: Snapshot | None = self._driver.run(self._core.next())
        if snapshot is None:
            raise StopIteration
        return snapshot

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Client(BaseClient):
    """A job's connection to the registry. Threads may share it, and it can be pickled."""

    register = blocking(Operations.register)
    register_many = blocking(Operations.register_many)
    finalize = blocking(Operations.finalize)
    lookup = blocking(Operations.lookup)
    lookup_many = blocking(Operations.lookup_many)
    get_snapshot = blocking(Operations.get_snapshot)
    list_snapshots = _paged(Operations.list_snapshots)
    claim = _opening(Operations.claim, Claim)
    reuse = blocking(Operations.reuse)
    abort = blocking(Operations.abort)
    invalidate = blocking(Operations.invalidate)
    delete = blocking(Operations.delete)
    watch = _opening(Operations.watch, Watch)
    put_handles = blocking(Operations.put_handles)
    list_handles = _paged(Operations.list_handles)
    report_memory = blocking(Operations.report_memory)
    get_run = blocking(Operations.get_run)
    list_runs = _paged(Operations.list_runs)
    materialize = blocking(materialize)
    materialize_many = blocking(materialize_many)
    close = blocking(Operations.close)

    def _open(self, settings: Settings) -> None:
        self._core = Operations(settings)
        self._driver = self._core.driver

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
