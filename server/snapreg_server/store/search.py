"""Finds snapshots by their filters, newest first. Any one filter is a range of an index.

The parts of datasets have ranges of their own, so a list without them need not step over them.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, Protocol

from sqlalchemy import (
    ColumnElement,
    Select,
    bindparam,
    desc,
    literal_column,
    or_,
    select,
    union_all,
)

from snapreg._common import limits
from snapreg._common.parts import is_part
from snapreg.v1.registry_pb2 import ListSnapshotsRequest
from snapreg.v1.resources_pb2 import Snapshot, SnapshotState
from snapreg_server.store.dialects import IndexRange, InsertIfNew, Row
from snapreg_server.store.session import Session
from snapreg_server.store.tables import (
    IS_FINALIZED,
    NOT_FINALIZED,
    Number,
    Word,
    pins,
    snapshots,
    terms,
)
from snapreg_server.store.transaction import Transaction

OF_PART = "part "  # before each stored term of a part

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
        yield run_term(run_id)
    if name := described.name:
        yield "name:" + name
    for label in (labels := described.labels):
        yield f"label:{label}={labels[label]}"
    if volume := described.volume:
        yield "volume:" + volume


def terms_of(snapshot: Snapshot) -> set[str]:
    found = {run_term(snapshot.record.run_id), *shared_terms(snapshot)}
    if features := snapshot.features:
        found.update("feature:" + name for name in features)
    if inputs := snapshot.inputs:
        found.update(map(input_term, (*inputs, *snapshot.parts.inputs)))
    return found


def run_term(run_id: str) -> str:
    return "run:" + run_id


def input_term(snapshot_id: str) -> str:
    return "input:" + snapshot_id


def prefix_of(snapshot: Snapshot) -> str:
    return OF_PART if is_part(snapshot) else ""


def stored_terms(snapshot: Snapshot) -> set[str]:
    found = terms_of(snapshot)
    return {OF_PART + term for term in found} if is_part(snapshot) else found


def index(tx: Transaction, new: Iterable[Snapshot]) -> None:
    tx.append(terms, [(term, s.created_at) for s in new for term in stored_terms(s)])


def reindex(tx: Transaction, before: Snapshot, after: Snapshot) -> None:
    had, has = stored_terms(before), stored_terms(after)
    for term in had - has:
        tx.write(_DROP_TERM, term=term, snapshot=before.created_at)
    tx.append(terms, [(term, before.created_at) for term in has - had])


def index_reader(tx: Transaction, snapshot: Snapshot, run_id: str) -> None:
    tx.write(_ADD_TERM, term=f"{prefix_of(snapshot)}reader:{run_id}", snapshot=snapshot.created_at)


def unindex_reader(tx: Transaction, snapshot: Snapshot, run_id: str) -> None:
    tx.write(_DROP_TERM, term=f"{prefix_of(snapshot)}reader:{run_id}", snapshot=snapshot.created_at)


def unindex(tx: Transaction, snapshot: Snapshot, readers: Iterable[str]) -> None:
    for term in (*terms_of(snapshot), *("reader:" + run_id for run_id in readers)):
        tx.write(_DROP_TERM, term=prefix_of(snapshot) + term, snapshot=snapshot.created_at)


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
    wanted, by_hash, pinned = _wanted_terms(request), bool(request.graph_hash), request.pinned
    window = {"since": request.created_since, "before": before, "limit": limit}

    def walk(state: int, is_part: int | None) -> tuple[list[Row], bool]:
        statement = _statement(len(wanted), by_hash, state, pinned, is_part)
        named = {f"term{n}": term for n, term in enumerate(wanted)}
        named |= {f"part_{name}": OF_PART + term for name, term in named.items()}
        return db.page(statement, graph_hash=request.graph_hash, **window, **named)

    if by_hash or pinned:
        return walk(request.state, 0 if request.without_parts else None)
    if wanted or request.state:
        kinds = [0] if request.without_parts else [0, 1]
        return _merged([walk(request.state, is_part) for is_part in kinds], limit)
    if request.without_parts:
        return _merged([walk(state, 0) for state in SnapshotState.values() if state], limit)
    return walk(0, None)


def _merged(pages: list[tuple[list[Row], bool]], limit: int) -> tuple[list[Row], bool]:
    """A page that was cut has filled the room, so the result ends no later than it does."""
    if len(filled := [page for page in pages if page[0]]) < 2:
        return (filled or pages)[0]
    # One that changed its state between two walks may be in both.
    bodies: dict[int, bytes] = dict(row for rows, _ in filled for row in rows)
    merged: list[Row] = []
    room = limits.PAGE_BYTES
    for position in sorted(bodies, reverse=True)[:limit]:
        if room <= 0:
            return merged, True
        merged.append((position, bodies[position]))
        room -= len(bodies[position])
    return merged, any(cut for _, cut in filled)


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
def _statement(
    term_count: int, by_hash: bool, state: int, pinned: bool, is_part: int | None
) -> Select[Any]:
    """Walks one table and checks the rest row by row, so a planner has no join to reorder.

    `is_part` is 0 or 1, or None for either. A walk over terms or a state needs one or the other.
    """
    c = snapshots.c
    prefixes = {0: [""], 1: ["part_"], None: ["", "part_"]}[is_part]
    wanted = [[bindparam(f"{p}term{n}", type_=Word) for p in prefixes] for n in range(term_count)]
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
    elif wanted:
        position = terms.c.snapshot
        checks.append(terms.c.term == wanted.pop(0)[0])
    elif state:
        return _by_state(state, is_part or 0)
    for spellings in wanted:
        term = terms.alias()
        checks.append(
            or_(*(_any(term.c.term == s, term.c.snapshot == position) for s in spellings))
        )

    def of_snapshot(column: ColumnElement[Any]) -> ColumnElement[Any]:
        if position is c.created_at:
            return column
        return select(column).where(c.created_at == position).scalar_subquery()

    if state:
        stored = unindexed(c.state) if by_hash else of_snapshot(c.state)
        checks.append(stored == literal_column(str(state)))
    if is_part is not None and not term_count:
        checks.append(of_snapshot(c.is_part) == is_part)
    columns: list[ColumnElement[Any]] = [position, of_snapshot(c.body)]
    rows = select(*columns).order_by(position.desc())
    if by_hash:
        return rows.where(newest_of_hash(*checks))
    checks += [position >= bindparam("since"), position < bindparam("before")]
    return rows.where(*checks).limit(bindparam("limit"))


def _by_state(state: int, is_part: int) -> Select[Any]:
    c = snapshots.c
    kind: ColumnElement[int] = literal_column(str(is_part))
    since, before = (bindparam(name, type_=Number) for name in ("since", "before"))
    return (
        select(c.created_at, c.body)
        .where(c.state == literal_column(str(state)))
        .where(IndexRange(c.is_part, kind, c.created_at, since, before).as_comparison(1, 2))
        .order_by(c.is_part.desc(), c.created_at.desc())
        .limit(bindparam("limit"))
    )


def unindexed(column: ColumnElement[int]) -> ColumnElement[int]:
    """The same value, in a form for which no planner will use an index."""
    return column + literal_column("0")


def _any(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    """EXISTS, in a form that PostgreSQL does not turn into a join."""
    one: ColumnElement[int] = literal_column("1")
    return select(one).where(*conditions).limit(one).scalar_subquery().is_not(None)
