"""Makes a new database from a backup, and tells clients that its history has changed."""

import secrets
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from sqlalchemy import Connection, delete, func, insert, inspect, select, update

from snapreg_server.errors import SetupError
from snapreg_server.store import copies, schema
from snapreg_server.store.dialects import Dialect, Now, Sqlite
from snapreg_server.store.executions import Lease
from snapreg_server.store.session import SECOND
from snapreg_server.store.tables import IS_OPEN, executions, status

# The id of an execution that stands in for every job whose pins the backup lacks. While it is
# live, nothing is deleted. Like any lease, its own runs in full once a server is up.
STAND_IN = "restore"
_LEAST_GRACE = 300 * SECOND

_CHUNK_BYTES = 4 << 20


def restore(backup: Sqlite, target: Dialect) -> None:
    with target.reserve():
        if isinstance(target, Sqlite):
            with copies.new_file(target.path) as draft:
                _prepare(backup, draft)
        else:
            with tempfile.TemporaryDirectory(prefix="snapreg-restore-") as scratch:
                draft = Path(scratch, "draft.db")
                _prepare(backup, draft)
                _load(draft, target)


def begin_epoch(connection: Connection) -> None:
    """Ends every watch, has live jobs pin again, and holds off deletion until they have."""
    c = executions.c
    now, last_stamp = connection.execute(select(Now(), status.c.last_stamp).with_for_update()).one()
    stamp = max(now, last_stamp + 1)
    connection.execute(update(status).values(epoch=secrets.token_hex(8), last_stamp=stamp, skew=0))
    connection.execute(delete(executions).where(c.id == STAND_IN))
    grace = max(_LEAST_GRACE, connection.scalar(select(func.max(c.lease)).where(IS_OPEN)) or 0)
    stand_in = Lease(
        stamp, STAND_IN, run_id="", host="", pid=0, lease=grace, renewed_at=now, ended_at=0
    )
    connection.execute(insert(executions).values(stand_in._asdict()))


def _prepare(backup: Sqlite, draft: Path) -> None:
    """Copies the backup, and gives the copy today's schema and a new epoch."""
    copies.copy(backup, draft)
    with schema.locked(Sqlite(draft)) as connection:
        if schema.revision_of(connection, backup) is None:
            raise SetupError(f"{backup} is not a snapreg backup: it has no tables")
        schema.migrate(connection)
        begin_epoch(connection)
    if Path(f"{draft}-wal").exists():  # closing folds it in, but reports no failure
        raise SetupError(f"cannot finish writing {draft}. Is the disk full?")


def _load(draft: Path, target: Dialect) -> None:
    with schema.locked(target) as connection, closing(sqlite3.connect(draft)) as source:
        if schema.revision_of(connection, target):
            raise SetupError(f"{target} already holds a registry. Restore into a new database.")
        others = set(inspect(connection).get_table_names())
        schema.migrate(connection)
        for table in sorted(set(inspect(connection).get_table_names()) - others):
            connection.exec_driver_sql(f'DELETE FROM "{table}"')  # rows that migrations made
            try:
                _copy_rows(source.execute(f'SELECT * FROM "{table}"'), connection, table)
            except connection.dialect.loaded_dbapi.Error as error:
                raise SetupError(f"cannot restore into {target}: {error}") from None
            connection.exec_driver_sql(f'ANALYZE "{table}"')


def _copy_rows(rows: sqlite3.Cursor, connection: Connection, table: str) -> None:
    """One COPY for each few megabytes, since libpq buffers without limit for a slow server."""
    columns = ", ".join(f'"{column[0]}"' for column in rows.description)
    cursor = connection.connection.cursor()
    row = rows.fetchone()
    while row:
        room = _CHUNK_BYTES
        with cursor.copy(f'COPY "{table}" ({columns}) FROM STDIN') as copy:
            while row and room > 0:
                copy.write_row(row)
                room -= sum(len(value) if isinstance(value, str | bytes) else 8 for value in row)
                row = rows.fetchone()
