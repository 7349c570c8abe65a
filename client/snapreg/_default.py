"""The client that `snapreg.tf` uses when it is given none."""

import hashlib
import json
import os
import threading
from functools import cache

from snapreg._client import Client

_lock = threading.Lock()


def client_or_default(registry: Client | None) -> Client:
    if registry is None:
        with _lock:
            return _default()
    if not isinstance(registry, Client):
        raise TypeError(f"registry must be a snapreg.Client, not {type(registry).__name__}")
    return registry


@cache
def _default() -> Client:
    # Workers are only checked against each other if they share a run, so a cluster is one.
    cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster")
    if not cluster or os.environ.get("SNAPREG_RUN_ID"):
        return Client()
    digest = hashlib.sha256(json.dumps(cluster, sort_keys=True).encode()).hexdigest()
    return Client(run_id=f"cluster-{digest[:12]}")
