"""Addresses, as both clients and servers read them."""

import ipaddress
from typing import NamedTuple
from urllib.parse import urlsplit

from snapreg.errors import InvalidArgument

DEFAULT_ADDRESS = "127.0.0.1:7070"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Address:
        text = text.strip()
        try:
            parts = urlsplit(f"//{text}")
            if parts.hostname and parts.port is not None and parts.netloc == text:
                return cls(parts.hostname, parts.port)
        except ValueError:
            pass
        raise InvalidArgument(
            f"{text!r} is not an address: write HOST:PORT, as in {DEFAULT_ADDRESS}"
        )

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class UnixSocket(NamedTuple):
    path: str

    @property
    def is_loopback(self) -> bool:
        return True

    def __str__(self) -> str:
        return f"unix:{self.path}"


Endpoint = Address | UnixSocket
