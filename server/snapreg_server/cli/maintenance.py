"""Commands that look after the database."""

import click

from snapreg_server.cli import options
from snapreg_server.store import schema
from snapreg_server.store.dialects import dialect_for


@click.command()
@options.database
def migrate(database: str) -> None:
    """Create the schema, or upgrade it to this version's."""
    dialect = dialect_for(database)
    with dialect.reserve():
        click.echo(f"{dialect} has schema {schema.upgrade(dialect)}")


COMMANDS = [migrate]
