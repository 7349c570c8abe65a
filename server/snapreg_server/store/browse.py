"""Reads for people who are looking around. Each takes a limited range of one index."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import and_, bindparam, func, select, union_all

from snapreg._common import limits
from snapreg.v1.resources_pb2 import Snapshot
from snapreg_server.store.dialects import among
from snapreg_server.store.executions import Lease
from snapreg_server.store.search import OF_PART, newest_of_hash, prefix_of, unindexed
from snapreg_server.store.session import Session
from snapreg_server.store.snapshots import unpack
from snapreg_server.store.tables import (
    IS_CLAIMED,
    IS_FINALIZED,
    IS_OPEN,
    NOT_FINALIZED,
    executions,
    snapshots,
    terms,
)

_c = snapshots.c
_MATCHES = select(_c.created_at, _c.id, _c.state).limit(bindparam("limit"))
_OF_TERM = (terms.c.term == bindparam("term"), terms.c.snapshot < bindparam("before"))
_BY_TERM = _MATCHES.where(*_OF_TERM, _c.created_at == unindexed(terms.c.snapshot)).order_by(
    terms.c.snapshot.desc()
)
_BY_HASH = _MATCHES.limit(None).where(newest_of_hash()).order_by(_c.created_at.desc())
_ID_PREFIX, _HASH_PREFIX = (
    _MATCHES.where(column >= bindparam("low"), column < bindparam("high")).order_by(column)
    for column in (_c.id, _c.graph_hash)
)
_BY_PREFIX = [
    _ID_PREFIX,
    union_all(*(select(_HASH_PREFIX.where(k).subquery()) for k in (IS_FINALIZED, NOT_FINALIZED))),
]
_NTH_OF_TERM = (
    select(terms.c.snapshot)
    .where(*_OF_TERM)
    .order_by(terms.c.snapshot.desc())
    .limit(1)
    .offset(bindparam("skip"))
)

# Only an outer join makes SQLite start from the executions. It would rather walk every WRITING
# snapshot, claimed or not. `coalesce` keeps it from seeing that an inner join would do.
_CLAIMS = (
    select(executions, _c.body)
    .select_from(
        executions.outerjoin(snapshots, and_(_c.execution_id == executions.c.id, IS_CLAIMED))
    )
    .where(IS_OPEN, func.coalesce(_c.created_at, 0) > 0)
    .limit(bindparam("limit"))
)
_OPEN_EXECUTIONS = select(executions).where(IS_OPEN, among(executions.c.run_id, "run_ids"))


class Match(NamedTuple):
    created_at: int
    id: str
    state: int


def matching(db: Session, text: str, before: int, limit: int) -> list[list[Match]]:
    """For each thing that `text` could be in full, its newest snapshots."""
    window = {"before": before, "limit": limit}
    found = [db.all(_BY_HASH, graph_hash=text, since=0, **window)]
    kinds = ("name", "run", "reader", "label", "feature", "volume")
    for kind in (*kinds, f"{OF_PART}name", f"{OF_PART}label"):
        found.append(db.all(_BY_TERM, term=f"{kind}:{text}", **window))
    return [[Match(*row) for row in rows] for rows in found]


def starting_with(db: Session, start: str, limit: int) -> list[list[Match]]:
    """Snapshots by the start of their id, and by that of their hash. Neither is in time order."""
    bounds = {"low": start, "high": start + "\U0010ffff", "limit": limit}
    return [[Match(*row) for row in db.all(query, **bounds)] for query in _BY_PREFIX]


def reach_of_name(db: Session, snapshot: Snapshot, count: int) -> int:
    """The `created_at` that lies `count` snapshots of its name back, or 0 if there are fewer."""
    term = f"{prefix_of(snapshot)}name:{snapshot.name}"
    row = db.one(_NTH_OF_TERM, term=term, before=snapshot.created_at, skip=count - 1)
    return int(row[0]) if row else 0


def claims(db: Session) -> tuple[list[tuple[Lease, Snapshot]], bool]:
    """A page of the claims in force, in no order, and whether there are more."""
    rows, cut = db.page(_CLAIMS, limit=limits.BATCH + 1)
    found = [(Lease(*row[:-1]), unpack(row[-1])[0]) for row in rows[: limits.BATCH]]
    return found, cut or len(rows) > limits.BATCH


def open_executions(db: Session, run_ids: Sequence[str]) -> list[Lease]:
    return [Lease(*row) for row in db.all(_OPEN_EXECUTIONS, run_ids=db.dialect.values(run_ids))]
