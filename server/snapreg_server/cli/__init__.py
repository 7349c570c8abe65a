"""The `snapreg-server` command."""

import logging
from typing import Any

import click

from snapreg.errors import Error
from snapreg_server.cli.credentials import credentials
from snapreg_server.cli.maintenance import backup, migrate, prune, restore
from snapreg_server.cli.serve import serve


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, commands=[serve, migrate, backup, restore, prune, credentials])
@click.version_option(package_name="snapreg")
def main() -> None:
    """Run and look after a snapreg registry."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("snapreg").setLevel(logging.INFO)
