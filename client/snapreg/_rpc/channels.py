"""gRPC channels, the same for the blocking and the asyncio transport."""

import os
import threading
from types import ModuleType
from typing import Any

import grpc

from snapreg._common.addresses import Endpoint
from snapreg._common.headers import PROCESS_HEADER
from snapreg._rpc import forks
from snapreg._rpc.settings import Settings
from snapreg.errors import Misuse
from snapreg.v1 import registry_pb2

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_retries", 0),  # plans retry
    ("grpc.enable_channelz", 0),
    ("grpc.use_local_subchannel_pool", 1),  # or a new client inherits another's backoff
    # The default backs off for up to two minutes, which outlasts a lease.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # So that a name which has moved is followed well within a lease. The defaults are 30 s between
    # lookups, and 20 s for each attempt to connect, which is what the second option really sets.
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.min_reconnect_backoff_ms", 5000),
    # Notices a dead server during a long wait or an idle watch.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_KINDS = {"Watch": "unary_stream", "Exchange": "stream_stream"}


class Channels:
    """One channel for each replica, opened on first use. `api` is `grpc` or `grpc.aio`."""

    def __init__(self, settings: Settings, api: ModuleType) -> None:
        token = [("authorization", f"Bearer {settings.token}")] if settings.token else []
        self.metadata = ((PROCESS_HEADER, os.urandom(8).hex()), *token)
        self._tls = settings.tls
        self._api = api
        self._lock = threading.Lock()
        self._closed = False
        self._channels: dict[Endpoint, Any] = {}
        self._methods: dict[tuple[Endpoint, str], Any] = {}
        forks.never_freed_in_a_child(self)

    def method(self, address: Endpoint, name: str) -> Any:
        return self._methods.get((address, name)) or self._add(address, name)

    def detach(self) -> list[Any]:
        """Returns the channels, for the transport to close."""
        with self._lock:
            self._closed = True
            self._methods.clear()
            channels, self._channels = self._channels, {}
        return list(channels.values())

    def _add(self, address: Endpoint, name: str) -> Any:
        with self._lock:
            if self._closed:
                raise Misuse("this client is closed")
            if address not in self._channels:
                self._channels[address] = self._open(address)
            channel = self._channels[address]
            kind = getattr(channel, _KINDS.get(name, "unary_unary"))
            method = self._methods[address, name] = kind(
                f"/snapreg.v1.RegistryService/{name}",
                response_deserializer=getattr(registry_pb2, f"{name}Response").FromString,
            )
        return method

    def _open(self, address: Endpoint) -> Any:
        options = [*_OPTIONS, ("grpc.enable_http_proxy", int(not address.is_loopback))]
        if self._tls is None:
            return self._api.insecure_channel(str(address), options)
        ca, cert, key = self._tls.read()
        tls = grpc.ssl_channel_credentials(ca, key, cert)
        return self._api.secure_channel(str(address), tls, options)
