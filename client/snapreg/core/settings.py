"""A client's settings, from its arguments and the environment."""

import os
import secrets
from dataclasses import dataclass, field

from snapreg import limits
from snapreg.addresses import DEFAULT_ADDRESS, Address
from snapreg.errors import InvalidArgument


@dataclass(frozen=True)
class Settings:
    addresses: tuple[Address, ...]
    run_id: str
    lease_ttl: float
    timeout: float
    token: str = field(repr=False)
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
    ) -> "Settings":
        address = address or _variable("SNAPREG_ADDRESS") or DEFAULT_ADDRESS
        shortest, longest = limits.LEASE_SECONDS
        if not shortest <= lease_ttl <= longest:
            raise InvalidArgument(f"lease_ttl: must be from {shortest} to {longest:,} seconds")
        if not timeout > 0:
            raise InvalidArgument("timeout: must be a positive number of seconds")
        return cls(
            addresses=tuple(Address.parse(part) for part in address.strip(", ").split(",")),
            run_id=run_id or _variable("SNAPREG_RUN_ID") or f"run-{secrets.token_hex(6)}",
            lease_ttl=lease_ttl,
            timeout=timeout,
            token=token or _variable("SNAPREG_TOKEN"),
        )

    @property
    def address(self) -> str:
        return ",".join(map(str, self.addresses))


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()
