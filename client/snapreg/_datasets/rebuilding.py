"""`rebuild=True`: a run retires what it would have reused, once, however many of its ranks ask.

The ranks agree through the registry alone. A key has been rebuilt for a run if one of its snapshots
was built with the run's label, or replaces one that was retired with the run's reason. The second
matters when some other job gets the claim.
"""

import math
import time
from collections.abc import Iterable
from functools import cached_property

from snapreg._datasets import retirement, wholes
from snapreg._rpc.client import RegistryClient
from snapreg._rpc.execution import IMPORTED_AT
from snapreg._storage.base import Root
from snapreg.v1.registry_pb2 import GetTimeRequest
from snapreg.v1.resources_pb2 import EXECUTION_STATE_LIVE, Execution, Snapshot

LABEL = "rebuilt_for"  # on what is built with `rebuild=True`: the run that asked


class Rebuild:
    def __init__(self, registry: RegistryClient, root: Root) -> None:
        self._registry, self._root = registry, root
        self._reason = f"run {registry.run_id!r} asked for a rebuild"

    def retire_if_old(self, snapshot: Snapshot) -> bool:
        """Takes a snapshot that the job has pinned, and says whether it is now retired."""
        if self._is_labelled(snapshot):
            return False
        # A whole goes with any of its parts. All go now, or a job that does not ask for a rebuild
        # could put old ones together with new ones.
        each = wholes.read(self._root, snapshot) if wholes.is_whole(snapshot) else [snapshot]
        return self._retire_old(each)

    def retire_dormant(self, claim: Snapshot) -> None:
        """Before a build. A collected or damaged snapshot of its key could otherwise come back."""
        earlier = self._registry.list_snapshots(
            graph_hash=claim.record.graph_hash, volume=claim.volume
        )
        self._retire_old(filter(retirement.may_come_back, earlier))

    def _retire_old(self, snapshots: Iterable[Snapshot]) -> bool:
        old = [one for one in snapshots if not self._is_new(one)]
        for one in old:
            retirement.invalidate(self._registry, one.id, self._reason, self._root)
        return bool(old)

    def _is_new(self, snapshot: Snapshot) -> bool:
        """Goes back through its key's snapshots, from this one to the last before the launch."""
        reached = False
        for other in self._registry.list_snapshots(
            graph_hash=snapshot.record.graph_hash, volume=snapshot.volume, page_size=20
        ):
            if reached and other.reason == self._reason:
                return True
            reached |= other.id == snapshot.id
            if reached and self._is_labelled(other) and other.finalized_at:
                return True
            if reached and other.finalized_at and other.created_at < self._launched_at:
                break
        return False

    def _is_labelled(self, snapshot: Snapshot) -> bool:
        is_ours = snapshot.labels.get(LABEL) == self._registry.run_id
        return is_ours and snapshot.created_at >= self._launched_at

    @cached_property
    def _launched_at(self) -> int:
        """Since when, by the registry's clock, the run has had some process running.

        A run's id alone will not do: a cluster gets the same one each time that it is launched.
        """
        registry = self._registry
        now = registry._run(registry._session.call("GetTime", GetTimeRequest())).now
        since: int = now - int((time.monotonic() - IMPORTED_AT) * 1e6)
        for execution in sorted(registry.get_run().executions, key=_end_of, reverse=True):
            if _end_of(execution) >= since:
                since = min(since, execution.started_at)
        return since


def _end_of(execution: Execution) -> float:
    if execution.state == EXECUTION_STATE_LIVE:
        return math.inf
    return min(execution.ended_at or math.inf, execution.renewed_at + execution.lease_seconds * 1e6)
