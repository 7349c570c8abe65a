"""Removes what would otherwise grow for ever: ended runs' handles, and deleted snapshots' rows.

Servers may be running. Rows are found without the write lock. They are judged again and removed
under it, in turns so short that other writers hardly wait.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial

from sqlalchemy import Select, bindparam, delete, func, or_, select

from snapreg._common import limits
from snapreg.v1.registry_pb2 import ListSnapshotsRequest
from snapreg.v1.resources_pb2 import SNAPSHOT_STATE_DELETED, Snapshot
from snapreg_server.store import search, status
from snapreg_server.store.session import Clock, Session
from snapreg_server.store.snapshots import unpack
from snapreg_server.store.tables import (
    IS_OPEN,
    Number,
    Word,
    events,
    executions,
    file_lists,
    handles,
    readers,
    snapshots,
    terms,
    timelines,
)
from snapreg_server.store.transaction import Transaction

# What is counted. The first two are removed, and the others say why an old, deleted snapshot stays.
HANDLES, SNAPSHOTS = "handles", "snapshots"
NEEDED, RETIRED, COLLECTED, RECENT = "needed", "retired", "collected", "recent"

_TURN_SECONDS = 0.02
_LOCK_WAIT_SECONDS = 60

_BEFORE, _RUN = bindparam("before", type_=Number), bindparam("run_id", type_=Word)
_h, _s, _e = handles.c, snapshots.c, executions.c

_OLD_HANDLES = (
    select(_h.run_id, _h.created_at)
    .where(_h.created_at > bindparam("after"), _h.created_at < _BEFORE)
    .order_by(_h.created_at)
    .limit(limits.BATCH)
    .subquery()
)
_SPANS = select(
    _OLD_HANDLES.c.run_id,
    func.min(_OLD_HANDLES.c.created_at),
    func.max(_OLD_HANDLES.c.created_at),
    func.count(),
).group_by(_OLD_HANDLES.c.run_id)
_SIGNS_OF_LIFE: list[Select[int]] = [
    select(_e.started_at)
    .where(_e.run_id == _RUN, or_(search.unindexed(_e.ended_at) == 0, _e.ended_at >= _BEFORE))
    .limit(1),
    select(_h.created_at).where(_h.run_id == _RUN, _h.created_at >= _BEFORE).limit(1),
    select(terms.c.snapshot)
    .where(terms.c.term == bindparam("term"), terms.c.snapshot >= _BEFORE)
    .limit(1),
    select(timelines.c.updated_at).where(
        timelines.c.run_id == _RUN, timelines.c.updated_at >= _BEFORE
    ),
]
_DROP_HANDLES = delete(handles).where(
    _h.run_id == _RUN, _h.created_at.between(bindparam("first"), bindparam("last"))
)

_KEY = bindparam("key", type_=Number)
_BODY = select(_s.body).where(_s.created_at == _KEY)
_MADE_FROM = select(terms.c.snapshot).where(
    terms.c.term.in_([bindparam("term"), bindparam("of_part")])
)
_CHANGED = select(events.c.at).where(events.c.revision == bindparam("revision"))
_WRITER = select(_e.started_at).where(_e.id == bindparam("id"), IS_OPEN)
_READERS = select(readers.c.run_id).where(readers.c.snapshot == _KEY)
_DROP_SNAPSHOT = [
    delete(key.table).where(key == _KEY)
    for key in (readers.c.snapshot, file_lists.c.snapshot, _s.created_at)
]

type _Removal = Callable[[Transaction], int]  # gives the number that it removed


class Pruning:
    """The plan and the removal share one cutoff, by the registry's clock."""

    def __init__(self, db: Session, age: int, *, collected: bool) -> None:
        self._db = db
        self._collected = collected
        self.before = status.read(db).now - age

    def plan(self) -> Counter[str]:
        """Counts what would go, and the deleted snapshots that would stay. It writes nothing."""
        counts = Counter({HANDLES: sum(count for count, _ in self._old_handles())})
        counts.update(fate for page in self._old_snapshots() for fate, _ in page)
        return counts

    def carry_out(self) -> Counter[str]:
        """Each turn is a whole transaction, so it may be interrupted and run again."""
        counts: Counter[str] = Counter()
        with closing(Transaction(self._db.dialect, Clock())) as tx:
            for _, removals in self._old_handles():
                counts[HANDLES] += _in_turns(tx, removals)
            for page in self._old_snapshots():
                doomed = [key for fate, key in page if fate == SNAPSHOTS]
                counts[SNAPSHOTS] += _in_turns(tx, [partial(self._drop, key) for key in doomed])
        return counts

    def _old_handles(self) -> Iterator[tuple[int, list[_Removal]]]:
        after = 0
        while spans := self._db.all(_SPANS, after=after, before=self.before):
            after = max(last for _, _, last, _ in spans)
            ended = [span for span in spans if self._has_ended(self._db, span[0])]
            yield (
                sum(count for *_, count in ended),
                [partial(self._drop_handles, run, first, last) for run, first, last, _ in ended],
            )

    def _has_ended(self, db: Session, run_id: str) -> bool:
        given = {"run_id": run_id, "term": search.run_term(run_id), "before": self.before}
        return not any(db.one(sign, **given) for sign in _SIGNS_OF_LIFE)

    def _drop_handles(self, run_id: str, first: int, last: int, tx: Transaction) -> int:
        if not self._has_ended(tx, run_id):
            return 0
        return tx.write_counting(_DROP_HANDLES, run_id=run_id, first=first, last=last)

    def _old_snapshots(self) -> Iterator[list[tuple[str, int]]]:
        """Pages of (fate, key). The newest come first, so that most go before their inputs."""
        before = self.before
        deleted = ListSnapshotsRequest(state=SNAPSHOT_STATE_DELETED)
        while rows := search.page(self._db, deleted, before, limits.BATCH)[0]:
            before, known = rows[-1][0], dict[int, tuple[str, str]]()
            yield [(self._fate(self._db, unpack(body)[0], known), key) for key, body in rows]

    def _fate(self, db: Session, snapshot: Snapshot, known: dict[int, tuple[str, str]]) -> str:
        """It goes only if all that was made from it goes, since an invalidation follows that chain.

        `known` holds the ids and own fates of those met so far: thousands of parts share one whole.
        """
        if (fate := self._own_fate(db, snapshot)) != SNAPSHOTS:
            return fate
        seen, pending = {snapshot.created_at}, [snapshot.id]
        while pending:
            term = search.input_term(pending.pop())
            for (key,) in db.all(_MADE_FROM, term=term, of_part=search.OF_PART + term):
                if key not in known and (made := _get(db, key)):
                    known[key] = made.id, self._own_fate(db, made)
                if key in known and key not in seen:
                    seen.add(key)
                    made_id, fate = known[key]
                    if fate != SNAPSHOTS:
                        return NEEDED
                    pending.append(made_id)
        return SNAPSHOTS

    def _own_fate(self, db: Session, snapshot: Snapshot) -> str:
        if snapshot.state != SNAPSHOT_STATE_DELETED:
            return NEEDED
        # Only this row stops `import` from reviving it out of a copy of its root, however old.
        if snapshot.finalized_at and snapshot.volume and not snapshot.recoverable:
            return RETIRED
        (deleted_at,) = db.one(_CHANGED, revision=snapshot.revision) or (0,)
        if max(snapshot.created_at, snapshot.used_at, deleted_at) >= self.before:
            return RECENT
        if not snapshot.finalized_at and db.one(_WRITER, id=snapshot.writer.execution_id):
            return RECENT  # its writer may have yet to hear that the claim is lost
        return COLLECTED if snapshot.recoverable and not self._collected else SNAPSHOTS

    def _drop(self, key: int, tx: Transaction) -> int:
        snapshot = _get(tx, key)
        if not snapshot or self._fate(tx, snapshot, {}) != SNAPSHOTS:
            return 0
        search.unindex(tx, snapshot, [run_id for (run_id,) in tx.all(_READERS, key=key)])
        for statement in _DROP_SNAPSHOT:
            tx.write(statement, key=key)
        return 1


def _get(db: Session, key: int) -> Snapshot | None:
    row = db.one(_BODY, key=key)
    return unpack(row[0])[0] if row else None


def _in_turns(tx: Transaction, removals: Sequence[_Removal]) -> int:
    """Leaves the lock free for as long as it held it."""
    todo, removed = deque(removals), 0
    while todo:
        _lock(tx)
        started = time.monotonic()
        while True:
            removed += todo.popleft()(tx)
            if not todo or time.monotonic() - started > _TURN_SECONDS:
                break
        tx.commit()  # with no `flush`, which would tell the registry that a server is up
        time.sleep(time.monotonic() - started)
    return removed


def _lock(tx: Transaction) -> None:
    deadline = time.monotonic() + _LOCK_WAIT_SECONDS
    while True:
        try:
            return tx.begin()
        except tx.dialect.outages as error:
            if not tx.dialect.is_busy(error) or time.monotonic() > deadline:
                raise
        time.sleep(0.001)
