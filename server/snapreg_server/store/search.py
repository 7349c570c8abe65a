"""Finds snapshots by their filters, newest first. Any one filter is a range of an index."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, Protocol

from sqlalchemy import ColumnElement, Select, bindparam, desc, literal_column, select, union_all

from snapreg.v1.registry_pb2 import ListSnapshotsRequest
from snapreg.v1.resources_pb2 import Snapshot
from snapreg_server.store.dialects import InsertIfNew, Row
from snapreg_server.store.session import Session
from snapreg_server.store.tables import IS_FINALIZED, NOT_FINALIZED, Number, pins, snapshots, terms
from snapreg_server.store.transaction import Transaction

_ADD_TERM = InsertIfNew(terms)
_DROP_TERM = terms.delete().where(*(column == bindparam(column.name) for column in terms.c))


class Described(Protocol):
    """The fields that a snapshot shares with the filters of lists and watches."""

    run_id: str
    name: str
    volume: str

    @property
    def labels(self) -> Mapping[str, str]: ...


def shared_terms(described: Described) -> Iterator[str]:
    """The likely rarest first, since a search walks its first term and checks the others."""
    if run_id := described.run_id:
        yield "run:" + run_id
    if name := described.name:
        yield "name:" + name
    for label in (labels := described.labels):
        yield f"label:{label}={labels[label]}"
    if volume := described.volume:
        yield "volume:" + volume


def terms_of(snapshot: Snapshot) -> set[str]:
    found = {"run:" + snapshot.record.run_id, *shared_terms(snapshot)}
    if features := snapshot.features:
        found.update("feature:" + name for name in features)
    if inputs := snapshot.inputs:
        found.update(map(input_term, inputs))
    return found


def input_term(snapshot_id: str) -> str:
    return "input:" + snapshot_id


def index(tx: Transaction, new: Iterable[Snapshot]) -> None:
    tx.append(terms, [(term, s.created_at) for s in new for term in terms_of(s)])


def reindex(tx: Transaction, before: Snapshot, after: Snapshot) -> None:
    had, has = terms_of(before), terms_of(after)
    for term in had - has:
        tx.write(_DROP_TERM, term=term, snapshot=before.created_at)
    tx.append(terms, [(term, before.created_at) for term in has - had])


def index_reader(tx: Transaction, snapshot: Snapshot, run_id: str) -> None:
    tx.write(_ADD_TERM, term="reader:" + run_id, snapshot=snapshot.created_at)


def unindex(tx: Transaction, snapshot: Snapshot, readers: Iterable[str]) -> None:
    for term in (*terms_of(snapshot), *("reader:" + run_id for run_id in readers)):
        tx.write(_DROP_TERM, term=term, snapshot=snapshot.created_at)


def _wanted_terms(request: ListSnapshotsRequest) -> list[str]:
    reader = ["reader:" + request.read_by] if request.read_by else []
    feature = ["feature:" + request.feature] if request.feature else []
    made_from = [input_term(request.made_from)] if request.made_from else []
    return [*made_from, *reader, *shared_terms(request), *feature]


def may_scan(request: ListSnapshotsRequest) -> bool:
    """With several filters, most rows of the first may fail the others."""
    others = bool(request.graph_hash) + bool(request.state) + request.pinned
    return len(_wanted_terms(request)) + others > 1


def page(
    db: Session, request: ListSnapshotsRequest, before: int, limit: int
) -> tuple[list[Row], bool]:
    """Rows of (created_at, body)."""
    wanted = {f"term{n}": term for n, term in enumerate(_wanted_terms(request))}
    statement = _statement(len(wanted), bool(request.graph_hash), request.state, request.pinned)
    window = {"since": request.created_since, "before": before, "limit": limit}
    return db.page(statement, graph_hash=request.graph_hash, **window, **wanted)


def newest_of_hash(*checks: ColumnElement[bool]) -> ColumnElement[bool]:
    """Picks the newest `limit` rows of `graph_hash` from `since` until `before`.

    They lie in two indexes. One statement reads both, or it could miss a row that changes state.
    """
    c = snapshots.c
    limit = bindparam("limit", type_=Number)
    # The finalized, one for each volume, need sorting, which beats walking the table in order.
    time = unindexed(c.created_at)
    walks = [
        select(position.label("position"))
        .where(kind, c.graph_hash == bindparam("graph_hash"), *checks)
        .where(time >= bindparam("since"), position < bindparam("before"))
        .order_by(position.desc())
        .limit(limit)
        .subquery()
        for kind, position in ((IS_FINALIZED, time), (NOT_FINALIZED, c.created_at))
    ]
    return c.created_at.in_(union_all(*map(select, walks)).order_by(desc("position")).limit(limit))


@lru_cache(maxsize=256)
def _statement(term_count: int, by_hash: bool, state: int, pinned: bool) -> Select[Any]:
    """Walks one table and checks the rest row by row, so a planner has no join to reorder."""
    c = snapshots.c
    term_names = [f"term{n}" for n in range(term_count)]
    position: ColumnElement[int] = c.created_at
    checks: list[ColumnElement[bool]] = []
    if by_hash:
        if pinned:
            checks.append(_any(pins.c.snapshot == position))
    elif pinned:
        position = pins.c.snapshot
        other = pins.alias()  # one pin stands for all of a snapshot's
        checks.append(
            ~_any(other.c.snapshot == position, other.c.execution_id < pins.c.execution_id)
        )
    elif term_names:
        position = terms.c.snapshot
        checks.append(terms.c.term == bindparam(term_names.pop(0)))
    for name in term_names:
        term = terms.alias()
        checks.append(_any(term.c.term == bindparam(name), term.c.snapshot == position))

    def of_snapshot(column: ColumnElement[Any]) -> ColumnElement[Any]:
        if position is c.created_at:
            return column
        return select(column).where(c.created_at == position).scalar_subquery()

    if state:
        stored = unindexed(c.state) if by_hash else of_snapshot(c.state)
        checks.append(stored == literal_column(str(state)))
    columns: list[ColumnElement[Any]] = [position, of_snapshot(c.body)]
    rows = select(*columns).order_by(position.desc())
    if by_hash:
        return rows.where(newest_of_hash(*checks))
    checks += [position >= bindparam("since"), position < bindparam("before")]
    return rows.where(*checks).limit(bindparam("limit"))


def unindexed(column: ColumnElement[int]) -> ColumnElement[int]:
    """The same value, in a form for which no planner will use an index."""
    return column + literal_column("0")


def _any(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    """EXISTS, in a form that PostgreSQL does not turn into a join."""
    one: ColumnElement[int] = literal_column("1")
    return select(one).where(*conditions).limit(one).scalar_subquery().is_not(None)
