"""Chooses healthy snapshots to delete by age and size, and keeps what a kept one needs."""

from collections import defaultdict
from datetime import timedelta
from functools import cache

from snapreg._common import display
from snapreg._datasets.catalog import Catalog
from snapreg._datasets.findings import Finding
from snapreg._rpc.client import RegistryClient
from snapreg.v1 import resources_pb2 as pb
from snapreg.v1.registry_pb2 import GetTimeRequest

HEALTHY = ("kept", "recover")


def apply(
    registry: RegistryClient,
    findings: list[Finding],
    snapshots: dict[str, pb.Snapshot],
    unused_for: timedelta | None,
    max_size: int | None,
) -> list[Finding]:
    """Turns healthy findings into "delete" as the limits demand, least recently used first."""
    outcomes = {finding.snapshot_id: finding for finding in findings if finding.snapshot_id}
    catalog = cache(lambda: Catalog(registry, len(outcomes)))  # most plans delete nothing

    def needed_by(snapshot_id: str) -> str | None:
        """Names a snapshot that stays and was made from this one, in any root."""
        seen, pending = {snapshot_id}, [snapshot_id]
        while pending:
            for made in catalog().made_from(pending.pop()):
                if made.id in outcomes:
                    if outcomes[made.id].outcome in (*HEALTHY, "spared"):
                        return f"snapshot {made.id}"
                elif made.state == pb.SNAPSHOT_STATE_FINALIZED:
                    return f"snapshot {made.id} at {made.uri}; if that has gone, invalidate it"
                if made.id not in seen:
                    seen.add(made.id)
                    pending.append(made.id)
        return None

    # By the clock that set `used_at`, which may differ from this machine's.
    now = registry._run(registry._session.call("GetTime", GetTimeRequest())).now
    total = sum(f.bytes for f in findings if f.outcome in (*HEALTHY, "spared"))
    last_uses = _last_uses(snapshots)
    healthy = {snapshot_id for snapshot_id, f in outcomes.items() if f.outcome in HEALTHY}
    for snapshot_id in sorted(healthy, key=last_uses.__getitem__):
        finding, used_at = outcomes[snapshot_id], last_uses[snapshot_id][0]
        idle = max(0, now - used_at)
        if unused_for is not None and timedelta(microseconds=idle) >= unused_for:
            reason = f"unused for {display.duration(idle)}"
        elif max_size is not None and total > max_size:
            reason = f"least recently used, {display.age(used_at, now)}"
        else:
            break
        if user := needed_by(snapshot_id):
            outcome = "recover" if finding.outcome == "recover" else "spared"
            outcomes[snapshot_id] = finding.but(outcome, f"needed by {user}")
        else:
            outcomes[snapshot_id] = finding.but("delete", reason)
            total -= finding.bytes
    for snapshot_id, finding in outcomes.items():
        is_waste = finding.outcome == "delete" and snapshot_id not in healthy
        if is_waste and snapshots[snapshot_id].finalized_at and (user := needed_by(snapshot_id)):
            outcomes[snapshot_id] = finding.but("spared", f"needed by {user}")
    return [outcomes.get(finding.snapshot_id, finding) for finding in findings]


def _last_uses(snapshots: dict[str, pb.Snapshot]) -> dict[str, tuple[int, int, int]]:
    """A sort key for each id: its last use, its depth below that use, and its creation.

    Using a snapshot counts as using its inputs, so an input sorts after all that was made from it.
    """
    order = {s.id: (s.used_at, 0, s.created_at) for s in snapshots.values()}
    users: defaultdict[str, int] = defaultdict(int)
    for snapshot in snapshots.values():
        for source in snapshot.inputs:
            users[source] += 1
    ready = [snapshot_id for snapshot_id in snapshots if not users[snapshot_id]]
    while ready:
        made = snapshots[ready.pop()]
        used_at, depth, _ = order[made.id]
        for source in made.inputs:
            if source in order:
                if made.state != pb.SNAPSHOT_STATE_DELETED:
                    order[source] = max(order[source], (used_at, depth + 1, order[source][2]))
                users[source] -= 1
                if not users[source]:
                    ready.append(source)
    return order
