"""The asyncio client: what `snapreg.Client` does, with `await`, `async with` and `async for`."""

import os
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from typing import Any

from google.protobuf.message import Message

from snapreg import _client
from snapreg._common.states import State
from snapreg._datasets import materialize, retirement
from snapreg._datasets.directory import Directory, OnUnavailable
from snapreg._rpc import client as blocking
from snapreg._rpc import operations
from snapreg._rpc.aio_transport import AioTransport
from snapreg._rpc.base import BaseClaim, BaseClient, BaseWatch
from snapreg._rpc.bridge import Bridge
from snapreg._rpc.claims import Attempt
from snapreg._rpc.messages import Files
from snapreg._rpc.retries import OUTAGE_TIMEOUT
from snapreg._rpc.session import Session
from snapreg._rpc.steps import Plan
from snapreg._rpc.streams import Changes, Pages
from snapreg.v1.registry_pb2 import GetRunResponse, GetSnapshotResponse
from snapreg.v1.resources_pb2 import Cursor, ResourceHandle, Run, Snapshot

__all__ = ["Claim", "Client", "Watch"]


def _documented_as[T](twin: type) -> Callable[[type[T]], type[T]]:
    """Gives `help()` each method's whole description, which is written once, on its twin."""

    def document(kind: type[T]) -> type[T]:
        for name, method in vars(kind).items():
            if not name.startswith("_"):
                method.__doc__ = getattr(twin, name).__doc__
        return kind

    return document


class Opening[Opened: AbstractAsyncContextManager[Any]]:
    """Either await it, or use it in `async with`."""

    def __init__[T](
        self, kind: Callable[[AioTransport, T], Opened], transport: AioTransport, plan: Plan[T]
    ) -> None:
        async def open() -> Opened:
            return kind(transport, await transport.run(plan))

        self._open = open

    def __await__(self) -> Generator[Any, None, Opened]:
        return self._open().__await__()

    async def __aenter__(self) -> Opened:
        self._opened = await self._open()
        return self._opened

    async def __aexit__(self, *error: Any) -> None:
        await self._opened.__aexit__(*error)


@_documented_as(blocking.Claim)
class Claim(BaseClaim):
    """Use it in `async with`: leaving without `finalize`, or being cancelled, aborts the claim."""

    def __init__(self, transport: AioTransport, attempt: Attempt) -> None:
        self._transport = transport
        self._attempt = attempt

    async def finalize(
        self,
        *,
        num_elements: int | None = None,
        record: Message | None = None,
        timeout: float = OUTAGE_TIMEOUT,
        uri: str | os.PathLike[str] | None = None,
        path: str | None = None,
        files: Files | None = None,
        metadata: Message | None = None,
        features: Mapping[str, Message] | None = None,
        format: str | None = None,
        content_digest: str | None = None,
        inputs: Iterable[str] | None = None,
    ) -> Snapshot:
        """As `snapreg.Claim.finalize`."""
        plan = self._attempt.finalize(
            timeout,
            num_elements=num_elements,
            record=record,
            uri=uri,
            path=path,
            files=files,
            metadata=metadata,
            features=features,
            format=format,
            content_digest=content_digest,
            inputs=inputs,
        )
        return await self._transport.run(plan)

    async def abort(self, reason: str = "aborted") -> None:
        """As `snapreg.Claim.abort`."""
        await self._transport.run(self._attempt.abort(reason))

    async def __aenter__(self) -> Claim:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._transport.run(self._attempt.leave(error))


class Watch(BaseWatch):
    """An async iterator of snapshots, each as it was just after a change."""

    def __init__(self, transport: AioTransport, changes: Changes) -> None:
        self._transport = transport
        self._changes = changes

    def __aiter__(self) -> Watch:
        return self

    async def __anext__(self) -> Snapshot:
        snapshot = await self._transport.run(self._changes.next())
        if snapshot is None:
            raise StopAsyncIteration
        return snapshot

    async def __aenter__(self) -> Watch:
        return self

    async def __aexit__(self, *error: object) -> None:
        self.close()


@_documented_as(_client.Client)
class Client(BaseClient):
    """A job's connection to the registry, for the tasks of one event loop.

    Cancelling a task frees its claims. A plain `build` runs in a thread, and an `async def` one is
    awaited.
    """

    async def register(
        self,
        record: Message,
        *,
        volume: str = "",
        name: str = "",
        labels: Mapping[str, str] | None = None,
        uri: str | os.PathLike[str] | None = None,
        path: str | None = None,
        files: Files | None = None,
        metadata: Message | None = None,
        features: Mapping[str, Message] | None = None,
        format: str | None = None,
        content_digest: str | None = None,
        inputs: Iterable[str] | None = None,
    ) -> Snapshot:
        """As `snapreg.Client.register`."""
        plan = operations.register(
            self._session,
            record,
            volume=volume,
            name=name,
            labels=labels,
            uri=uri,
            path=path,
            files=files,
            metadata=metadata,
            features=features,
            format=format,
            content_digest=content_digest,
            inputs=inputs,
        )
        return await self._transport.run(plan)

    async def register_many(self, records: Iterable[Message]) -> list[Snapshot]:
        """As `snapreg.Client.register_many`."""
        return await self._transport.run(operations.register_many(self._session, records))

    async def finalize(
        self,
        snapshot_id: str,
        *,
        num_elements: int | None = None,
        record: Message | None = None,
        timeout: float = OUTAGE_TIMEOUT,
        uri: str | os.PathLike[str] | None = None,
        path: str | None = None,
        files: Files | None = None,
        metadata: Message | None = None,
        features: Mapping[str, Message] | None = None,
        format: str | None = None,
        content_digest: str | None = None,
        inputs: Iterable[str] | None = None,
    ) -> Snapshot:
        """As `snapreg.Client.finalize`."""
        plan = operations.finalize(
            self._session,
            snapshot_id,
            timeout,
            num_elements=num_elements,
            record=record,
            uri=uri,
            path=path,
            files=files,
            metadata=metadata,
            features=features,
            format=format,
            content_digest=content_digest,
            inputs=inputs,
        )
        return await self._transport.run(plan)

    async def lookup(self, graph_hash: str, *, volume: str = "") -> Snapshot | None:
        """As `snapreg.Client.lookup`."""
        return await self._transport.run(operations.lookup(self._session, graph_hash, volume))

    async def lookup_many(
        self, graph_hashes: Iterable[str], *, volume: str = ""
    ) -> dict[str, Snapshot]:
        """As `snapreg.Client.lookup_many`."""
        return await self._transport.run(
            operations.lookup_many(self._session, graph_hashes, volume)
        )

    async def get_snapshot(self, snapshot_id: str, *, files: bool = False) -> GetSnapshotResponse:
        """As `snapreg.Client.get_snapshot`."""
        return await self._transport.run(operations.get_snapshot(self._session, snapshot_id, files))

    def list_snapshots(
        self,
        *,
        run_id: str = "",
        read_by: str = "",
        graph_hash: str = "",
        volume: str = "",
        state: State | None = None,
        name: str = "",
        labels: Mapping[str, str] | None = None,
        feature: str = "",
        made_from: str = "",
        since: datetime | int | None = None,
        before: datetime | int | None = None,
        pinned: bool = False,
        page_size: int = 0,
    ) -> AsyncIterator[Snapshot]:
        """As `snapreg.Client.list_snapshots`."""
        pages = operations.list_snapshots(
            self._session,
            state,
            since,
            before,
            run_id=run_id,
            read_by=read_by,
            graph_hash=graph_hash,
            volume=volume,
            name=name,
            labels=labels,
            feature=feature,
            made_from=made_from,
            pinned=pinned,
            page_size=page_size,
        )
        return self._items(pages)

    def claim(
        self,
        graph_hash: str,
        *,
        volume: str = "",
        timeout: float | None = None,
        name: str = "",
        labels: Mapping[str, str] | None = None,
        ingredients: Mapping[str, str] | None = None,
        files: bool = False,
        on_wait: Callable[[Snapshot], None] | None = None,
    ) -> Opening[Claim]:
        """As `snapreg.Client.claim`, for `await` or `async with`."""
        plan = operations.claim(
            self._session,
            timeout,
            on_wait,
            graph_hash=graph_hash,
            volume=volume,
            name=name,
            labels=labels,
            ingredients=ingredients,
            include_files=files,
        )
        return Opening(Claim, self._transport, plan)

    async def reuse(self, graph_hash: str, *, volume: str = "", files: bool = False) -> Snapshot:
        """As `snapreg.Client.reuse`."""
        return await self._transport.run(operations.reuse(self._session, graph_hash, volume, files))

    async def abort(self, snapshot_id: str, reason: str = "") -> Snapshot:
        """As `snapreg.Client.abort`."""
        return await self._change_state("AbortSnapshot", snapshot_id=snapshot_id, reason=reason)

    async def delete(
        self, snapshot_id: str, reason: str = "", *, if_unused_since: int | None = None
    ) -> Snapshot:
        """As `snapreg.Client.delete`."""
        return await self._change_state(
            "DeleteSnapshot",
            snapshot_id=snapshot_id,
            reason=reason,
            if_unused_since=if_unused_since,
        )

    def watch(
        self,
        *,
        cursor: Cursor | None = None,
        run_id: str = "",
        graph_hash: str = "",
        volume: str = "",
        state: State | None = None,
        name: str = "",
        labels: Mapping[str, str] | None = None,
    ) -> Opening[Watch]:
        """As `snapreg.Client.watch`, for `await` or `async with`."""
        plan = operations.watch(
            self._session,
            state,
            cursor=cursor,
            run_id=run_id,
            graph_hash=graph_hash,
            volume=volume,
            name=name,
            labels=labels,
        )
        return Opening(Watch, self._transport, plan)

    async def put_handles(self, handles: Iterable[Message]) -> None:
        """As `snapreg.Client.put_handles`."""
        await self._transport.run(operations.put_handles(self._session, handles))

    def list_handles(
        self, *, run_id: str = "", page_size: int = 0
    ) -> AsyncIterator[ResourceHandle]:
        """As `snapreg.Client.list_handles`."""
        return self._items(operations.list_handles(self._session, run_id, page_size))

    async def report_memory(self, samples: Iterable[Message] | Message) -> None:
        """As `snapreg.Client.report_memory`."""
        await self._transport.run(operations.report_memory(self._session, samples))

    async def get_run(self, run_id: str = "") -> GetRunResponse:
        """As `snapreg.Client.get_run`."""
        return await self._transport.run(operations.get_run(self._session, run_id))

    def list_runs(self, *, page_size: int = 0) -> AsyncIterator[Run]:
        """As `snapreg.Client.list_runs`."""
        return self._items(operations.list_runs(self._session, page_size))

    async def materialize(
        self,
        key: str,
        root: str | os.PathLike[str],
        build: Callable[[str], object],
        *,
        name: str = "",
        labels: Mapping[str, str] | None = None,
        timeout: float | None = None,
        on_unavailable: OnUnavailable = "raise",
        rebuild: bool = False,
        direct: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Directory:
        """As `snapreg.Client.materialize`."""
        return await self._bridged(
            lambda client: materialize.one(
                client,
                key,
                root,
                build,
                name,
                labels,
                timeout,
                on_unavailable,
                direct,
                storage_options,
                rebuild,
            )
        )

    async def materialize_many(
        self,
        builds: Mapping[str, Callable[[str], object]],
        root: str | os.PathLike[str],
        *,
        name: str = "",
        labels: Mapping[str, str] | None = None,
        timeout: float | None = None,
        on_unavailable: OnUnavailable = "raise",
        rebuild: bool = False,
        direct: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> dict[str, Directory]:
        """As `snapreg.Client.materialize_many`."""
        return await self._bridged(
            lambda client: materialize.many(
                client,
                builds,
                root,
                name,
                labels,
                timeout,
                on_unavailable,
                direct,
                storage_options,
                rebuild,
            )
        )

    async def invalidate(self, snapshot_id: str, reason: str = "") -> Snapshot:
        """As `snapreg.Client.invalidate`."""
        return await self._bridged(
            lambda client: retirement.invalidate(client, snapshot_id, reason)
        )

    async def close(self) -> None:
        """As `snapreg.Client.close`."""
        try:
            await self._transport.run(self._session.close())
        finally:
            await self._transport.close()

    async def __aenter__(self) -> Client:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    def _open(self, session: Session) -> None:
        self._session = session
        self._transport = AioTransport(session)

    async def _bridged[T](self, work: Callable[[blocking.RegistryClient], T]) -> T:
        return await Bridge(self._session, self._transport).serve(work)

    async def _change_state(self, method: str, **fields: object) -> Snapshot:
        return await self._transport.run(operations.change_state(self._session, method, **fields))

    async def _items[T](self, pages: Pages[T]) -> AsyncIterator[T]:
        while pages.more:
            for item in await self._transport.run(pages.next()):
                yield item
