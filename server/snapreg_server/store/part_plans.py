"""Which parts of each dataset are done."""

from typing import NamedTuple

from sqlalchemy import bindparam, delete, insert, select

from snapreg_server.store.session import Session
from snapreg_server.store.tables import part_plans
from snapreg_server.store.transaction import Transaction

_c = part_plans.c
_THIS = (_c.id == bindparam("id"), _c.volume == bindparam("volume"))
_GET = select(part_plans).where(*_THIS)
_DROP = delete(part_plans).where(*_THIS)
_ADD = insert(part_plans)
_UNFINISHED = (
    select(part_plans)
    .where(_c.complete == 0)
    .order_by(_c.updated_at.desc())
    .limit(bindparam("limit"))
)
_FORGET = delete(part_plans).where(
    _c.complete == bindparam("complete"), _c.updated_at < bindparam("before")
)


class PartPlan(NamedTuple):
    id: str
    volume: str
    name: str
    part_count: int
    complete: int
    updated_at: int
    done: bytes  # as in UnfinishedDataset


def get(db: Session, plan_id: str, volume: str) -> PartPlan | None:
    row = db.one(_GET, id=plan_id, volume=volume)
    return PartPlan(*row) if row else None


def put(tx: Transaction, plan: PartPlan) -> None:
    tx.write(_DROP, id=plan.id, volume=plan.volume)
    tx.write(_ADD, **plan._asdict())


def unfinished(db: Session, limit: int) -> list[PartPlan]:
    """The most recently updated first."""
    return [PartPlan(*row) for row in db.all(_UNFINISHED, limit=limit)]


def forget(tx: Transaction, before: int) -> None:
    for complete in (0, 1):
        tx.write(_FORGET, complete=complete, before=before)
