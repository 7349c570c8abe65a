"""One step of a watch: the changes after a cursor."""

from typing import NamedTuple

from snapreg.errors import HistoryGone
from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1.resources_pb2 import Cursor, Snapshot
from snapreg_server.store import history, search, snapshots, status
from snapreg_server.store.session import Session


class Step(NamedTuple):
    response: bytes  # a WatchResponse, which takes several times the memory once parsed
    cursor: Cursor
    idle: bool  # it holds no snapshot
    more: bool  # later changes are already stored


def start(db: Session, request: rpc.WatchRequest) -> Cursor:
    now = status.read(db)
    if not request.HasField("cursor"):
        return Cursor(epoch=now.epoch, revision=now.revision)
    cursor = Cursor(epoch=request.cursor.epoch or now.epoch, revision=request.cursor.revision)
    _require_kept(cursor, now)
    return cursor


def after(db: Session, request: rpc.WatchRequest, cursor: Cursor) -> Step:
    rows = history.events_after(db, cursor.revision)
    # Checked afterwards, so that a sweep during the read cannot pass unseen.
    now = status.read(db)
    _require_kept(cursor, now)
    revision = rows[-1][0] if rows else cursor.revision
    changed = snapshots.unpack(b"".join(row[1] for row in rows))
    terms = set(search.shared_terms(request))
    wanted = [snapshot for snapshot in changed if _matches(snapshot, request, terms)]
    cursor = Cursor(epoch=cursor.epoch, revision=revision)
    response = rpc.WatchResponse(snapshots=wanted, cursor=cursor).SerializeToString()
    return Step(response, cursor, idle=not wanted, more=revision < now.revision)


def _matches(snapshot: Snapshot, request: rpc.WatchRequest, terms: set[str]) -> bool:
    return (
        (not request.state or request.state == snapshot.state)
        and (not request.graph_hash or request.graph_hash == snapshot.record.graph_hash)
        and (not terms or terms <= search.terms_of(snapshot))
    )


def _require_kept(cursor: Cursor, now: status.Status) -> None:
    if cursor.epoch != now.epoch or cursor.revision > now.revision:
        problem = "the cursor is from another registry, or from before this one was restored"
    elif cursor.revision < now.forgotten_revision:
        problem = f"changes up to revision {now.forgotten_revision} are no longer kept"
    else:
        return
    raise HistoryGone(f"{problem}. Start a new watch, then list to catch up.")
