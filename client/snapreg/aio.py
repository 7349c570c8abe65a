"""The asyncio client: what `snapreg.Client` does, with `await`, `async with` and `async for`."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from snapreg._datasets.materialize import materialize, materialize_many
from snapreg._rpc.aio_driver import AioDriver
from snapreg._rpc.base import BaseClaim, BaseClient, BaseWatch, Face
from snapreg._rpc.claims import Attempt
from snapreg._rpc.operations import Operations
from snapreg._rpc.settings import Settings
from snapreg._rpc.steps import Plan
from snapreg._rpc.streams import Pages
from snapreg.v1.resources_pb2 import Snapshot

__all__ = ["Claim", "Client", "Watch"]

P = ParamSpec("P")
T = TypeVar("T")
Core = TypeVar("Core")
Opened = TypeVar("Opened", bound=AbstractAsyncContextManager[Any])


class Opening(Generic[Opened]):
    """Either await it, or use it in `async with`."""

    def __init__(self, open: Callable[[], Awaitable[Opened]]) -> None:
        self._open = open

    def __await__(self) -> Generator[Any, None, Opened]:
        return self._open().__await__()

    async def __aenter__(self) -> Opened:
        self._opened = await self._open()
        return self._opened

    async def __aexit__(self, *error: Any) -> None:
        await self._opened.__aexit__(*error)


def _awaitable(
    plan: Callable[Concatenate[Core, P], Plan[T]],
) -> Callable[Concatenate[Face[Core], P], Coroutine[Any, Any, T]]:
    @wraps(plan)
    async def method(self: Face[Core], /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = await self._driver.run(plan(self._core, *args, **kwargs))
        return result

    return method


def _paged(
    listing: Callable[Concatenate[Core, P], Pages[T]],
) -> Callable[Concatenate[Face[Core], P], AsyncIterator[T]]:
    @wraps(listing)
    async def method(self: Face[Core], /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        pages = listing(self._core, *args, **kwargs)
        while pages.more:
            for item in await self._driver.run(pages.next()):
                yield item

    return method


def _opening(
    plan: Callable[Concatenate[Operations, P], Plan[Core]], face: Callable[[Core, Any], Opened]
) -> Callable[Concatenate[Face[Operations], P], Opening[Opened]]:
    @wraps(plan)
    def method(self: Face[Operations], /, *args: P.args, **kwargs: P.kwargs) -> Opening[Opened]:
        async def open() -> Opened:
            return face(await self._driver.run(plan(self._core, *args, **kwargs)), self._driver)

        return Opening(open)

    return method


class Claim(BaseClaim):
    """Use it in `async with`: leaving without `finalize`, or being cancelled, aborts the claim."""

    finalize = _awaitable(Attempt.finalize)
    abort = _awaitable(Attempt.abort)

    async def __aenter__(self) -> Claim:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._driver.run(self._core.leave(error))


class Watch(BaseWatch):
    """An async iterator of snapshots, each as it was just after a change."""

    def __aiter__(self) -> Watch:
        return self

    async def __anext__(self) -> Snapshot:
        snapshot: Snapshot | None = await self._driver.run(self._core.next())
        if snapshot is None:
            raise StopAsyncIteration
        return snapshot

    async def __aenter__(self) -> Watch:
        return self

    async def __aexit__(self, *error: object) -> None:
        self.close()


class Client(BaseClient):
    """A job's connection to the registry, for the tasks of one event loop."""

    register = _awaitable(Operations.register)
    register_many = _awaitable(Operations.register_many)
    finalize = _awaitable(Operations.finalize)
    lookup = _awaitable(Operations.lookup)
    lookup_many = _awaitable(Operations.lookup_many)
    get_snapshot = _awaitable(Operations.get_snapshot)
    list_snapshots = _paged(Operations.list_snapshots)
    claim = _opening(Operations.claim, Claim)
    reuse = _awaitable(Operations.reuse)
    abort = _awaitable(Operations.abort)
    invalidate = _awaitable(Operations.invalidate)
    delete = _awaitable(Operations.delete)
    watch = _opening(Operations.watch, Watch)
    put_handles = _awaitable(Operations.put_handles)
    list_handles = _paged(Operations.list_handles)
    report_memory = _awaitable(Operations.report_memory)
    get_run = _awaitable(Operations.get_run)
    list_runs = _paged(Operations.list_runs)
    materialize = _awaitable(materialize)
    materialize_many = _awaitable(materialize_many)

    def _open(self, settings: Settings) -> None:
        self._core = Operations(settings)
        self._driver = AioDriver(settings)

    async def close(self) -> None:
        """Releases this client's claims and pins. A normal exit does the same."""
        try:
            await self._driver.run(self._core.close())
        finally:
            await self._driver.close()

    async def __aenter__(self) -> Client:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
