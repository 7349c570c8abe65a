"""Commands that look after the database."""

from collections import Counter
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import click

from snapreg._common import display, values
from snapreg_server.cli import options
from snapreg_server.errors import SetupError
from snapreg_server.store import copies, pruning, schema, tables
from snapreg_server.store import restore as restoring
from snapreg_server.store.dialects import Sqlite, dialect_for
from snapreg_server.store.session import Clock, Session

_FILE = click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
_KEPT = {
    pruning.RECENT: "used or deleted since then",
    pruning.NEEDED: "an input of a snapshot that stays",
    pruning.RETIRED: "invalidated, which copies of its root must be told",
    pruning.COLLECTED: "collected, but may be whole in a copy of its root; see --collected",
}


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
        schema.upgrade(dialect)
        click.echo(f"{dialect} has schema {tables.REVISION}")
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


@click.command()
@options.database
@click.option(
    "--older-than", required=True, type=values.duration, metavar="AGE", help="Such as 90d."
)
@click.option(
    "--collected",
    is_flag=True,
    help="Also snapshots that `snapreg gc` removed. A copy of one then needs `snapreg import`.",
)
@click.option("--yes", is_flag=True, help="Prune. Without it, only the plan is printed.")
def prune(database: str, older_than: timedelta, collected: bool, yes: bool) -> None:
    """Forget ended runs' handles and deleted snapshots. Servers may keep running."""
    dialect = dialect_for(database)
    schema.require_newest(dialect)
    try:
        with closing(Session(dialect, Clock())) as db:
            work = pruning.Pruning(db, older_than // timedelta(microseconds=1), collected=collected)
            plan = work.plan()
            click.echo(f"In {dialect}, from before {display.moment(work.before)}:")
            click.echo(f"  prune {_amounts(plan)}")
            for fate, why in _KEPT.items():
                if plan[fate]:
                    click.echo(f"  keep {_count(plan[fate], 'deleted snapshot')}: {why}")
            if yes:
                click.echo(f"Pruned {_amounts(work.carry_out())}.")
            else:
                click.echo("This is the plan, and nothing was pruned. Add --yes to carry it out.")
    except dialect.outages as error:
        raise SetupError(f"cannot use {dialect}: {error}. It is safe to prune again.") from None


def _amounts(counts: Counter[str]) -> str:
    handles, snapshots = counts[pruning.HANDLES], counts[pruning.SNAPSHOTS]
    return f"{_count(handles, 'handle')} and {_count(snapshots, 'deleted snapshot')}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
