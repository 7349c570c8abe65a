"""The client behind `registry=None`."""

from snapreg._client import Client
from snapreg._rpc.default import default_session


def client_or_default(registry: Client | None) -> Client:
    if registry is None:
        return Client._on(default_session())
    if not isinstance(registry, Client):
        raise TypeError(f"registry must be a snapreg.Client, not {type(registry).__name__}")
    return registry
