"""PostgreSQL: one database, shared by any number of replicas."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sqlalchemy import URL, Table
from sqlalchemy.dialects.postgresql import psycopg as postgresql

from snapreg_server.errors import SetupError
from snapreg_server.store.dialects.base import (
    APPLICATION_ID,
    Connection,
    Dialect,
    Row,
    heading,
    insert_of,
)

if TYPE_CHECKING:
    from snapreg_server.store.dialects.pipeline import Pipeline

_WORTH_COPYING = 32  # rows; COPY takes round trips of its own


class Postgres(Dialect):
    compiler = postgresql.dialect()  # type: ignore[no-untyped-call]
    in_process = False
    begin = "BEGIN ISOLATION LEVEL READ COMMITTED"
    lock_schema = f"""
        SET LOCAL lock_timeout = 0;
        SET LOCAL idle_in_transaction_session_timeout = '60s';
        SET LOCAL application_name = 'snapreg maintenance';
        SELECT pg_advisory_xact_lock({APPLICATION_ID})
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
        SET default_transaction_isolation = 'read committed';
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
        from snapreg_server.store.dialects.pipeline import Pipeline  # it imports psycopg

        # The pipeline prepares statements, and psycopg would drop them along with its own.
        connection: Any = self._psycopg.connect(
            autocommit=True, prepare_threshold=None, **self._options
        )
        connection.snapreg_pipeline = Pipeline(connection)
        if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            connection.close()
            raise SetupError(
                f"{self} has the encoding {encoding}, and snapreg needs UTF8. Make a database "
                "with `createdb --owner=ROLE --encoding=UTF8 --template=template0`."
            )
        frozen = self.FROZEN_MS
        connection.execute(self._SETTINGS.format(frozen=frozen, waited=frozen + 1000))
        return connection

    def values(self, values: Sequence[str]) -> object:
        return list(values)

    def execute(self, connection: Connection, sql: str, parameters: Mapping[str, object]) -> Any:
        self.defer(connection, sql, parameters)
        return _pipeline(connection).run()

    def defer(self, connection: Connection, sql: str, parameters: Mapping[str, object]) -> None:
        _pipeline(connection).queue(sql, parameters)

    def settle(self, connection: Connection) -> None:
        _pipeline(connection).run()

    def commit(self, connection: Connection) -> None:
        self.execute(connection, "COMMIT", {})

    def rollback(self, connection: Connection) -> None:
        _pipeline(connection).roll_back(connection)

    def append(self, connection: Connection, table: Table, rows: Sequence[Row]) -> None:
        if len(rows) < _WORTH_COPYING:
            for row in rows:
                _pipeline(connection).queue(insert_of(table, "%s"), row)
            return
        self.settle(connection)
        with connection.cursor().copy(f"COPY {heading(table)} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)

    def evict_frozen(self, connection: Connection) -> None:
        connection.execute(self._EVICT, [self.FROZEN_MS])

    def announce(self, connection: Connection, revision: int) -> None:
        _pipeline(connection).queue("SELECT pg_notify('snapreg', %s)", [str(revision)])

    def listen(self, heard: Callable[[int], None], stopped: Callable[[], bool]) -> None:
        with self.connect(writer=False) as connection:
            connection.execute("LISTEN snapreg")
            while not stopped():
                for notice in connection.notifies(timeout=0.2, stop_after=1):
                    heard(int(notice.payload))


def _pipeline(connection: Connection) -> Pipeline:
    pipeline: Pipeline = connection.snapreg_pipeline
    return pipeline
