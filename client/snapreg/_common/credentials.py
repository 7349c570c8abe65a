"""Tokens and certificates, as both clients and servers read them."""

import re
import ssl
from pathlib import Path
from typing import NamedTuple, NoReturn

from snapreg.errors import InvalidArgument

# What RFC 6750 allows in a bearer token, and well inside gRPC's 8 kB of headers.
TOKEN = re.compile(r"[A-Za-z0-9._~+/=-]{1,4096}")
TOKEN_RULE = "a token has only letters, digits and . _ ~ + / = -, and at most 4,096 of them"


class Certificates(NamedTuple):
    """PEM files: whom one side of a TLS connection trusts, and what it shows."""

    ca: Path | None
    cert: Path | None
    key: Path | None

    def load_into(self, context: ssl.SSLContext) -> None:
        """Also the way to check them, since gRPC does not say what is wrong with a file."""
        ca, _, _ = self.read()
        try:
            if ca is not None:
                context.load_verify_locations(cadata=ca.decode() or "empty")
        except ssl.SSLError:
            raise InvalidArgument(f"{self.ca} holds no certificate in PEM form") from None
        try:
            if self.cert:
                context.load_cert_chain(self.cert, self.key, self._refuse_passphrase)
        except ssl.SSLError:
            raise InvalidArgument(
                f"{self.cert} and {self.key} are not a certificate and its own key, in PEM form"
            ) from None

    def read(self) -> list[bytes | None]:
        return [_read(path) if path else None for path in self]

    def _refuse_passphrase(self) -> NoReturn:
        raise InvalidArgument(f"{self.key} has a passphrase; remove it with `openssl pkey`")


def _read(path: Path) -> bytes:
    if "PRIVATE KEY" in str(path):
        raise InvalidArgument("give the path of the key's file, not the key itself")
    try:
        return path.read_text("utf-8-sig", "ignore").encode("ascii", "ignore")
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
