"""The `snapreg-server` command."""

import logging
from typing import Any

import click

from snapreg.errors import Error
from snapreg_server.cli import credentials, maintenance, serve


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_Commands, commands=[*serve.COMMANDS, *maintenance.COMMANDS, *credentials.COMMANDS]
)
@click.version_option(package_name="snapreg")
def main() -> None:
    """Run and look after a snapreg registry."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("snapreg").setLevel(logging.INFO)
