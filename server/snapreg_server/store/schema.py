"""Creates and upgrades the schema.

Alembic is imported only for an upgrade, since it would stay in a server's memory: 11 MB.
"""

import logging
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, NullPool, create_engine, insert, inspect, select
from sqlalchemy.exc import DBAPIError

from snapreg_server.errors import SetupError
from snapreg_server.store import copies, tables
from snapreg_server.store.dialects import Dialect, Sqlite

log = logging.getLogger("snapreg.server")

MIGRATIONS = "snapreg_migrations:."


@contextmanager
def locked(dialect: Dialect) -> Iterator[Connection]:
    """One transaction, during which no other server changes the schema."""
    try:
        with _engine(dialect, writer=True).connect() as connection:
            # By hand, since Python's sqlite3 would not begin a transaction for DDL.
            connection.exec_driver_sql(dialect.begin)
            connection.exec_driver_sql(dialect.lock_schema)
            yield connection
            connection.exec_driver_sql("COMMIT")
    except DBAPIError as error:
        cause = str(error.orig).strip()
        if "permission denied for schema" in cause:
            cause = (
                f"{cause.splitlines()[0]}. The role must own the database: as an administrator, "
                "run `ALTER DATABASE name OWNER TO role`."
            )
        raise SetupError(f"cannot use {dialect}: {cause}") from None


def _engine(dialect: Dialect, *, writer: bool) -> Engine:
    return create_engine(
        dialect.url,
        creator=lambda: dialect.connect(writer=writer),
        poolclass=NullPool,
        isolation_level="AUTOCOMMIT",
    )


def upgrade(dialect: Dialect) -> None:
    """Brings the database to this version's schema."""
    try:
        with locked(dialect) as connection:
            current = revision_of(connection, dialect)
            if current is None:
                _create(connection)
            elif current != tables.REVISION:
                with _backed_up(dialect, current):
                    migrate(connection)
    except SetupError:
        if not _reads_as(dialect, tables.REVISION):  # a full disk refuses even the lock
            raise


def _create(connection: Connection) -> None:
    tables.metadata.create_all(connection)
    connection.execute(insert(tables.version).values(version_num=tables.REVISION))
    zeros = dict.fromkeys(tables.status.c.keys(), 0)
    connection.execute(insert(tables.status).values({**zeros, "epoch": secrets.token_hex(8)}))


def require_newest(dialect: Dialect) -> None:
    """For a command that runs beside a server: it takes no lock, and changes nothing."""
    try:
        with _engine(dialect, writer=False).connect() as connection:
            current = revision_of(connection, dialect)
    except DBAPIError as error:
        raise SetupError(f"cannot use {dialect}: {str(error.orig).strip()}") from None
    if current is None:
        raise SetupError(f"{dialect} holds no registry")
    if current != tables.REVISION:
        raise SetupError(f"{dialect} has the older schema {current}. Upgrade its server first.")


def _reads_as(dialect: Dialect, revision: str) -> bool:
    connects: list[Any] = [partial(dialect.connect, writer=False), dialect.connect_for_one_read]
    for connect in connects:
        with suppress(Exception), closing(connect()) as connection:
            rows = connection.execute(f"SELECT version_num FROM {tables.version.name}").fetchall()
            return bool(rows == [(revision,)])
    return False


def revision_of(connection: Connection, name: object) -> str | None:
    """None if it has no schema yet. Refuses a database that this version cannot upgrade."""
    found = set(inspect(connection).get_table_names())
    current = connection.scalar(select(tables.version)) if tables.version.name in found else None
    if current is None:
        if taken := found & tables.metadata.tables.keys() - {tables.version.name}:
            raise SetupError(
                f"{name} is not a snapreg database: it has its own table {min(taken)!r}"
            )
    elif current > tables.REVISION:
        raise SetupError(
            f"{name} has schema {current}, from a newer snapreg than this one "
            f"(schema {tables.REVISION}). Upgrade snapreg."
        )
    return current


def migrate(connection: Connection) -> None:
    """Runs the revisions that are due, on a `locked` connection."""
    from alembic import command, config

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", MIGRATIONS)
    command.upgrade(settings, tables.REVISION)


@contextmanager
def _backed_up(dialect: Dialect, revision: str) -> Iterator[None]:
    if not isinstance(dialect, Sqlite):
        yield
        return
    backup = Path(f"{dialect}.schema-{revision}.{datetime.now(UTC):%Y%m%dT%H%M%SZ}.bak")
    copies.back_up(dialect, backup)
    try:
        yield
    except Exception:
        backup.unlink()  # the upgrade is rolled back, and repeated starts must not fill the disk
        raise
    log.info("the database as it was before this upgrade is in %s", backup)
