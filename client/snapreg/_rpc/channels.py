"""gRPC channels and errors, the same for the blocking and the asyncio driver."""

import os
import re
import threading
from types import ModuleType
from typing import Any

import grpc

from snapreg import errors
from snapreg._common.addresses import Address
from snapreg._rpc.link import Unreachable
from snapreg._rpc.settings import Settings
from snapreg.v1 import registry_pb2

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_retries", 0),  # plans retry
    ("grpc.enable_channelz", 0),
    ("grpc.use_local_subchannel_pool", 1),  # or a new client inherits another's backoff
    # The default backs off for up to two minutes, which outlasts a lease.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # Notices a dead server during a long wait or an idle watch.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]

# What a failure to connect means. gRPC tells these apart only in its text.
_TLS_MISMATCHES = {
    "WRONG_VERSION_NUMBER": "the server does not use TLS, and this client does; unset "
    "SNAPREG_CA_CERT and SNAPREG_TLS, or give the server a certificate",
    "CERTIFICATE_VERIFY_FAILED": "the server's TLS certificate has expired or is not from an "
    "authority that this client trusts; set SNAPREG_CA_CERT to the one that signed it",
    "Hostname Verification|not in peer certificate": "the server's TLS certificate is for "
    "another name; use an address that it lists",
    "Socket closed|Connection reset|Broken pipe|_ALERT_": "the server hung up at once, as it does "
    "if it needs TLS (set SNAPREG_CA_CERT) or a client certificate that it trusts (set "
    "SNAPREG_CLIENT_CERT and SNAPREG_CLIENT_KEY), and as a proxy does if its server is down",
}

_grpc_started_in: int | None = None  # a process id


def forked() -> bool:
    """Whether gRPC's threads and sockets were left behind in a parent process."""
    return _grpc_started_in is not None and _grpc_started_in != os.getpid()


class Channels:
    """One channel for each replica, opened on first use. `api` is `grpc` or `grpc.aio`."""

    def __init__(self, settings: Settings, api: ModuleType) -> None:
        self.metadata = (("authorization", f"Bearer {settings.token}"),) if settings.token else None
        self._tls = settings.tls
        self._api = api
        self._lock = threading.Lock()
        self._closed = False
        self._channels: dict[Address, Any] = {}
        self._methods: dict[tuple[Address, str], Any] = {}

    def method(self, address: Address, name: str) -> Any:
        if forked():
            raise errors.Misuse(
                "snapreg cannot be used in a process forked from one that has already used it, "
                'because gRPC does not survive a fork. Start workers with the "spawn" method, or '
                "make the call in the parent."
            )
        return self._methods.get((address, name)) or self._add(address, name)

    def detach(self) -> list[Any]:
        """Returns the channels, for the driver to close."""
        if forked():
            return []
        with self._lock:
            self._closed = True
            self._methods.clear()
            channels, self._channels = self._channels, {}
        return list(channels.values())

    def _add(self, address: Address, name: str) -> Any:
        global _grpc_started_in
        with self._lock:
            if self._closed:
                raise errors.Misuse("this client is closed")
            _grpc_started_in = os.getpid()
            if address not in self._channels:
                self._channels[address] = self._open(address)
            channel = self._channels[address]
            kind = channel.unary_stream if name == "Watch" else channel.unary_unary
            method = self._methods[address, name] = kind(
                f"/snapreg.v1.RegistryService/{name}",
                response_deserializer=getattr(registry_pb2, f"{name}Response").FromString,
            )
        return method

    def _open(self, address: Address) -> Any:
        options = [*_OPTIONS, ("grpc.enable_http_proxy", int(not address.is_loopback))]
        if self._tls is None:
            return self._api.insecure_channel(str(address), options)
        ca, cert, key = self._tls.read()
        tls = grpc.ssl_channel_credentials(ca, key, cert)
        return self._api.secure_channel(str(address), tls, options)


def translated(error: Any) -> errors.Error:
    """Our error for a `grpc.RpcError`."""
    details = error.details() or error.code().name
    for key, reason in error.trailing_metadata() or ():
        if key == errors.REASON_TRAILER:
            return errors.for_reason(reason)(details)
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return errors.Error(f"the server is not snapreg, or is older than this client: {details}")
    if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:  # from gRPC itself, or a proxy
        too_large = re.search("larger than max|exceeds (soft |hard )?limit", details)
        return (errors.InvalidArgument if too_large else errors.Overloaded)(details)
    if error.code() == grpc.StatusCode.CANCELLED:  # also how gRPC sheds a flood of calls
        return errors.Unavailable("the call was dropped; the server is overloaded or stopping")
    _, never_connected, cause = details.rpartition("last error: ")
    for signs, meaning in _TLS_MISMATCHES.items():
        if never_connected and re.search(signs, cause):
            return errors.Unavailable(f"{meaning} ({cause})")
    return Unreachable(cause)
