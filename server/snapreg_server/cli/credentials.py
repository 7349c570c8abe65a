"""`snapreg-server credentials`."""

import os
import secrets
from pathlib import Path

import click

from snapreg_server.errors import SetupError


@click.command()
@click.argument("directory", type=click.Path(path_type=Path))
@click.argument("hosts", nargs=-1)
def credentials(directory: Path, hosts: tuple[str, ...]) -> None:
    """Make certificates and tokens in a new DIRECTORY.

    HOSTS are the names or IP addresses by which clients will reach the server. Loopback is
    always included.
    """
    from snapreg_server import authority  # here, so that `serve` need not load its library

    files = authority.issue(["localhost", "127.0.0.1", "::1", *hosts])
    tokens = "".join(f"{role} {secrets.token_hex(32)}\n" for role in ("write", "read"))
    try:
        directory.mkdir(0o700, parents=True)
        for name, content in {**files, "tokens": tokens.encode()}.items():
            with open(directory / name, "xb", opener=_private) as file:
                file.write(content)
    except OSError as error:
        raise SetupError(
            f"cannot create {error.filename or directory}: {error.strerror}. Name a new directory."
        ) from None
    click.echo(
        f"Wrote {', '.join(files)} and tokens. The certificates last {authority.DAYS} days.\n"
        f"Serve with: --tls-cert {directory}/server.pem --tls-key {directory}/server.key "
        f"--token-file {directory}/tokens\n"
        f"Give each job a copy of {directory}/ca.pem as SNAPREG_CA_CERT, "
        "and a token as SNAPREG_TOKEN."
    )


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
