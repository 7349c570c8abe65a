"""Everything that differs between SQLite and PostgreSQL."""

import json
import re
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import filelock
from sqlalchemy import (
    URL,
    BigInteger,
    Boolean,
    ColumnElement,
    Insert,
    bindparam,
    engine,
    make_url,
)
from sqlalchemy.dialects import sqlite
from sqlalchemy.dialects.postgresql import psycopg as postgresql
from sqlalchemy.exc import ArgumentError
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from snapreg_server.errors import SetupError

Connection = Any  # a DB-API connection in autocommit mode; the two drivers share no type

_FORMS = "give sqlite:///FILE or postgresql://USER@HOST/NAME"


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

    @abstractmethod
    def values(self, values: Sequence[str]) -> object:
        """The parameter for `among`."""

    def reserve(self) -> AbstractContextManager[None]:
        """Keeps other servers out, where only one may use the database."""
        return nullcontext()

    @abstractmethod
    def evict_frozen(self, connection: Connection) -> None:
        """Takes the write lock from a replica that has stopped while holding it."""

    @abstractmethod
    def announce(self, connection: Connection, revision: int) -> None:
        """Tells other replicas of a revision once the open transaction commits."""

    @abstractmethod
    def listen(self, heard: Callable[[int], None], stopped: Callable[[], bool]) -> None:
        """Blocks, passing on what other replicas announce."""


class Sqlite(Dialect):
    APPLICATION_ID = int.from_bytes(b"SNAP", "big")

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
        uri = f"{self.path.as_uri()}?mode={'rwc' if writer else 'ro'}"
        connection = sqlite3.connect(
            uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False
        )
        if writer:
            if not self.path.stat().st_size:
                # Before WAL mode, so that the mark is in the main file, where `check` looks.
                connection.execute(f"PRAGMA application_id = {self.APPLICATION_ID}")
            connection.executescript("""
                PRAGMA journal_mode = WAL;
                PRAGMA synchronous = FULL;
                PRAGMA fullfsync = ON;  -- on macOS, plain fsync leaves data in the drive's cache
                PRAGMA wal_autocheckpoint = 4000;  -- pages; hot ones are then copied less often
                PRAGMA journal_size_limit = 33554432;
            """)
        connection.execute(f"PRAGMA cache_size = -{16384 if writer else 8192}")  # in KiB
        return connection

    def values(self, values: Sequence[str]) -> object:
        return json.dumps(values)

    @contextmanager
    def reserve(self) -> Iterator[None]:
        try:
            if not self.path.parent.is_dir():
                raise SetupError(f"cannot open {self}: its directory does not exist")
            self.check()
            lock = filelock.FileLock(f"{self.path}-lock", thread_local=False).acquire(timeout=0)
        except filelock.Timeout:
            raise SetupError(
                f"another snapreg server is using {self}. Stop it, or choose another --database."
            ) from None
        except OSError as error:
            raise SetupError(f"cannot open {self}: {error}") from None
        with lock:
            yield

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
        if owner != self.APPLICATION_ID:
            raise SetupError(f"{self} is not a snapreg database: another program made it")

    def evict_frozen(self, connection: Connection) -> None:
        """A file has one server, so there is nobody to evict."""

    def announce(self, connection: Connection, revision: int) -> None:
        """A file has one server, so there is nobody to tell."""

    def listen(self, heard: Callable[[int], None], stopped: Callable[[], bool]) -> None:
        """A file has one server, so there is nothing to hear."""


class Postgres(Dialect):
    compiler = postgresql.dialect()  # type: ignore[no-untyped-call]
    in_process = False
    begin = "BEGIN ISOLATION LEVEL READ COMMITTED"
    lock_schema = f"""
        SET LOCAL lock_timeout = 0;
        SET LOCAL idle_in_transaction_session_timeout = '60s';
        SET LOCAL application_name = 'snapreg maintenance';
        SELECT pg_advisory_xact_lock({Sqlite.APPLICATION_ID})
    """

    FROZEN_MS = 5000  # a replica that is silent this long in mid-transaction loses the write lock

    _NETWORK = (
        ("connect_timeout", "5"),
        ("keepalives_idle", "10"),
        ("keepalives_interval", "2"),
        ("tcp_user_timeout", "15000"),
        ("target_session_attrs", "read-write"),  # a standby could give stale answers
    )
    _SETTINGS = """
        SET synchronous_commit = on;
        SET idle_in_transaction_session_timeout = {frozen};
        SET lock_timeout = {waited};
        -- Every statement is written for an index, whatever a young table's statistics say.
        SET enable_seqscan = off;
        SET enable_bitmapscan = off;
        SET enable_hashjoin = off;
        SET enable_mergejoin = off;
        SET enable_material = off;
        SET jit = off;
    """
    # The idle timeout does not run while a client is part way through sending or receiving.
    _EVICT = """
        SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE datname = current_database() AND usename = session_user
            AND application_name = 'snapreg' AND backend_xid IS NOT NULL
            AND wait_event_type = 'Client' AND state_change < now() - %s * interval '1 ms'
    """

    def __init__(self, url: URL) -> None:
        try:
            import psycopg
        except ImportError:
            raise SetupError("PostgreSQL needs the `postgres` extra: snapreg[postgres]") from None
        self._psycopg = psycopg
        self.url = url.set(drivername="postgresql+psycopg")
        _, given = self.compiler.create_connect_args(self.url)  # type: ignore[no-untyped-call]
        fixed = {"client_encoding": "utf8", "application_name": "snapreg"}
        self._options: dict[str, Any] = {**dict(self._NETWORK), **given, **fixed}
        self.outages = (
            psycopg.OperationalError,
            psycopg.InterfaceError,
            psycopg.errors.IdleInTransactionSessionTimeout,
            psycopg.errors.ReadOnlySqlTransaction,
            psycopg.errors.InternalError_,  # its code for unusual disk errors, such as a size limit
        )

    def __str__(self) -> str:
        # The query may hold a password too.
        return self.url.set(drivername="postgresql", query={}).render_as_string()

    def connect(self, *, writer: bool) -> Connection:
        connection = self._psycopg.connect(autocommit=True, **self._options)
        if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            connection.close()
            raise SetupError(
                f"{self} has the encoding {encoding}, and snapreg needs UTF8. Make a database "
                "with `createdb --encoding=UTF8 --template=template0`."
            )
        frozen = self.FROZEN_MS
        connection.execute(self._SETTINGS.format(frozen=frozen, waited=frozen + 1000))
        return connection

    def values(self, values: Sequence[str]) -> object:
        return list(values)

    def evict_frozen(self, connection: Connection) -> None:
        connection.execute(self._EVICT, [self.FROZEN_MS])

    def announce(self, connection: Connection, revision: int) -> None:
        connection.execute("SELECT pg_notify('snapreg', %s)", [str(revision)])

    def listen(self, heard: Callable[[int], None], stopped: Callable[[], bool]) -> None:
        with self.connect(writer=False) as connection:
            connection.execute("LISTEN snapreg")
            while not stopped():
                for notice in connection.notifies(timeout=0.2, stop_after=1):
                    heard(int(notice.payload))


def dialect_for(database: str) -> Dialect:
    """Reads a database URL, or the path of a SQLite file."""
    database = database.strip()
    # No message quotes it, since it may hold a password.
    is_url = re.search(r"://|^(postgres\w*|sqlite):|(^|\s)(host|dbname|password)=", database, re.I)
    try:
        url = make_url(database) if is_url else URL.create("sqlite", database=database)
        match url.get_backend_name().lower():
            case "postgres" | "postgresql":
                if re.search(r"://[^:/]*:[^@]*@.*@", database):
                    raise SetupError("the database URL is malformed: write @ in a password as %40")
                return Postgres(url)
            case "sqlite" if not url.host and url.database and url.database != ":memory:":
                return Sqlite(Path(url.database))
    except (ArgumentError, ValueError):
        raise SetupError(f"the database URL is malformed: {_FORMS}") from None
    raise SetupError(f"the database is of a kind that snapreg cannot use: {_FORMS}")


class Now(FunctionElement[int]):
    """The database's clock in microseconds, which all replicas share."""

    type = BigInteger()
    inherit_cache = True


@compiles(Now, "sqlite")
def _now_on_sqlite(element: Now, compiler: SQLCompiler, **options: Any) -> str:
    return "CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER) * 1000"


@compiles(Now, "postgresql")
def _now_on_postgres(element: Now, compiler: SQLCompiler, **options: Any) -> str:
    return "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint"


class _Among(FunctionElement[bool]):
    type = Boolean()
    inherit_cache = True


def among(column: ColumnElement[str], parameter: str) -> ColumnElement[bool]:
    """`column IN (...)` with the list as one parameter, so the statement's text never changes."""
    return _Among(column, bindparam(parameter)).as_comparison(1, 2)


@compiles(_Among, "sqlite")
def _among_on_sqlite(element: _Among, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(part, **options) for part in element.clauses)
    return f"{column} IN (SELECT value FROM json_each({values}))"


@compiles(_Among, "postgresql")
def _among_on_postgres(element: _Among, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(part, **options) for part in element.clauses)
    return f"{column} = ANY({values})"


class InsertIfNew(Insert):
    """Both databases spell this alike, but SQLAlchemy has a separate construct for each."""

    inherit_cache = True


@compiles(InsertIfNew)
def _insert_if_new(element: InsertIfNew, compiler: SQLCompiler, **options: Any) -> str:
    return f"{compiler.process(Insert(element.table), **options)} ON CONFLICT DO NOTHING"
