"""The parts of a client, a claim and a watch that do no I/O, and so serve both clients."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

from snapreg._common import limits
from snapreg._rpc.claims import Attempt
from snapreg._rpc.operations import Operations
from snapreg._rpc.settings import File, Settings, resolve_tls
from snapreg._rpc.streams import Changes
from snapreg.v1.resources_pb2 import Cursor, Snapshot

Core = TypeVar("Core")


class Face(Generic[Core]):
    """A public object: `_core` has the plans, and `_driver` runs them."""

    def __init__(self, core: Core, driver: Any) -> None:
        self._core = core
        self._driver = driver


class BaseClient(Face[Operations]):
    def __init__(
        self,
        address: str | None = None,
        *,
        run_id: str | None = None,
        lease_ttl: float = limits.DEFAULT_LEASE_SECONDS,
        token: str | None = None,
        timeout: float = 30,
        tls: bool | None = None,
        ca_cert: File | None = None,
        client_cert: File | None = None,
        client_key: File | None = None,
        cleartext_token: bool | None = None,
    ) -> None:
        """Connects on first use.

        `address` is HOST:PORT, or several of them with commas between. `timeout` bounds each call,
        retries included.

        Naming a PEM file turns TLS on; `tls=True` alone trusts the public authorities. Without TLS
        a token goes only to loopback, unless `cleartext_token` is set.

        Except for `lease_ttl` and `timeout`, a variable such as SNAPREG_RUN_ID gives each default.
        """
        self._open(
            Settings.resolve(
                address,
                run_id=run_id,
                lease_ttl=lease_ttl,
                token=token,
                timeout=timeout,
                tls=resolve_tls(tls, ca_cert, client_cert, client_key),
                cleartext_token=cleartext_token,
            )
        )

    def _open(self, settings: Settings) -> None:
        raise NotImplementedError

    @property
    def address(self) -> str:
        return self._core.settings.address

    @property
    def run_id(self) -> str:
        return self._core.settings.run_id

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.address!r}, run_id={self.run_id!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same run, and an execution of its own."""
        return _unpickle, (type(self), self._core.settings)


_unpickled: dict[Settings, BaseClient] = {}


def _unpickle(kind: type[BaseClient], settings: Settings) -> BaseClient:
    # A pool sends the client along with every task; each must not cost a lease and a thread.
    client = _unpickled.get(settings)
    if client is None or client._core.link.closed:
        client = _unpickled[settings] = kind.__new__(kind)
        client._open(settings)
    return client


class BaseClaim(Face[Attempt]):
    @property
    def granted(self) -> bool:
        """This job is the writer. If not, `snapshot` is finalized and pinned."""
        return self._core.granted

    @property
    def snapshot(self) -> Snapshot:
        """After `finalize`, the key's finalized snapshot, even if another job finished first."""
        return self._core.snapshot

    @property
    def lost(self) -> bool:
        """A heartbeat has learnt that the claim was taken over or aborted."""
        return self._core.lost

    def report_progress(self, elements: int, *, total: int = 0, bytes: int = 0) -> None:
        """Lets waiters see how far the write is. Raises LeaseLost once the claim is `lost`."""
        self._core.report_progress(elements, total=total, bytes=bytes)


class BaseWatch(Face[Changes]):
    @property
    def cursor(self) -> Cursor:
        """Pass it to `watch` to carry on after the last snapshot received."""
        return self._core.cursor

    def close(self) -> None:
        """Ends the iteration, from any thread or task."""
        self._core.close()
