"""A client's settings, from its arguments and the environment."""

import os
import secrets
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from snapreg._common import limits
from snapreg._common.addresses import DEFAULT_ADDRESS, Address, Endpoint
from snapreg._common.credentials import TOKEN, TOKEN_RULE, Certificates
from snapreg._common.local import LOCAL, LocalPaths
from snapreg.errors import InvalidArgument

File = str | os.PathLike[str]


@dataclass(frozen=True)
class Settings:
    addresses: tuple[Endpoint, ...]
    run_id: str
    lease_ttl: float
    timeout: float
    stall_timeout: float | None
    token: str = field(repr=False)
    tls: Certificates | None
    local: LocalPaths | None  # set if the address is `local`
    # Copies of one client that are unpickled in one process find each other by this.
    identity: str = field(default_factory=lambda: secrets.token_hex(8))

    @classmethod
    def resolve(
        cls,
        address: str | None,
        *,
        run_id: str | None,
        lease_ttl: float,
        token: str | None,
        timeout: float,
        stall_timeout: float | None,
        tls: Certificates | None,
        cleartext_token: bool | None,
    ) -> Settings:
        address = address or _variable("SNAPREG_ADDRESS") or DEFAULT_ADDRESS
        addresses: tuple[Endpoint, ...]
        local = LocalPaths.of_this_user() if address.strip().lower() == LOCAL else None
        if local:
            addresses, tls = (local.socket,), None  # file permissions guard it
        else:
            addresses = tuple(Address.parse(part) for part in address.strip(", ").split(","))
        shortest, longest = limits.LEASE_SECONDS
        if not shortest <= lease_ttl <= longest:
            raise InvalidArgument(f"lease_ttl: must be from {shortest} to {longest:,} seconds")
        if not timeout > 0:
            raise InvalidArgument("timeout: must be a positive number of seconds")
        # A token read from a file brings its line end, and perhaps a byte-order mark.
        token = (token or _variable("SNAPREG_TOKEN")).lstrip("\ufeff").strip()
        if token and not TOKEN.fullmatch(token):
            raise InvalidArgument(f"token: {TOKEN_RULE}. Give the token alone, without its role.")
        exposed = [one for one in addresses if token and not tls and not one.is_loopback]
        if exposed and not _switch(cleartext_token, "SNAPREG_CLEARTEXT_TOKEN"):
            raise InvalidArgument(
                f"the token would travel to {exposed[0]} in clear text. Set SNAPREG_CA_CERT to use "
                "TLS or, on a network that you trust, SNAPREG_CLEARTEXT_TOKEN=1."
            )
        return cls(
            addresses=addresses,
            run_id=run_id or _variable("SNAPREG_RUN_ID") or f"run-{secrets.token_hex(6)}",
            lease_ttl=lease_ttl,
            timeout=timeout,
            stall_timeout=_stall_timeout(stall_timeout),
            token=token,
            tls=tls,
            local=local,
        )

    @property
    def address(self) -> str:
        return LOCAL if self.local else ",".join(map(str, self.addresses))


def resolve_tls(
    tls: bool | None, ca_cert: File | None, client_cert: File | None, client_key: File | None
) -> Certificates | None:
    """No variable here shares a name with the server's, which may be set in the same shell."""
    if tls is not None and not tls:
        return None
    files = Certificates(
        _file(ca_cert, "SNAPREG_CA_CERT"),
        _file(client_cert, "SNAPREG_CLIENT_CERT"),
        _file(client_key, "SNAPREG_CLIENT_KEY"),
    )
    if not any(files):
        return files if _switch(tls, "SNAPREG_TLS") else None
    if bool(files.cert) != bool(files.key):
        raise InvalidArgument("client_cert and client_key: give both or neither")
    files.load_into(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    return files


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _stall_timeout(given: float | None) -> float | None:
    text = _variable("SNAPREG_STALL_TIMEOUT")
    if given is None and not text:
        return None
    least, most = limits.STALL_SECONDS
    with suppress(ValueError):
        if least <= (seconds := float(text if given is None else given)) <= most:
            return seconds
    name = "SNAPREG_STALL_TIMEOUT" if given is None else "stall_timeout"
    raise InvalidArgument(f"{name}: must be from {least} to {most:,} seconds")


def _file(given: File | None, name: str) -> Path | None:
    """Absolute, since a copy of the client may run in another directory."""
    path = given or _variable(name)
    return Path(path).expanduser().absolute() if path else None


def _switch(given: bool | None, name: str) -> bool:
    if given is not None:
        return given
    value = _variable(name).lower()
    if value in ("1", "true", "yes", "on"):
        return True
    if value in ("", "0", "false", "no", "off"):
        return False
    raise InvalidArgument(f"{name}: must be 1 or 0")
