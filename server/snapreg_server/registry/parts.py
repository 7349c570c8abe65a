"""What the registry notes of a dataset in parts. It is for people, and decides no claim."""

from collections.abc import Mapping, Sequence

from snapreg._common import limits, parts
from snapreg.v1.resources_pb2 import Parts, Snapshot
from snapreg_server.store import part_plans
from snapreg_server.store.part_plans import PartPlan
from snapreg_server.store.session import SECOND
from snapreg_server.store.transaction import Transaction


def note(tx: Transaction, labels: Mapping[str, str], volume: str, *, done: bool) -> None:
    """A part has been claimed for writing, or else is `done`."""
    if not (place := parts.place(labels)):
        return
    known = part_plans.get(tx, place.plan, volume)
    before = int.from_bytes(known.done, "little") if known else 0
    bit = 1 << place.number
    if done and before & bit:
        return
    after = before | bit if done else before & ~bit
    if known and known.complete:  # it is built again, and the job has not looked at later parts
        after &= bit - 1
    plan = PartPlan(
        id=place.plan,
        volume=volume,
        name=labels[parts.PART_OF_LABEL],
        part_count=place.total,
        complete=int(after.bit_count() == place.total),
        updated_at=tx.status.now,
        done=after.to_bytes((place.total + 7) // 8, "little"),
    )
    part_plans.put(tx, plan)


def note_whole(tx: Transaction, of_whole: Sequence[Snapshot], volume: str) -> None:
    """Parts that were reused before an earlier one was built again have lost their marks."""
    newest = max(of_whole, key=lambda part: part.created_at, default=Snapshot())
    place = parts.place(newest.labels)
    if place and place.total == len(of_whole) and (plan := part_plans.get(tx, place.plan, volume)):
        done = ((1 << place.total) - 1).to_bytes(len(plan.done), "little")
        part_plans.put(tx, plan._replace(complete=1, done=done))


def summary(of_whole: Sequence[Snapshot]) -> Parts:
    inputs = sorted({source for part in of_whole for source in part.inputs})
    return Parts(build_seconds=sum(map(build_seconds, of_whole)), inputs=inputs[: limits.BATCH])


def build_seconds(snapshot: Snapshot) -> float:
    return max(0, snapshot.finalized_at - snapshot.created_at) / SECOND
