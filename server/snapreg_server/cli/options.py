"""Flags, each with its SNAPREG_* variable."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


def option(name: str, **options: Any) -> Callable[[F], F]:
    variable = "SNAPREG_" + name.lstrip("-").replace("-", "_").upper()
    return click.option(name, envvar=variable, show_envvar=True, show_default=True, **options)


def database(command: F) -> F:
    return option(
        "--database",
        default="sqlite:///snapreg.db",
        metavar="URL",
        help="sqlite:///FILE or postgresql://USER@HOST/NAME.",
    )(command)
