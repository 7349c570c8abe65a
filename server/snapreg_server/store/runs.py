"""Runs, their resource handles and their memory timelines."""

import hashlib
from collections.abc import Iterable, Sequence

from sqlalchemy import bindparam, delete, insert, select, update

from snapreg._common import limits
from snapreg.v1.resources_pb2 import Run, Timeline
from snapreg.v1.tensorflow_pb2 import MemoryDump, ResourceHandleProto, SnapShot
from snapreg_server.store.dialects import InsertIfNew, Row, among
from snapreg_server.store.session import Session
from snapreg_server.store.tables import handles, runs, timelines
from snapreg_server.store.transaction import Transaction

_ADD = InsertIfNew(runs)
_GET = select(runs.c.started_at).where(runs.c.id == bindparam("id"))
_PAGE = (
    select(runs)
    .where(runs.c.started_at < bindparam("before"))
    .order_by(runs.c.started_at.desc())
    .limit(bindparam("limit"))
)

_h = handles.c
_KNOWN_HANDLES = select(_h.identity).where(among(_h.identity, "identities"))
_ADD_HANDLE = insert(handles)
_REPLACE_HANDLE = (
    update(handles).where(_h.identity == bindparam("identity")).values(body=bindparam("body"))
)
_HANDLES = (
    select(_h.created_at, _h.run_id, _h.execution_id, _h.body)
    .where(_h.created_at > bindparam("after"))
    .order_by(_h.created_at)
    .limit(bindparam("limit"))
)
_HANDLES_OF_RUN = _HANDLES.where(_h.run_id == bindparam("run_id"))

_t = timelines.c
_OF_RUN = _t.run_id == bindparam("run_id")
_TIMELINE = select(_t.body).where(_OF_RUN, _t.process == bindparam("process"))
_OF_PROCESSES = (
    select(_t.process, _t.body).where(_OF_RUN, _t.process > "").order_by(_t.process).limit(8)
)
_ADD_TIMELINE = insert(timelines)
_DROP_TIMELINE = delete(timelines).where(_OF_RUN, _t.process == bindparam("process"))
_OLD_TIMELINES = (
    select(_t.run_id, _t.process).where(_t.updated_at < bindparam("before")).limit(limits.BATCH)
)


def add(tx: Transaction, run_ids: Iterable[str]) -> None:
    tx.write_many(_ADD, [{"id": run_id, "started_at": tx.stamp()} for run_id in run_ids])


def get(db: Session, run_id: str) -> Run | None:
    row = db.one(_GET, id=run_id)
    return Run(id=run_id, started_at=row[0]) if row else None


def page(db: Session, before: int, limit: int) -> tuple[list[Row], bool]:
    """Rows of (started_at, id)."""
    return db.page(_PAGE, before=before, limit=limit)


def put_handles(
    tx: Transaction, run_id: str, execution_id: str, new: Iterable[ResourceHandleProto]
) -> None:
    bodies = {_identity(run_id, execution_id, h): h.SerializeToString() for h in new}
    known = {row[0] for row in tx.all(_KNOWN_HANDLES, identities=tx.dialect.values(list(bodies)))}
    owner = {"run_id": run_id, "execution_id": execution_id}
    tx.write_many(_REPLACE_HANDLE, [{"identity": i, "body": bodies[i]} for i in known])
    tx.write_many(
        _ADD_HANDLE,
        [
            {"created_at": tx.stamp(), "identity": identity, "body": body, **owner}
            for identity, body in bodies.items()
            if identity not in known
        ],
    )


def _identity(run_id: str, execution_id: str, handle: ResourceHandleProto) -> str:
    """A digest, since together the parts can outgrow an index entry."""
    parts = (run_id, execution_id, handle.device, handle.container, handle.name)
    return hashlib.blake2b("\0".join(parts).encode(), digest_size=16).hexdigest()


def page_of_handles(db: Session, run_id: str, after: int, limit: int) -> tuple[list[Row], bool]:
    """Rows of (created_at, run_id, execution_id, body)."""
    return db.page(_HANDLES_OF_RUN if run_id else _HANDLES, run_id=run_id, after=after, limit=limit)


def timeline(db: Session, run_id: str, process: str) -> Sequence[SnapShot]:
    row = db.one(_TIMELINE, run_id=run_id, process=process)
    return MemoryDump.FromString(row[0] if row else b"").snap_shot


def timelines_of_processes(db: Session, run_id: str) -> list[Timeline]:
    return [
        Timeline(process=process, samples=MemoryDump.FromString(body).snap_shot)
        for process, body in db.all(_OF_PROCESSES, run_id=run_id)
    ]


def set_timeline(tx: Transaction, run_id: str, process: str, samples: Sequence[SnapShot]) -> None:
    body = MemoryDump(snap_shot=samples).SerializeToString()
    tx.write(_DROP_TIMELINE, run_id=run_id, process=process)
    tx.write(_ADD_TIMELINE, run_id=run_id, process=process, updated_at=tx.status.now, body=body)


def forget_timelines(tx: Transaction, before: int) -> int:
    old = tx.all(_OLD_TIMELINES, before=before)
    tx.write_many(_DROP_TIMELINE, [{"run_id": run, "process": process} for run, process in old])
    return len(old)
