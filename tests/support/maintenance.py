"""The maintenance commands, run in the test's process, and direct looks at a database."""

from contextlib import closing, contextmanager

from click.testing import CliRunner

from snapreg_server.cli import main
from snapreg_server.store.dialects import dialect_for
from snapreg_server.store.tables import metadata


def _invoke(exit_code, command, database, *arguments):
    words = [command, "--database", database, *arguments]
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def succeeds(*command):
    return _invoke(0, *command)


def fails(*command):
    return _invoke(1, *command)


def connect(database, *, writer=True):
    return closing(dialect_for(str(database)).connect(writer=writer))


@contextmanager
def holding(database, lock="UPDATE status SET revision = revision"):
    """Another program's connection, which has run `lock` in a transaction that is still open."""
    with connect(database) as connection:
        if database.startswith("sqlite"):
            connection.execute("PRAGMA busy_timeout = 60000")
            connection.execute("BEGIN IMMEDIATE")
        else:
            connection.execute("RESET ALL; SET application_name = psql")
            connection.execute("BEGIN")
        connection.execute(lock)
        yield connection


def sql(database, statement):
    with connect(database) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def rows(database):
    """Every row of every table."""
    with connect(database, writer=False) as connection:
        return {
            table: sorted(connection.execute(f"SELECT * FROM {table}").fetchall())
            for table in metadata.tables
        }


def files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}
