"""Everything that a command prints. Users' text passes through `printable`, and so stays text."""

import json
import shutil
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import batched
from typing import Any, NamedTuple

import click
from google.protobuf.message import Message

from snapreg._common import display, limits
from snapreg._common.display import printable

SHORT_ID = 8
_GAP = "  "
_NARROWEST = 14  # a column of text is cut no shorter than this
_COLOURS = {
    **dict.fromkeys(["finalized", "live", "imported", "whole", "recover", "recovered"], "green"),
    **dict.fromkeys(["writing", "spared"], "cyan"),
    **dict.fromkeys(["lapsed", "abandoned", "unfinished", "orphan", "left", "delete"], "yellow"),
    **dict.fromkeys(["invalid", "damaged", "failed"], "red"),
}


class Column(NamedTuple):
    title: str
    number: bool = False  # aligned right
    state: bool = False  # coloured
    text: bool = False  # cut to fit a terminal
    optional: bool = False  # left out if cutting is not enough


def line(text: str = "") -> None:
    click.echo(printable(text))


def note(text: str) -> None:
    click.echo(printable(text), err=True)


def heading(text: str) -> None:
    click.echo("\n" + click.style(printable(text), bold=True))


def coloured(word: str, width: int) -> str:
    return click.style(word, fg=_COLOURS.get(word)) + " " * (width - len(word))


def now() -> int:
    return time.time_ns() // 1000


def age(at: int) -> str:
    return display.age(at, now())


def when(at: int) -> str:
    return f"{display.moment(at)} ({age(at)})" if at else ""


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def as_dict(message: Message) -> dict[str, Any]:
    from google.protobuf.json_format import MessageToDict

    return MessageToDict(message, preserving_proto_field_name=True)


def document(value: object) -> None:
    """One line of JSON, in ASCII."""
    click.echo(json.dumps(value, default=as_dict))


def fields(values: Mapping[str, str]) -> None:
    """Names beside their values, less the empty ones."""
    width = max(map(len, values))
    for name, value in values.items():
        if value:
            click.echo(click.style(name.ljust(width), dim=True) + _GAP + printable(value))


def table(columns: Sequence[Column], rows: Iterable[Sequence[str]]) -> int:
    """Prints rows as they come, and counts them. Nothing is cut except on a terminal.

    Rich's own tables hold every row, and take a millisecond for each.
    """
    from rich.cells import cell_len, set_cell_size

    def fitted(column: Column, cell: str, width: int) -> str:
        spare = width - cell_len(cell)
        if spare < 0:
            return set_cell_size(cell, width - 1) + "…"
        if column.state:
            return coloured(cell, width)
        return " " * spare + cell if column.number else cell + " " * spare

    def joined(row: Sequence[str]) -> str:
        return _GAP.join(fitted(columns[i], row[i], width) for i, width in shown.items()).rstrip()

    titles = [column.title for column in columns]
    widths = list(map(len, titles))
    shown: dict[int, int] = {}
    printed = 0
    cells = ([printable(cell) or "-" for cell in row] for row in rows)
    for batch in batched(cells, limits.BATCH, strict=False):
        widths = [max(old, *(cell_len(row[i]) for row in batch)) for i, old in enumerate(widths)]
        before, shown = shown, _fit(columns, widths)
        if shown != before:
            click.secho(joined(titles), bold=True)
        click.echo("\n".join(map(joined, batch)))
        printed += len(batch)
    return printed


def _fit(columns: Sequence[Column], widths: list[int]) -> dict[int, int]:
    """The width of each column that is shown, by its index."""
    shown = dict(enumerate(widths))
    if not sys.stdout.isatty():
        return shown
    room = shutil.get_terminal_size().columns + len(_GAP)

    def excess(longest: int) -> int:
        cut = (min(width, longest) if columns[i].text else width for i, width in shown.items())
        return sum(width + len(_GAP) for width in cut) - room

    for index in reversed(range(len(columns))):
        if columns[index].optional and excess(_NARROWEST) > 0:
            del shown[index]
    longest = next((n for n in range(room, _NARROWEST, -1) if excess(n) <= 0), _NARROWEST)
    return {i: min(width, longest) if columns[i].text else width for i, width in shown.items()}
