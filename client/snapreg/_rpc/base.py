"""The parts of a client, a claim and a watch that do no I/O, and so serve both clients."""

import os
from typing import Any

from snapreg._common import limits
from snapreg._rpc.claims import Attempt
from snapreg._rpc.session import Session
from snapreg._rpc.settings import Settings, resolve_tls
from snapreg._rpc.streams import Changes
from snapreg.v1.resources_pb2 import Cursor, Snapshot


class BaseClient:
    def __init__(
        self,
        address: str | None = None,
        *,
        run_id: str | None = None,
        lease_ttl: float = limits.DEFAULT_LEASE_SECONDS,
        token: str | None = None,
        timeout: float = 30,
        stall_timeout: float | None = None,
        tls: bool | None = None,
        ca_cert: str | os.PathLike[str] | None = None,
        client_cert: str | os.PathLike[str] | None = None,
        client_key: str | os.PathLike[str] | None = None,
        cleartext_token: bool | None = None,
    ) -> None:
        """Checks the settings. The client connects on first use.

        Except for `lease_ttl` and `timeout`, each default comes from a variable of the same name,
        such as SNAPREG_RUN_ID.

        Args:
            address: HOST:PORT, or several replicas with commas between. `local` starts or joins
                this user's own server on this machine. The default is 127.0.0.1:7070.
            run_id: The run that this process belongs to. The default is a new one.
            lease_ttl: Seconds of silence after which its claims may be taken over.
            token: A token from the server's token file.
            timeout: Seconds for each call, retries included.
            stall_timeout: While waiting, take over from a writer whose reported progress has not
                changed for this many seconds. By default a writer that runs is never taken over.
            tls: Use TLS, and trust the public authorities. Naming any file below turns it on too.
            ca_cert: The PEM file of the authority that signed the server's certificate.
            client_cert: The PEM file of this client's certificate.
            client_key: The PEM file of that certificate's key.
            cleartext_token: Send the token beyond loopback even without TLS.

        Raises:
            InvalidArgument: A setting is malformed, or a file cannot be read.
        """
        settings = Settings.resolve(
            address,
            run_id=run_id,
            lease_ttl=lease_ttl,
            token=token,
            timeout=timeout,
            stall_timeout=stall_timeout,
            tls=resolve_tls(tls, ca_cert, client_cert, client_key),
            cleartext_token=cleartext_token,
        )
        self._open(Session(settings))

    @classmethod
    def _on[C: BaseClient](cls: type[C], session: Session) -> C:
        """A client of this class that shares another's claims and pins."""
        client = cls.__new__(cls)
        client._open(session)
        return client

    def _open(self, session: Session) -> None:
        self._session = session

    @property
    def address(self) -> str:
        """The registry's address, as the client was given it."""
        return self._session.settings.address

    @property
    def run_id(self) -> str:
        """The run that this client's snapshots and handles belong to."""
        return self._session.settings.run_id

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.address!r}, run_id={self.run_id!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {"settings": self._session.settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy has the same run, and claims and pins of its own."""
        self._open(Session(state["settings"], is_copy=True))


class BaseClaim:
    _attempt: Attempt

    @property
    def granted(self) -> bool:
        """This job is the writer. If not, `snapshot` is finalized and pinned."""
        return self._attempt.granted

    @property
    def snapshot(self) -> Snapshot:
        """After `finalize`, the key's finalized snapshot, even if another job finished first."""
        return self._attempt.snapshot

    @property
    def lost(self) -> bool:
        """A heartbeat has learnt that the claim was taken over or aborted."""
        return self._attempt.lost

    def report_progress(self, elements: int, *, total: int = 0, bytes: int = 0) -> None:
        """Lets waiting jobs see how far the write is. It does not block.

        Args:
            elements: How many are written.
            total: How many there will be, if that is known.
            bytes: How much is written.

        Raises:
            LeaseLost: The claim is `lost`, so the rest of the work would be wasted.
        """
        self._attempt.report_progress(elements, total=total, bytes=bytes)


class BaseWatch:
    _changes: Changes

    @property
    def cursor(self) -> Cursor:
        """Pass it to `watch` to carry on after the last snapshot received."""
        return self._changes.cursor

    def close(self) -> None:
        """Ends the iteration, from any thread or task."""
        self._changes.close()
