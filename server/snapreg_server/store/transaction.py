"""The one connection that writes."""

import logging
from collections.abc import Mapping, Sequence

from sqlalchemy import ClauseElement, Table, bindparam, text, update

from snapreg_server.store import status
from snapreg_server.store.dialects import Dialect, Row
from snapreg_server.store.session import SECOND, Clock, Session, rendered
from snapreg_server.store.tables import IS_OPEN, executions, volumes

log = logging.getLogger("snapreg.server")

_REWIND_LEASES = (
    update(executions)
    .where(IS_OPEN, executions.c.renewed_at > bindparam("now"))
    .values(renewed_at=bindparam("now"))
)
_TOTALS = [column for column in volumes.c if column is not volumes.c.volume]
_ADD_TOTALS = text(
    f"INSERT INTO volumes VALUES ({', '.join(f':{c.name}' for c in volumes.c)}) "
    "ON CONFLICT (volume) DO UPDATE SET "
    + ", ".join(f"{c.name} = volumes.{c.name} + excluded.{c.name}" for c in _TOTALS)
)


class Transaction(Session):
    """Between `begin` and `commit` it holds the write lock, so what it reads stays true."""

    status: status.Status

    def __init__(self, dialect: Dialect, clock: Clock) -> None:
        super().__init__(dialect, clock, dialect.connect(writer=True))
        self.writes = 0
        self._first_revision = 0
        self._totals: dict[str, dict[str, float]] = {}

    def begin(self) -> None:
        self.dialect.defer(self.connection, self.dialect.begin, {})
        self.status = status.read(self, lock=True)
        self.writes = 0
        if self.status.step:
            log.warning(
                "the wall clock stepped by %+.1f s; ignoring that until a restart",
                self.status.step / SECOND,
            )
            self.touch()
        if self.status.silence < -abs(self.clock.outage):
            self.resume()
        self._first_revision = self.status.revision
        self._totals = {}

    def resume(self) -> None:
        """Has every lease run in full from now, and no longer, even if the time has gone back."""
        self.status.resumed_at = self.status.now
        self.write(_REWIND_LEASES, now=self.status.now)

    def write(self, statement: ClauseElement, **parameters: object) -> None:
        """It may travel with a later statement, and its error then comes from that one."""
        self.writes += 1
        self._defer(statement, parameters)

    def write_counting(self, statement: ClauseElement, **parameters: object) -> int:
        """Returns how many rows it changed."""
        self.writes += 1
        count: int = self._execute(statement, parameters).rowcount
        return count

    def write_many(self, statement: ClauseElement, rows: Sequence[Mapping[str, object]]) -> None:
        for row in rows:
            self.write(statement, **row)

    def append(self, table: Table, rows: Sequence[Row]) -> None:
        """Inserts rows that give each of the table's columns, in order."""
        if rows:
            self.writes += 1
            self.dialect.append(self.connection, table, rows)

    def touch(self) -> None:
        """Has `status` saved even if nothing else is written."""
        self.writes += 1

    def stamp(self, count: int = 1) -> int:
        """The time, nudged to be later than every stamp before it: the first of `count`."""
        current = self.status
        first = max(current.now, current.last_stamp + 1)
        current.last_stamp = first + count - 1
        return first

    def tally(self, volume: str, **amounts: float) -> None:
        """Adds to a volume's running totals."""
        self.writes += 1
        totals = self._totals.get(volume)
        if totals is None:
            totals = self._totals[volume] = {column.name: 0 for column in _TOTALS}
        for name, amount in amounts.items():
            totals[name] += amount

    def flush(self) -> None:
        """Writes what was gathered for the whole transaction."""
        if not self.writes:
            return
        for volume, totals in self._totals.items():
            self.write(_ADD_TOTALS, volume=volume, **totals)
        self.write(status.SAVE, **vars(self.status))
        if self.status.revision > self._first_revision:
            self.dialect.announce(self.connection, self.status.revision)

    def settle(self) -> None:
        """Runs the writes so far, so that any error of theirs comes now."""
        self.dialect.settle(self.connection)

    def commit(self) -> None:
        self.dialect.commit(self.connection)
        if self.writes:  # an empty commit succeeds even on a full disk
            self.clock.uptime.count_commit(self.status.resumed_at, self.clock.outage)

    def rollback(self) -> None:
        self.dialect.rollback(self.connection)

    def _defer(self, statement: ClauseElement, parameters: Mapping[str, object]) -> None:
        self.dialect.defer(self.connection, *rendered(statement, self.dialect.compiler, parameters))
