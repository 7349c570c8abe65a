"""`python -m tests.faults`: the long runs. docs/testing.md describes them."""

import itertools
import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import click

from tests.faults import runs, soak
from tests.faults.sabotage import BREAKS

_DATABASES = ["sqlite", "postgres"]
_seed = click.option("--seed", default=1, show_default=True)


@contextmanager
def _directory(report):
    """Kept if the run finds anything."""
    directory, before = Path(tempfile.mkdtemp(prefix="snapreg-faults-")), len(report.violations)
    yield directory
    if len(report.violations) > before:
        click.echo(f"the history, logs and files are in {directory}")
    else:
        shutil.rmtree(directory)


@click.group(context_settings={"show_default": True})
def main():
    """Try the registry's promises with real processes."""


@main.command()
@_seed
@click.option("--database", type=click.Choice(_DATABASES), multiple=True, default=_DATABASES)
@click.option("--operations", default=200_000, help="Go on until there have been this many.")
@click.option("--faults", default=300, help="And this many.")
@click.option("--seconds", default=45, help="The length of a round. Each has a new registry.")
@click.option(
    "--break",
    "sabotage",
    type=click.Choice(list(BREAKS)),
    help="Break this safeguard in servers and jobs, and succeed only if the checker notices.",
)
@click.option(
    "--small-disk",
    type=click.Path(exists=True, file_okay=False),
    help="A file system of about 200 MB, to hold the root and SQLite. The run fills it.",
)
def run(seed, database, operations, faults, seconds, sabotage, small_disk):
    """Run jobs under faults, and check what they saw."""
    report = runs.Report()
    for number, kind in enumerate(itertools.cycle(database), seed):
        with _directory(report) as directory:
            runs.run(report, kind, directory, number, seconds, sabotage or "", small_disk)
        done, dealt = report.operations.total(), report.faults.total()
        click.echo(f"seed {number} on {kind}: {done:,} operations and {dealt:,} faults so far")
        if report.violations or (done >= operations and dealt >= faults):
            break
    click.echo(report)
    kinds = {kind for kind, _ in report.violations}
    sys.exit(BREAKS[sabotage][1] not in kinds if sabotage else bool(kinds))


@main.command("soak")
@_seed
@click.option("--database", type=click.Choice(_DATABASES), default="sqlite")
@click.option("--minutes", default=10, type=click.IntRange(1))
def soak_command(seed, database, minutes):
    """Run a steady load, and show memory, threads, descriptors and the WAL over time."""
    report = runs.Report()
    with _directory(report) as directory:
        samples = soak.soak(report, database, directory, seed, minutes * 60)
    click.echo(f"{report}\n{soak.table(samples)}")
    sys.exit(bool(report.violations))


main()
