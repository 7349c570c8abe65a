"""The blocking client's calls to the registry. `snapreg.Client` adds those that touch files."""

import os
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from datetime import datetime
from typing import Any

from google.protobuf.message import Message

from snapreg._common.states import State
from snapreg._rpc import operations
from snapreg._rpc.base import BaseClaim, BaseClient, BaseWatch
from snapreg._rpc.claims import Attempt
from snapreg._rpc.messages import Files
from snapreg._rpc.retries import OUTAGE_TIMEOUT
from snapreg._rpc.steps import Plan
from snapreg._rpc.streams import Changes, Pages
from snapreg.v1.registry_pb2 import GetRunResponse, GetSnapshotResponse
from snapreg.v1.resources_pb2 import Cursor, ResourceHandle, Run, Snapshot

_before: ContextVar[Callable[[], None] | None] = ContextVar("snapreg_before", default=None)


def before_each_call(wait: Callable[[], None]) -> AbstractContextManager[object]:
    """Within it, every blocking client that this thread uses calls `wait` first."""
    return _before.set(wait)


class Claim(BaseClaim):
    """The answer to `Client.claim`. Use it in `with`: leaving without `finalize` aborts it."""

    def __init__(self, client: RegistryClient, attempt: Attempt) -> None:
        self._client = client
        self._attempt = attempt

    def finalize(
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
        """Finishes the write, and wakes the jobs that wait. It takes what `Client.finalize` does.

        Returns:
            The key's snapshot, pinned: this one, or another that was registered first.

        Raises:
            LeaseLost: The claim was taken over or aborted. Claim the key again.
            Misuse: The claim was not granted, or was made before a fork.
        """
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
        return self._client._run(plan)

    def abort(self, reason: str = "aborted") -> None:
        """Frees the key for another job. It does nothing after `finalize` or a reuse.

        Args:
            reason: Kept with the abandoned snapshot.
        """
        self._client._run(self._attempt.abort(reason))

    def __enter__(self) -> Claim:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._client._run(self._attempt.leave(error))


class Watch(BaseWatch):
    """An iterator of snapshots, each as it was just after a change. It resumes after a break."""

    def __init__(self, client: RegistryClient, changes: Changes) -> None:
        self._client = client
        self._changes = changes

    def __iter__(self) -> Watch:
        return self

    def __next__(self) -> Snapshot:
        snapshot = self._client._run(self._changes.next())
        if snapshot is None:
            raise StopIteration
        return snapshot

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class RegistryClient(BaseClient):
    _calls_during_builds = True  # from another thread

    def register(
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
        """Stores a record. Unlike a claim, this makes no other job wait.

        Args:
            record: A SnapshotMetadataRecord, snapreg's or TensorFlow's, with a graph hash.
            volume: The storage that holds the files. With the graph hash, it makes the key.
            name: For people. Versions of one dataset share a name.
            labels: Names and values to find it by.
            uri: Where the files are.
            path: The same directory, relative to the volume's root.
            files: Each file's size by its path, or `File` messages.
            metadata: A DataServiceMetadata.
            features: VarLenFeatureProtos, by name.
            format: How the files are laid out.
            content_digest: A digest of the data itself.
            inputs: The ids of the snapshots that it was made from. They are kept for as long as
                it is, and invalidating one of them invalidates it.

        Returns:
            The snapshot: WRITING, or if the record is finalized, FINALIZED or DUPLICATE.

        Raises:
            TypeError: A message is of the wrong type.
        """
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
        return self._run(plan)

    def register_many(self, records: Iterable[Message]) -> list[Snapshot]:
        """Stores up to 1,000 records at once, all or none.

        Args:
            records: SnapshotMetadataRecords, or whole `Snapshot`s.

        Returns:
            The snapshots, in the order given.

        Raises:
            AlreadyExists: A snapshot's chosen id belongs to another key.
        """
        return self._run(operations.register_many(self._session, records))

    def finalize(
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
        """Ends a registered snapshot. What is left out keeps the value that it was registered with.

        Args:
            snapshot_id: From `register`.
            num_elements: How many elements the dataset has.
            record: A SnapshotMetadataRecord, whose set fields replace the stored ones.
            timeout: Seconds to keep trying. It is long, since there is work to lose.
            uri, path, files, metadata, features, format, content_digest, inputs: As in `register`.

        Returns:
            The snapshot: FINALIZED, or DUPLICATE if another has finalized its key.

        Raises:
            NotFound: No snapshot has this id.
            WrongState: It was aborted or finalized with other values, or an input is invalid.
        """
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
        return self._run(plan)

    def lookup(self, graph_hash: str, *, volume: str = "") -> Snapshot | None:
        """Finds a finalized snapshot. It pins nothing, and does not look at the files.

        Args:
            graph_hash: The hash, or key, that it was stored under.
            volume: Look only here. By default, the newest on any volume is given.

        Returns:
            The snapshot, without its list of files, or None.
        """
        return self._run(operations.lookup(self._session, graph_hash, volume))

    def lookup_many(self, graph_hashes: Iterable[str], *, volume: str = "") -> dict[str, Snapshot]:
        """Finds many finalized snapshots, in few calls.

        Args:
            graph_hashes: Any number of them.
            volume: As in `lookup`.

        Returns:
            The snapshots by graph hash. Those not found are left out.
        """
        return self._run(operations.lookup_many(self._session, graph_hashes, volume))

    def get_snapshot(self, snapshot_id: str, *, files: bool = False) -> GetSnapshotResponse:
        """Gives one snapshot in any state, with who wrote, read and pins it.

        Args:
            snapshot_id: Its id, or four or more digits that start no other.
            files: Include its list of files.

        Returns:
            A message with `snapshot`, `execution`, `readers` and `pinned_by`.

        Raises:
            NotFound: No snapshot has this id.
        """
        return self._run(operations.get_snapshot(self._session, snapshot_id, files))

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
    ) -> Iterator[Snapshot]:
        """Lists the snapshots that match every filter given.

        Args:
            run_id: Written by this run.
            read_by: Reused by this run.
            graph_hash, volume, name: Equal to this.
            state: In this state, such as `snapreg.FINALIZED` or "finalized".
            labels: With all of these labels.
            feature: With a variable-length feature of this name.
            made_from: With this id among its `inputs`.
            since, before: Registered in this span. A number is microseconds since 1970.
            pinned: Pinned by some job.
            page_size: How many to fetch at a time. The default is 1,000, which is the most.

        Returns:
            An iterator, newest first, that fetches pages as it goes.
        """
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
    ) -> Claim:
        """Gets a snapshot to reuse or the right to write it, waiting while another job writes.

        Args:
            graph_hash, volume: The key.
            timeout: The longest wait for another job, in seconds. By default there is no limit.
            name, labels: For the new snapshot, if the claim is granted.
            ingredients: A digest of each thing that went into the hash, to explain a miss.
            files: Include a reused snapshot's list of files.
            on_wait: Called with the writer's snapshot every few seconds of a wait.

        Returns:
            A `Claim`, which says whether it is `granted`.

        Raises:
            Busy: Another job was still writing after `timeout`.
            BuildFailed: Three builds in a row raised while this job waited.
            Misuse: This thread or task already holds the key.
        """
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
        return Claim(self, self._run(plan))

    def reuse(self, graph_hash: str, *, volume: str = "", files: bool = False) -> Snapshot:
        """Pins a key's finalized snapshot, and records this run as its reader. It never waits.

        Args:
            graph_hash, volume: The key.
            files: Include its list of files.

        Returns:
            The snapshot, pinned until the client closes.

        Raises:
            NotFound: The key has no finalized snapshot.
        """
        return self._run(operations.reuse(self._session, graph_hash, volume, files))

    def abort(self, snapshot_id: str, reason: str = "") -> Snapshot:
        """Abandons a snapshot that is being written, whoever is writing it, and frees its key.

        Args:
            snapshot_id: Its whole id.
            reason: Kept with the snapshot.

        Returns:
            The snapshot, ABANDONED.

        Raises:
            NotFound: No snapshot has this id.
            WrongState: It has finished. Invalidate it instead.
        """
        return self._change_state("AbortSnapshot", snapshot_id=snapshot_id, reason=reason)

    def delete(
        self, snapshot_id: str, reason: str = "", *, if_unused_since: int | None = None
    ) -> Snapshot:
        """Marks a snapshot DELETED. It removes no files; `snapreg gc` does.

        Args:
            snapshot_id: Its whole id.
            reason: Kept with the snapshot.
            if_unused_since: The `used_at` on which the decision to delete was based.

        Returns:
            The snapshot, DELETED.

        Raises:
            NotFound: No snapshot has this id.
            InUse: It is being written, pinned, needed, or was used after `if_unused_since`.
        """
        return self._change_state(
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
    ) -> Watch:
        """Follows each change of state, in order and without gaps.

        Args:
            cursor: Start after this place in an earlier watch. By default it starts now.
            run_id, graph_hash, volume, state, name, labels: As in `list_snapshots`.

        Returns:
            A `Watch`, which has started by the time that it is returned.

        Raises:
            HistoryGone: The cursor is too old, or from before a restore.
        """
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
        return Watch(self, self._run(plan))

    def put_handles(self, handles: Iterable[Message]) -> None:
        """Records resources of this process. They are `live` for as long as it is.

        Args:
            handles: ResourceHandleProtos. One replaces an earlier one of the same device,
                container and name.

        Raises:
            TypeError: A message is of the wrong type.
        """
        self._run(operations.put_handles(self._session, handles))

    def list_handles(self, *, run_id: str = "", page_size: int = 0) -> Iterator[ResourceHandle]:
        """Lists resource handles.

        Args:
            run_id: Only this run's. By default, those of all runs.
            page_size: As in `list_snapshots`.

        Returns:
            An iterator, oldest first, of messages with `handle` and `live`.
        """
        return self._items(operations.list_handles(self._session, run_id, page_size))

    def report_memory(self, samples: Iterable[Message] | Message) -> None:
        """Adds to this run's memory timeline. Past 1,000 samples it is thinned, keeping its range.

        Args:
            samples: SnapShot messages, or a MemoryDump.

        Raises:
            TypeError: A message is of the wrong type.
        """
        self._run(operations.report_memory(self._session, samples))

    def get_run(self, run_id: str = "") -> GetRunResponse:
        """Gives a run's processes and its memory timeline.

        Args:
            run_id: By default, this client's.

        Returns:
            A message with `run`, `executions` and `memory`.

        Raises:
            NotFound: The registry has not heard of this run.
        """
        return self._run(operations.get_run(self._session, run_id))

    def list_runs(self, *, page_size: int = 0) -> Iterator[Run]:
        """Lists every run.

        Args:
            page_size: As in `list_snapshots`.

        Returns:
            An iterator, newest first.
        """
        return self._items(operations.list_runs(self._session, page_size))

    def close(self) -> None:
        """Releases this client's claims and pins. A normal exit does the same."""
        self._run(self._session.close())

    def _run[T](self, plan: Plan[T]) -> T:
        if wait := _before.get():
            wait()
        return self._session.run(plan)

    def _finish(self, result: Any) -> Any:
        """The value of a call to the user's code. The asyncio client awaits it if need be."""
        if isinstance(result, Coroutine):
            result.close()
            raise TypeError("a build must do its work when called; snapreg.aio awaits one")
        return result

    def _change_state(self, method: str, **fields: object) -> Snapshot:
        return self._run(operations.change_state(self._session, method, **fields))

    def _relocate(self, snapshot_ids: list[str], root_uri: str) -> None:
        self._run(operations.relocate(self._session, snapshot_ids, root_uri))

    def _items[T](self, pages: Pages[T]) -> Iterator[T]:
        while pages.more:
            yield from self._run(pages.next())
