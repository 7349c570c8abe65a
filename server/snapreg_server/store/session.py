"""Runs Core statements on one connection."""

from collections.abc import Mapping
from contextlib import closing
from functools import lru_cache
from typing import Any

from sqlalchemy import ClauseElement, Select, bindparam, engine, func, select

from snapreg._common import limits
from snapreg_server.store.clock import SECOND as SECOND
from snapreg_server.store.clock import Clock as Clock
from snapreg_server.store.dialects import Connection, Dialect, Row


class Session:
    """SQLAlchemy compiles each statement once, and the driver runs it from then on.

    Going through `Connection.execute` each time adds 14 microseconds to a statement that takes 2.
    """

    def __init__(self, dialect: Dialect, clock: Clock, connection: Connection = None) -> None:
        self.dialect = dialect
        self.clock = clock
        self.connection = connection or dialect.connect(writer=False)

    def all(self, statement: ClauseElement, **parameters: object) -> list[Row]:
        rows: list[Row] = self._execute(statement, parameters).fetchall()
        return rows

    def one(self, statement: ClauseElement, **parameters: object) -> Row | None:
        # Reading to the end resets the statement; one left open would pin SQLite to an old state.
        rows: list[Row] = self._execute(statement, parameters).fetchall()
        return rows[0] if rows else None

    def page(
        self, statement: Select[Any], room: int = limits.PAGE_BYTES, /, **parameters: object
    ) -> tuple[list[Row], bool]:
        """Reads rows whose last column is a body, and says whether their size stopped it early."""
        rows: list[Row] = []
        if not self.dialect.in_process:  # the driver would fetch every row before giving the first
            statement, parameters["room"] = _cut(statement), room
        with closing(self._execute(statement, parameters)) as cursor:
            for row in cursor:
                if room <= 0:
                    return rows, True
                rows.append(row)
                room -= len(row[-1])
        return rows, False

    def close(self) -> None:
        self.connection.close()

    def _execute(self, statement: ClauseElement, parameters: Mapping[str, object]) -> Any:
        sql, values = rendered(statement, self.dialect.compiler, parameters)
        return self.dialect.execute(self.connection, sql, values)


@lru_cache(maxsize=1024)
def _cut(statement: Select[Any]) -> Select[Any]:
    """The rows that start within `room` bytes, and one more to show that some were left."""
    rows = statement.subquery()
    before_previous = func.sum(func.length(list(rows.c)[-1])).over(rows=(None, -2))
    sized = select(rows, before_previous.label("bytes_before")).subquery()
    *columns, before = sized.c
    return select(*columns).where(func.coalesce(before, 0) < bindparam("room"))


def rendered(
    statement: ClauseElement, compiler: engine.Dialect, parameters: Mapping[str, object]
) -> tuple[str, Mapping[str, object]]:
    """The statement's text and all its values, as the driver takes them."""
    sql, constants = _compiled(statement, compiler)
    return sql, {**constants, **parameters} if constants else parameters


@lru_cache(maxsize=1024)
def _compiled(statement: ClauseElement, compiler: engine.Dialect) -> tuple[str, dict[str, object]]:
    """The text is fixed, so a list goes through `among` and not `in_()`."""
    result: Any = statement.compile(dialect=compiler)
    return str(result), {name: value for name, value in result.params.items() if value is not None}
