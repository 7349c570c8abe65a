"""The registry's one row of counters and times."""

from dataclasses import dataclass

from sqlalchemy import bindparam, select, update

from snapreg_server.store.dialects import Now
from snapreg_server.store.session import Session
from snapreg_server.store.tables import status

_READ = select(status, Now())
_LOCK = _READ.with_for_update()
SAVE = update(status).values({c: bindparam(c.name) for c in status.c if c is not status.c.epoch})


@dataclass
class Status:
    epoch: str
    revision: int
    forgotten_revision: int
    last_stamp: int
    alive_at: int
    resumed_at: int
    now: int


def read(db: Session, *, lock: bool = False) -> Status:
    (row,) = db.all(_LOCK if lock else _READ)
    current = Status(*row)
    silence = current.now - current.alive_at
    current.alive_at = current.now
    current.now += db.clock.offset
    if silence > db.clock.outage:
        # Nobody could renew a lease meanwhile. A clock that jumps ahead looks the same.
        current.resumed_at = current.now
    return current
