"""Creates and upgrades the schema, through Alembic alone."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, Engine, NullPool, create_engine, inspect
from sqlalchemy.exc import DBAPIError

from snapreg_migrations import VERSION_TABLE
from snapreg_server.errors import SetupError
from snapreg_server.store import copies
from snapreg_server.store.dialects import Dialect, Sqlite
from snapreg_server.store.tables import metadata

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


def upgrade(dialect: Dialect) -> str:
    """Brings the database to this version's schema, and returns that schema's revision."""
    newest = _revisions()[0]
    try:
        with locked(dialect) as connection:
            current = revision_of(connection, dialect)
            if current == newest:
                return newest
            if current and isinstance(dialect, Sqlite):
                with _backed_up(dialect, current):
                    migrate(connection)
            else:
                migrate(connection)
    except SetupError:
        if not _reads_as(dialect, newest):  # a full disk refuses even the lock
            raise
    return newest


def require_newest(dialect: Dialect) -> None:
    """For a command that runs beside a server: it takes no lock, and changes nothing."""
    try:
        with _engine(dialect, writer=False).connect() as connection:
            current = revision_of(connection, dialect)
    except DBAPIError as error:
        raise SetupError(f"cannot use {dialect}: {str(error.orig).strip()}") from None
    if current is None:
        raise SetupError(f"{dialect} holds no registry")
    if current != _revisions()[0]:
        raise SetupError(f"{dialect} has the older schema {current}. Upgrade its server first.")


def _reads_as(dialect: Dialect, revision: str) -> bool:
    connects: list[Any] = [partial(dialect.connect, writer=False), dialect.connect_for_one_read]
    for connect in connects:
        with suppress(Exception), closing(connect()) as connection:
            rows = connection.execute(f"SELECT version_num FROM {VERSION_TABLE}").fetchall()
            return bool(rows == [(revision,)])
    return False


def revision_of(connection: Connection, name: object) -> str | None:
    """None if it has no schema yet. Refuses a database that this version cannot upgrade."""
    context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
    current = context.get_current_revision()
    if current is None:
        if taken := metadata.tables.keys() & inspect(connection).get_table_names():
            raise SetupError(
                f"{name} is not a snapreg database: it has its own table {min(taken)!r}"
            )
    elif current not in (known := _revisions()):
        raise SetupError(
            f"{name} has schema {current}, from a newer snapreg than this one "
            f"(schema {known[0]}). Upgrade snapreg."
        )
    return current


def migrate(connection: Connection) -> None:
    """Runs the revisions that are due, on a `locked` connection."""
    config = _config()
    config.attributes["connection"] = connection
    command.upgrade(config, "head")


@contextmanager
def _backed_up(dialect: Sqlite, revision: str) -> Iterator[None]:
    backup = Path(f"{dialect}.schema-{revision}.{datetime.now(UTC):%Y%m%dT%H%M%SZ}.bak")
    copies.back_up(dialect, backup)
    try:
        yield
    except Exception:
        backup.unlink()  # the upgrade is rolled back, and repeated starts must not fill the disk
        raise
    log.info("the database as it was before this upgrade is in %s", backup)


def _revisions() -> list[str]:
    """Newest first."""
    return [script.revision for script in ScriptDirectory.from_config(_config()).walk_revisions()]


def _config() -> Config:
    config = Config()
    config.set_main_option("script_location", MIGRATIONS)
    return config
