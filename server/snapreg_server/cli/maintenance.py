"""Commands that look after the database."""

from pathlib import Path

import click

from snapreg_server.cli import options
from snapreg_server.errors import SetupError
from snapreg_server.store import copies, schema
from snapreg_server.store import restore as restoring
from snapreg_server.store.dialects import Sqlite, dialect_for

_FILE = click.argument("file", type=click.Path(dir_okay=False, path_type=Path))


@click.command()
@options.database
@click.option(
    "--new-epoch",
    is_flag=True,
    help="Tell clients that the database was restored by other means, such as pg_restore.",
)
def migrate(database: str, new_epoch: bool) -> None:
    """Create the schema, or upgrade it to this version's."""
    dialect = dialect_for(database)
    with dialect.reserve():
        click.echo(f"{dialect} has schema {schema.upgrade(dialect)}")
        if new_epoch:
            with schema.locked(dialect) as connection:
                restoring.begin_epoch(connection)
            click.echo("A new epoch has begun.")


@click.command()
@options.database
@_FILE
def backup(database: str, file: Path) -> None:
    """Copy a SQLite database to a new FILE. Its server may keep running."""
    dialect = dialect_for(database)
    if not isinstance(dialect, Sqlite):
        raise SetupError(
            f"{dialect} is PostgreSQL: back it up with `pg_dump --format=custom`. "
            "After `pg_restore`, run `snapreg-server migrate --new-epoch`."
        )
    copies.back_up(dialect, file.expanduser().absolute())
    click.echo(f"Backed {dialect} up to {file}")


@click.command()
@options.database
@_FILE
def restore(database: str, file: Path) -> None:
    """Make a new SQLite file from a backup FILE, or fill an empty PostgreSQL database."""
    dialect = dialect_for(database)
    restoring.restore(Sqlite(file), dialect)
    click.echo(f"Restored {file} into {dialect}")


COMMANDS = [migrate, backup, restore]
