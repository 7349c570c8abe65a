"""The `snapreg` command. To start quickly, it imports slow libraries only where they are used."""

import click

from snapreg._cli import changes, exits, runs, show, snapshots, status, storage


@click.group(
    cls=exits.Group,
    commands=[
        status.status,
        *snapshots.COMMANDS,
        show.show,
        *runs.COMMANDS,
        *changes.COMMANDS,
        *storage.COMMANDS,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=exits.SUMMARY,
)
@click.version_option(package_name="snapreg")
def main() -> None:
    """See what a snapreg registry holds, and keep its storage tidy."""
