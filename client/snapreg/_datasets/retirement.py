"""Retires a snapshot in the registry and in its directory."""

from snapreg._datasets import layout
from snapreg._rpc.client import RegistryClient
from snapreg.v1.resources_pb2 import Snapshot


def invalidate(registry: RegistryClient, snapshot_id: str, reason: str) -> Snapshot:
    snapshot = registry._change_state("InvalidateSnapshot", snapshot_id=snapshot_id, reason=reason)
    layout.unmark(snapshot)
    return snapshot
