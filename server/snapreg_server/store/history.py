"""What is kept for a while: events for watches, and answers for repeated requests."""

from sqlalchemy import bindparam, delete, insert, select

from snapreg._common import limits
from snapreg_server.store.dialects import Row
from snapreg_server.store.session import Session
from snapreg_server.store.tables import answers, events
from snapreg_server.store.transaction import Transaction

# Small, since every watcher that has stopped reading holds one page.
_WATCH_PAGE_BYTES = 2**16

_e = events.c
_AFTER = _e.revision > bindparam("after")
_EVENTS = select(_e.revision, _e.body).where(_AFTER).order_by(_e.revision).limit(limits.BATCH)
_HASHES = select(_e.revision, _e.graph_hash).where(_AFTER).order_by(_e.revision).limit(limits.BATCH)
_OLDEST_EVENTS = select(_e.revision, _e.at).order_by(_e.revision).limit(limits.BATCH)
_FORGET_EVENTS = delete(events).where(_e.revision <= bindparam("revision"))

_a = answers.c
_ANSWER = select(_a.fingerprint, _a.body).where(_a.request_id == bindparam("request_id"))
_ADD_ANSWER = insert(answers)
_OLD_ANSWERS = select(_a.at).where(_a.at < bindparam("before")).order_by(_a.at).limit(limits.BATCH)
_FORGET_ANSWERS = delete(answers).where(_a.at.in_(_OLD_ANSWERS.correlate(None)))


def events_after(db: Session, revision: int) -> list[Row]:
    """A page of (revision, body)."""
    return db.page(_EVENTS, _WATCH_PAGE_BYTES, after=revision)[0]


def hashes_changed_after(db: Session, revision: int) -> list[Row]:
    """A page of (revision, graph hash)."""
    return db.all(_HASHES, after=revision)


def forget_events(tx: Transaction, before: int) -> int:
    """Drops only a run of the oldest, so that those kept have no gap."""
    last = 0
    for revision, at in tx.all(_OLDEST_EVENTS):
        if at >= before:
            break
        last = tx.status.forgotten_revision = revision
    return tx.write_counting(_FORGET_EVENTS, revision=last) if last else 0


def answer_to(db: Session, request_id: str) -> Row | None:
    """The request's fingerprint and the body of its answer."""
    return db.one(_ANSWER, request_id=request_id)


def add_answer(tx: Transaction, request_id: str, fingerprint: bytes, body: bytes) -> None:
    tx.write(_ADD_ANSWER, at=tx.stamp(), request_id=request_id, fingerprint=fingerprint, body=body)


def forget_answers(tx: Transaction, before: int) -> int:
    return tx.write_counting(_FORGET_ANSWERS, before=before)
