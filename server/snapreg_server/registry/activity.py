"""What is going on now, for the overview and `snapreg status`."""

from collections import defaultdict
from typing import Any

from snapreg._common import parts
from snapreg._common.version import VERSION
from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1 import resources_pb2 as pb
from snapreg_server.registry import finding, leases, states, waiting
from snapreg_server.registry.upkeep import DAY
from snapreg_server.store import browse, part_plans, status, uses
from snapreg_server.store.session import Session

_BUILDS = 50
_WAITERS = 100
_DATASETS = 20
_VOLUMES = 20
_FAILURES = 5
_LOOK_BACK = 100
_SUMMED = ("finalized", "bytes", "hits", "misses", "saved_seconds")


def get_status(db: Session, request: rpc.GetStatusRequest) -> rpc.GetStatusResponse:
    now = status.read(db)
    builds, more = _builds(db, now)
    live = sum(build.execution.state == pb.EXECUTION_STATE_LIVE for build in builds)
    datasets, others = _by_dataset(db, builds, now.now)
    totals = sorted(uses.totals(db), key=lambda total: -total.bytes)
    sums: dict[str, Any] = {name: sum(getattr(t, name) for t in totals) for name in _SUMMED}
    return rpc.GetStatusResponse(
        version=VERSION,
        database=db.dialect.compiler.name,
        now=now.now,
        builds=others[:_BUILDS],
        datasets=datasets,
        live_writers=live,
        lapsed_writers=len(builds) - live,
        waiters=sum(build.waiter_count for build in builds),
        more_claims=more,
        failures=_failures(db),
        volumes=[_volume(db, total) for total in totals[:_VOLUMES]],
        volume_count=len(totals),
        total=pb.Volume(**sums),
    )


def unfinished_datasets(db: Session) -> list[pb.UnfinishedDataset]:
    now = status.read(db)
    return _by_dataset(db, _builds(db, now)[0], now.now)[0]


def _builds(db: Session, now: status.Status) -> tuple[list[pb.Build], bool]:
    claims, more = browse.claims(db)
    waiters = waiting.for_claims(db, [claim for _, claim in claims], now)
    builds = [
        pb.Build(
            snapshot=_brief(claim),
            execution=leases.describe(lease, now),
            waiters=its_waiters[:_WAITERS],
            waiter_count=len(its_waiters),
        )
        for (lease, claim), its_waiters in zip(claims, waiters, strict=True)
    ]
    builds.sort(key=lambda build: (-build.waiter_count, build.snapshot.created_at))
    return builds, more


def _by_dataset(
    db: Session, builds: list[pb.Build], now: int
) -> tuple[list[pb.UnfinishedDataset], list[pb.Build]]:
    """The unfinished datasets with the builds of their parts, and the builds that are left."""
    of_plan: dict[tuple[str, str], list[tuple[int, pb.Build]]] = defaultdict(list)
    for build in builds:
        if place := parts.place(build.snapshot.labels):
            of_plan[place.plan, build.snapshot.volume].append((place.number, build))
    plans = {key: plan for key in list(of_plan)[:_DATASETS] if (plan := part_plans.get(db, *key))}
    for plan in part_plans.unfinished(db, _DATASETS):
        if plan.updated_at > now - DAY and len(plans) < _DATASETS:
            plans.setdefault((plan.id, plan.volume), plan)
    datasets = [
        pb.UnfinishedDataset(
            name=plan.name,
            volume=plan.volume,
            part_count=plan.part_count,
            done=plan.done,
            updated_at=plan.updated_at,
            builds=[build for _, build in sorted(of_plan[key], key=lambda pair: pair[0])],
        )
        for key, plan in plans.items()
    ]
    placed = {build.snapshot.id for key in plans for _, build in of_plan[key]}
    return datasets, [build for build in builds if build.snapshot.id not in placed]


def _failures(db: Session) -> list[pb.Snapshot]:
    request = rpc.ListSnapshotsRequest(state=states.ABANDONED, page_size=_LOOK_BACK)
    abandoned = finding.listed(db, request).snapshots
    return [_brief(snapshot) for snapshot in abandoned if snapshot.writer.failed][:_FAILURES]


def _brief(snapshot: pb.Snapshot) -> pb.Snapshot:
    snapshot.ClearField("ingredients")
    return snapshot


def _volume(db: Session, total: uses.Totals) -> pb.Volume:
    """A directory's volume is a random id, which nobody would recognise without its root."""
    volume = pb.Volume(id=total.volume, **{name: getattr(total, name) for name in _SUMMED})
    if total.volume.startswith("dir:"):
        for page_size in (2, _LOOK_BACK):  # the newest will do, unless they are being written
            request = rpc.ListSnapshotsRequest(volume=total.volume, page_size=page_size)
            for snapshot in finding.listed(db, request).snapshots:
                uri = snapshot.uri.rstrip("/")
                if snapshot.path and uri.endswith(path := "/" + snapshot.path):
                    volume.root, volume.host = uri.removesuffix(path) or "/", snapshot.writer.host
                    return volume
    return volume
