"""Who waits for which key. It is stored, so that every replica can say."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import bindparam, delete, insert, select, update

from snapreg_server.store.dialects import among
from snapreg_server.store.session import Session
from snapreg_server.store.tables import waiters
from snapreg_server.store.transaction import Transaction

_c = waiters.c
_OF_EXECUTION = _c.execution_id == bindparam("execution_id")
_THIS = [column == bindparam(column.name) for column in waiters.primary_key]
_GET = select(waiters).where(*_THIS)
_ADD = insert(waiters)
_DROP = delete(waiters).where(*_THIS)
_DROP_ALL = delete(waiters).where(_OF_EXECUTION)
_STOP = (
    update(waiters)
    .where(_OF_EXECUTION, _c.claim_id == bindparam("claim_id"))
    .values(stopped_at=bindparam("now"))
)
_OF_HASHES = select(waiters).where(among(_c.graph_hash, "graph_hashes"), _c.stopped_at == 0)


class Wait(NamedTuple):
    graph_hash: str
    volume: str
    execution_id: str
    claim_id: str
    began_at: int
    stopped_at: int


def get(db: Session, graph_hash: str, volume: str, execution_id: str) -> Wait | None:
    row = db.one(_GET, graph_hash=graph_hash, volume=volume, execution_id=execution_id)
    return Wait(*row) if row else None


def add(tx: Transaction, wait: Wait) -> None:
    tx.write(_ADD, **wait._asdict())


def drop(tx: Transaction, graph_hash: str, volume: str, execution_id: str) -> None:
    tx.write(_DROP, graph_hash=graph_hash, volume=volume, execution_id=execution_id)


def drop_all(tx: Transaction, execution_id: str) -> None:
    tx.write(_DROP_ALL, execution_id=execution_id)


def stop(tx: Transaction, execution_id: str, claim_id: str) -> None:
    tx.write(_STOP, execution_id=execution_id, claim_id=claim_id, now=tx.status.now)


def of_hashes(db: Session, graph_hashes: Sequence[str]) -> list[Wait]:
    """Those that have not stopped, on any volume."""
    return [Wait(*row) for row in db.all(_OF_HASHES, graph_hashes=db.dialect.values(graph_hashes))]
