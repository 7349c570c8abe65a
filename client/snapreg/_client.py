"""The blocking client: the registry's calls, and the datasets that are made with them."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from snapreg._datasets.directory import Directory, OnUnavailable
from snapreg._rpc.client import RegistryClient
from snapreg.v1.resources_pb2 import Snapshot


class Client(RegistryClient):
    """A job's connection to the registry.

    Threads may share it, it can be pickled, and it works in a forked child. Use it in `with`, or
    let the process's exit close it.

    Besides the errors that a method lists, any call may raise `InvalidArgument`, `Unavailable`,
    `Unauthenticated` or `PermissionDenied`, and `Misuse` once the client is closed.
    """

    def materialize(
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
        """Gets the directory that holds a key's files. Of the jobs that ask, one builds it.

        Args:
            key: Any string that changes whenever the data would. See `make_key`.
            root: The directory or fsspec URL under which snapshots are kept.
            build: Writes the files into the new, empty local directory that it is given. Under
                a URL they are then uploaded.
            name, labels: For finding it later. They are not part of the key.
            timeout: The longest wait for other jobs, in seconds. It does not bound the build.
            on_unavailable: With "compute", a job that cannot reach the registry builds a copy of
                its own instead of raising `Unavailable`.
            rebuild: Retire the key's present snapshot, with all that was made from it, and build
                again. A run does so once, however many of its processes ask, and however often.
            direct: Under a URL, give `build` that URL, for it to write there itself.
            storage_options: For fsspec, if the root is a URL: credentials, an endpoint.

        Returns:
            The directory or URL, pinned, with the files that were built and no others.

        Raises:
            Busy: Another job was still building after `timeout`.
            InputsChanged: The key's input files changed during the build.
            Unstorable: The build left something that a snapshot cannot hold.
            LeaseLost: This job's build was taken over twice.
            Exception: Whatever `build` raises. The key is freed for another job.
        """
        from snapreg._datasets import materialize  # slow to import, with all that makes keys

        return materialize.one(
            self,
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

    def materialize_many(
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
        """Gets many directories. It builds the keys that are free before it waits for any.

        Jobs that ask for the same keys therefore divide the work. Errors are as in `materialize`.

        Args:
            builds: A build for each key.
            root, name, labels, timeout: As in `materialize`.
            on_unavailable, rebuild, direct, storage_options: As in `materialize`.

        Returns:
            The directories by key, in the order of `builds`.
        """
        from snapreg._datasets import materialize

        return materialize.many(
            self,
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

    def invalidate(self, snapshot_id: str, reason: str = "") -> Snapshot:
        """Retires a finished snapshot, so that the next job builds its key again.

        What was made from it is retired too. It removes no data; `snapreg gc` does.

        Args:
            snapshot_id: Its whole id.
            reason: Kept with the snapshot.

        Returns:
            The snapshot, INVALID.

        Raises:
            NotFound: No snapshot has this id.
            WrongState: It never finished. Abort it instead.
        """
        from snapreg._datasets import retirement

        return retirement.invalidate(self, snapshot_id, reason)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
