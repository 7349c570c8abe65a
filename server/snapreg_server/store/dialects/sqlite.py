"""SQLite: one file, used by one server."""

import json
import re
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
from sqlalchemy import URL, Table
from sqlalchemy.dialects import sqlite

from snapreg_server.errors import SetupError
from snapreg_server.store.dialects.base import APPLICATION_ID, Connection, Dialect, Row, insert_of

# The driver gives these the same class as a full disk, and their code is SQLite's general one.
_FAULTY_STATEMENT = re.compile("syntax error|no such |ambiguous column|unrecognized token")


class Sqlite(Dialect):
    compiler = sqlite.dialect(paramstyle="named")
    in_process = True
    begin = "BEGIN IMMEDIATE"
    lock_schema = "SELECT 1"  # BEGIN IMMEDIATE has locked the whole file
    outages = (sqlite3.OperationalError,)

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        self.url = URL.create("sqlite", database=str(self.path))

    def __str__(self) -> str:
        return str(self.path)

    def connect(self, *, writer: bool) -> Connection:
        if writer:
            with suppress(OSError):  # opening it gives the cause
                self._make_private()
        uri = f"{self.path.as_uri()}?mode={'rwc' if writer else 'ro'}"
        connection = _connect(uri)
        if writer:
            if not self.path.stat().st_size:
                # Before WAL mode, so that the mark is in the main file, where `check` looks.
                connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            connection.executescript("""
                PRAGMA journal_mode = WAL;
                PRAGMA synchronous = FULL;
                PRAGMA fullfsync = ON;  -- on macOS, plain fsync leaves data in the drive's cache
                PRAGMA wal_autocheckpoint = 4000;  -- pages; hot ones are then copied less often
                PRAGMA journal_size_limit = 33554432;
            """)
        connection.execute(f"PRAGMA cache_size = -{4096 if writer else 8192}")  # in KiB
        return connection

    def connect_for_one_read(self) -> Connection | None:
        """On a full disk SQLite cannot make the WAL's index. With no WAL, it can do without."""
        wal = Path(f"{self.path}-wal")
        if wal.exists() and wal.stat().st_size:
            return None
        return _connect(f"{self.path.as_uri()}?immutable=1")

    def values(self, values: Sequence[str]) -> object:
        # A repeat would repeat its rows, and SQLite 3.26 misreads an escaped emoji.
        return json.dumps([*dict.fromkeys(values)], ensure_ascii=False)

    def execute(self, connection: Connection, sql: str, parameters: Mapping[str, object]) -> Any:
        try:
            return connection.execute(sql, parameters)
        except sqlite3.OperationalError as error:
            if _FAULTY_STATEMENT.search(str(error)):  # no retry would help
                raise sqlite3.ProgrammingError(*error.args) from error
            raise

    def append(self, connection: Connection, table: Table, rows: Sequence[Row]) -> None:
        # Several rows in one statement need a statement journal, and take twice as long.
        connection.executemany(insert_of(table, "?"), rows)

    def is_busy(self, error: Exception) -> bool:
        return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY

    @contextmanager
    def reserve(self) -> Iterator[None]:
        try:
            if not self.path.parent.is_dir():
                raise SetupError(f"cannot open {self}: its directory does not exist")
            self.check()
            file = filelock.FileLock(f"{self.path}-lock", mode=0o600, thread_local=False)
            lock = file.acquire(timeout=0)
        except filelock.Timeout:
            raise SetupError(
                f"another snapreg server is using {self}. Stop it, or choose another --database."
            ) from None
        except OSError as error:
            raise SetupError(f"cannot open {self}: {error}") from None
        with lock:
            yield

    def _make_private(self) -> None:
        """SQLite gives the WAL its database's mode. A mode that only lets a group in is kept."""
        if not self.path.exists():
            self.path.touch(0o600)
        for path in (self.path, Path(f"{self.path}-wal"), Path(f"{self.path}-shm")):
            if path.exists() and path.stat().st_mode & 0o007:
                path.chmod(0o600)

    def check(self) -> None:
        """Refuses a file that is not ours. `immutable` keeps SQLite from touching it at all."""
        if not self.path.exists() or not self.path.stat().st_size:
            return
        try:
            uri = f"{self.path.as_uri()}?immutable=1"
            with closing(sqlite3.connect(uri, uri=True)) as connection:
                # A crash in mid-checkpoint leaves a main file that only its WAL makes whole.
                connection.execute("PRAGMA writable_schema = ON")
                (owner,) = connection.execute("PRAGMA application_id").fetchone()
        except sqlite3.OperationalError as error:
            raise SetupError(f"cannot open {self}: {error}") from None
        except sqlite3.DatabaseError as error:
            raise SetupError(f"{self} is not a snapreg database ({error})") from None
        if owner != APPLICATION_ID:
            raise SetupError(f"{self} is not a snapreg database: another program made it")


def _connect(uri: str) -> sqlite3.Connection:
    return sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False)
