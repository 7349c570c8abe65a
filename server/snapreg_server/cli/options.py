"""Flags, each with its SNAPREG_* variable."""

from collections.abc import Callable
from typing import Any

import click


def option[F: Callable[..., Any]](name: str, **options: Any) -> Callable[[F], F]:
    variable = "SNAPREG_" + name.lstrip("-").replace("-", "_").upper()
    return click.option(name, envvar=variable, show_envvar=True, show_default=True, **options)


def database[F: Callable[..., Any]](command: F) -> F:
    return option(
        "--database",
        default="sqlite:///snapreg.db",
        metavar="URL",
        help="sqlite:///FILE or postgresql://USER@HOST/NAME.",
    )(command)
