"""The registry's one row of counters and times."""

from dataclasses import dataclass

from sqlalchemy import bindparam, select, update

from snapreg_server.store.clock import SECOND, Clock, Reading, Uptime, monotonic
from snapreg_server.store.dialects import Now
from snapreg_server.store.session import Session
from snapreg_server.store.tables import status

_SPARE_UPTIME = 6 * SECOND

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
    skew: int
    now: int
    uptime: Uptime
    silence: int = 0  # since a server was last known to be up
    step: int = 0  # of the wall clock, just found
    reading: Reading | None = None

    def time_since(self, moment: int) -> int:
        """As a lease counts it: afresh after an outage, though not so for ever.

        However many outages there are, a lease ends once the server has taken writes for twice its
        length and a few commits more. So a job that was live at an outage still gets it in full.
        """
        chances = (self.uptime.after(moment) - _SPARE_UPTIME) // 2
        return max(self.now - max(moment, self.resumed_at), chances)


def read(db: Session, *, lock: bool = False) -> Status:
    asked = monotonic()
    (row,) = db.all(_LOCK if lock else _READ)
    clock = db.clock
    current = Status(*row, uptime=clock.uptime)  # type: ignore[misc]
    reading = current.reading = Reading(current.now, current.skew, asked, monotonic())
    current.step = clock.step_before(reading)
    if lock and not current.step:  # a step is found again and again, until it is stored
        clock.last = reading
    current.skew -= current.step
    current.now += current.skew
    current.silence = current.now - current.alive_at
    current.alive_at = current.now
    current.now += clock.offset
    if current.silence > clock.outage:  # nobody could renew a lease meanwhile
        current.resumed_at = current.now
    return current


def adopt_wall_clock(current: Status, clock: Clock) -> None:
    """Forgets the wall clock's steps, of which the last may have put it right."""
    current.now -= current.skew
    current.alive_at -= current.skew
    current.skew = 0
    clock.last = current.reading and current.reading._replace(skew=0)
