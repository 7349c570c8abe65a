"""What the store asks of a database."""

# ruff: noqa: B027

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from sqlalchemy import URL, Table, engine

Connection = Any  # a DB-API connection in autocommit mode; the two drivers share no type
Row = tuple[Any, ...]

APPLICATION_ID = int.from_bytes(b"SNAP", "big")


@cache
def insert_of(table: Table, mark: str) -> str:
    """The statement for one whole row, with `mark` in place of each value."""
    return f"INSERT INTO {heading(table)} VALUES ({', '.join([mark] * len(table.c))})"


def heading(table: Table) -> str:
    return f"{table.name} ({', '.join(table.c.keys())})"


class Dialect(ABC):
    """One database: how to reach it, and how to say the few things that SQL leaves open."""

    url: URL
    compiler: engine.Dialect
    in_process: bool  # a short statement costs no round trip
    begin: str
    lock_schema: str  # run inside a transaction
    outages: tuple[type[Exception], ...]  # errors that pass, unlike faults in a statement

    @abstractmethod
    def connect(self, *, writer: bool) -> Connection: ...

    def connect_for_one_read(self) -> Connection | None:
        """A last resort, for when `connect` fails. It may not see writes that come later."""
        return None

    @abstractmethod
    def values(self, values: Sequence[str]) -> object:
        """The parameter for `among`."""

    @abstractmethod
    def execute(self, connection: Connection, sql: str, parameters: Mapping[str, object]) -> Any:
        """Returns the cursor."""

    def defer(self, connection: Connection, sql: str, parameters: Mapping[str, object]) -> None:
        """Runs a statement, at the latest with the next one. An error may only come then."""
        self.execute(connection, sql, parameters)

    def settle(self, connection: Connection) -> None:
        """Runs what is deferred."""

    def commit(self, connection: Connection) -> None:
        connection.commit()

    def rollback(self, connection: Connection) -> None:
        connection.rollback()

    @abstractmethod
    def append(self, connection: Connection, table: Table, rows: Sequence[Row]) -> None:
        """Inserts whole rows in the quickest way that the database has."""

    def is_busy(self, error: Exception) -> bool:
        """Whether another program holds the write lock, and the database did not wait for it."""
        return False

    def reserve(self) -> AbstractContextManager[None]:
        """Keeps other servers out, where only one may use the database."""
        return nullcontext()

    # A database with one server has nobody to evict, tell or hear.

    def evict_frozen(self, connection: Connection) -> None:
        """Takes the write lock from a replica that has stopped while holding it."""

    def announce(self, connection: Connection, revision: int) -> None:
        """Tells other replicas of a revision once the open transaction commits."""

    def listen(self, heard: Callable[[int], None], stopped: Callable[[], bool]) -> None:
        """Blocks, passing on what other replicas announce."""
