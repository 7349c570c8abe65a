"""Workers that shard different draws of one dataset would repeat some elements and drop others."""

import os
import socket

from snapreg._rpc.client import RegistryClient
from snapreg.errors import Diverged
from snapreg.v1.resources_pb2 import EXECUTION_STATE_LIVE, Snapshot


def check_agreement(registry: RegistryClient, mine: Snapshot) -> None:
    """Each process looks only once it has its own pin, so of any two the later sees the earlier."""
    if not mine.finalized_at:
        return  # the job is going on without the registry
    for other in registry.list_snapshots(graph_hash=mine.record.graph_hash, pinned=True):
        if other.content_digest not in ("", mine.content_digest) and any(
            execution.run_id == registry.run_id
            and execution.state == EXECUTION_STATE_LIVE
            and (execution.host, execution.pid) != (socket.gethostname(), os.getpid())
            for execution in registry.get_snapshot(other.id).pinned_by
        ):
            raise Diverged(
                f"Run {registry.run_id!r} has two versions of {mine.name or 'a dataset'}: "
                f"{mine.uri} and {other.uri}. Its build is random, so workers that shard it would "
                "repeat and drop elements. Set a seed, or give all workers one shared root."
            )
