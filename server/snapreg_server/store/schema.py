"""Creates and upgrades the schema, through Alembic alone."""

from collections.abc import Iterator
from contextlib import contextmanager

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, NullPool, create_engine, inspect
from sqlalchemy.exc import DBAPIError

from snapreg_migrations import VERSION_TABLE
from snapreg_server.errors import SetupError
from snapreg_server.store.dialects import Dialect
from snapreg_server.store.tables import metadata


@contextmanager
def locked(dialect: Dialect) -> Iterator[Connection]:
    """One transaction, during which no other server changes the schema."""
    engine = create_engine(
        dialect.url,
        creator=lambda: dialect.connect(writer=True),
        poolclass=NullPool,
        isolation_level="AUTOCOMMIT",
    )
    try:
        with engine.connect() as connection:
            # By hand, since Python's sqlite3 would not begin a transaction for DDL.
            connection.exec_driver_sql(dialect.begin)
            connection.exec_driver_sql(dialect.lock_schema)
            yield connection
            connection.exec_driver_sql("COMMIT")
    except DBAPIError as error:
        raise SetupError(f"cannot use {dialect}: {str(error.orig).strip()}") from None


def upgrade(dialect: Dialect) -> str:
    """Brings the database to this version's schema, and returns that schema's revision."""
    config = Config()
    config.set_main_option("script_location", "snapreg_migrations:.")
    known = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
    with locked(dialect) as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        current = context.get_current_revision()
        if current is None:
            if taken := metadata.tables.keys() & inspect(connection).get_table_names():
                raise SetupError(
                    f"{dialect} is not a snapreg database: it has its own table {min(taken)!r}"
                )
        elif current not in known:
            raise SetupError(
                f"{dialect} has schema {current}, from a newer snapreg than this one "
                f"(schema {known[0]}). Upgrade snapreg."
            )
        if current != known[0]:
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
    return known[0]
