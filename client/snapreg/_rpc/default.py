"""The process-wide client's session, for all that is given no client of its own."""

import hashlib
import json
import os
import socket

from snapreg._rpc.base import BaseClient
from snapreg._rpc.session import Session

_sessions: dict[None, Session] = {}  # at most one; `setdefault` settles a race without a lock


def default_session() -> Session:
    """Set up by the SNAPREG_* variables as they are at first use. It is never closed."""
    return _sessions.get(None) or _sessions.setdefault(None, BaseClient(run_id=_run_id())._session)


def _run_id() -> str | None:
    """Workers are only checked against each other if they share a run, so a cluster is one."""
    cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster") or _torch_cluster()
    if not cluster or os.environ.get("SNAPREG_RUN_ID"):
        return None
    return (
        f"cluster-{hashlib.sha256(json.dumps(cluster, sort_keys=True).encode()).hexdigest()[:12]}"
    )


def _torch_cluster() -> list[str] | None:
    """From what torchrun sets, as does any launcher for `init_process_group`'s default."""
    names = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE")
    if not all(map(os.environ.get, names)):
        return None
    found = [os.environ.get(name, "") for name in (*names, "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")]
    is_loopback = found[0] in ("localhost", "::1") or found[0].startswith("127.")
    return [*found, socket.gethostname() if is_loopback else ""]
