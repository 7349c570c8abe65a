"""Finds snapshots by their filters, newest first. Any one filter is a range of one index."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, Protocol

from sqlalchemy import ColumnElement, Select, bindparam, literal_column, select

from snapreg.v1.registry_pb2 import ListSnapshotsRequest
from snapreg.v1.resources_pb2 import Snapshot
from snapreg_server.store.dialects import InsertIfNew
from snapreg_server.store.session import Row, Session
from snapreg_server.store.tables import pins, snapshots, terms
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
    return found


def index(tx: Transaction, changed: Iterable[Snapshot]) -> None:
    rows = [{"term": term, "snapshot": s.created_at} for s in changed for term in terms_of(s)]
    tx.write_many(_ADD_TERM, rows)


def reindex(tx: Transaction, before: Snapshot, after: Snapshot) -> None:
    for term in terms_of(before) - terms_of(after):
        tx.write(_DROP_TERM, term=term, snapshot=before.created_at)
    index(tx, [after])


def index_reader(tx: Transaction, snapshot: Snapshot, run_id: str) -> None:
    tx.write(_ADD_TERM, term="reader:" + run_id, snapshot=snapshot.created_at)


def _wanted_terms(request: ListSnapshotsRequest) -> list[str]:
    reader = ["reader:" + request.read_by] if request.read_by else []
    feature = ["feature:" + request.feature] if request.feature else []
    return [*reader, *shared_terms(request), *feature]


def may_scan(request: ListSnapshotsRequest) -> bool:
    """With several filters, most rows of the first may fail the others."""
    others = bool(request.graph_hash) + bool(request.state) + request.pinned
    return len(_wanted_terms(request)) + others > 1


def plan(request: ListSnapshotsRequest) -> tuple[Select[Any], dict[str, object]]:
    """A statement and its parameters, less `before` and `limit`."""
    wanted = {f"term{n}": term for n, term in enumerate(_wanted_terms(request))}
    statement = _statement(len(wanted), bool(request.graph_hash), request.state, request.pinned)
    return statement, {**wanted, "graph_hash": request.graph_hash, "since": request.created_since}


def page(
    db: Session, request: ListSnapshotsRequest, before: int, limit: int
) -> tuple[list[Row], bool]:
    """Rows of (created_at, body)."""
    statement, parameters = plan(request)
    return db.page(statement, before=before, limit=limit, **parameters)


@lru_cache(maxsize=256)
def _statement(term_count: int, by_hash: bool, state: int, pinned: bool) -> Select[Any]:
    """Walks one table and checks the rest row by row, so a planner has no join to reorder."""
    c = snapshots.c
    term_names = [f"term{n}" for n in range(term_count)]
    position: ColumnElement[int] = c.created_at
    checks: list[ColumnElement[bool]] = []
    if by_hash:
        checks.append(c.graph_hash == bindparam("graph_hash"))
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
        # With a hash to walk, `+ 0` keeps it off its own index.
        stored = c.state + literal_column("0") if by_hash else of_snapshot(c.state)
        checks.append(stored == literal_column(str(state)))
    checks += [position >= bindparam("since"), position < bindparam("before")]
    columns: list[ColumnElement[Any]] = [position, of_snapshot(c.body)]
    return select(*columns).where(*checks).order_by(position.desc()).limit(bindparam("limit"))


def _any(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    """EXISTS, in a form that PostgreSQL does not turn into a join."""
    one: ColumnElement[int] = literal_column("1")
    return select(one).where(*conditions).limit(one).scalar_subquery().is_not(None)
