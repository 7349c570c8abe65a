"""Executions and their leases."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import bindparam, delete, insert, select, update

from snapreg._common import limits
from snapreg_server.store.dialects import among
from snapreg_server.store.session import Session
from snapreg_server.store.tables import IS_OPEN, executions
from snapreg_server.store.transaction import Transaction

_c = executions.c
_THIS = _c.started_at == bindparam("started_at")

_INSERT = insert(executions)
_RENEW = update(executions).where(_THIS).values(renewed_at=bindparam("now"))
_SHIFT = update(executions).where(IS_OPEN).values(renewed_at=_c.renewed_at + bindparam("ahead"))
_END = update(executions).where(_THIS).values(ended_at=bindparam("now"))
_GET = select(executions).where(_c.id == bindparam("id"))
_GET_MANY = select(executions).where(among(_c.id, "ids"))
_ANY_OPEN = select(_c.started_at).where(IS_OPEN).limit(1)
_OF_RUN = (
    select(executions)
    .where(_c.run_id == bindparam("run_id"))
    .order_by(_c.started_at.desc())
    .limit(bindparam("limit"))
)
_SILENT = select(executions).where(IS_OPEN, _c.renewed_at + _c.lease < bindparam("before"))
_ENDED = select(_c.started_at).where(_c.ended_at > 0, _c.ended_at < bindparam("before"))
_FORGET = delete(executions).where(_c.started_at.in_(_ENDED.limit(limits.BATCH).correlate(None)))


class Lease(NamedTuple):
    """An execution's row."""

    started_at: int
    id: str
    run_id: str
    host: str
    pid: int
    lease: int
    renewed_at: int
    ended_at: int


def add(tx: Transaction, lease: Lease) -> None:
    tx.write(_INSERT, **lease._asdict())


def renew(tx: Transaction, lease: Lease) -> Lease:
    tx.write(_RENEW, started_at=lease.started_at, now=tx.status.now)
    return lease._replace(renewed_at=tx.status.now)


def shift_renewals(tx: Transaction, ahead: int) -> None:
    tx.write(_SHIFT, ahead=ahead)


def end(tx: Transaction, lease: Lease) -> None:
    tx.write(_END, started_at=lease.started_at, now=tx.status.now)


def get(db: Session, execution_id: str) -> Lease | None:
    row = db.one(_GET, id=execution_id)
    return Lease(*row) if row else None


def get_many(db: Session, ids: Sequence[str]) -> list[Lease]:
    return [Lease(*row) for row in db.all(_GET_MANY, ids=db.dialect.values(ids))]


def of_run(db: Session, run_id: str, limit: int = limits.BATCH) -> list[Lease]:
    """Newest first."""
    return [Lease(*row) for row in db.all(_OF_RUN, run_id=run_id, limit=limit)]


def any_open(db: Session) -> bool:
    return db.one(_ANY_OPEN) is not None


def unrenewed(db: Session, before: int) -> list[Lease]:
    """Open executions whose last renewal ran out before then."""
    return [Lease(*row) for row in db.all(_SILENT, before=before)]


def forget_ended(tx: Transaction, before: int) -> int:
    return tx.write_counting(_FORGET, before=before)
