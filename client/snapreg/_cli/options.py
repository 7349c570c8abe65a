"""What the commands share: the connection, the filters, and lists that stop at a limit."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import wraps
from itertools import batched, islice
from typing import Any

import click
from google.protobuf.message import Message

from snapreg._cli import output
from snapreg._client import Client
from snapreg._common import limits, values
from snapreg._common.addresses import DEFAULT_ADDRESS
from snapreg._common.states import state_name
from snapreg.v1.resources_pb2 import SnapshotState

Function = Callable[..., None]

_FIRST_ANSWER_SECONDS = 1.5
_CALL_SECONDS = 120


def command(name: str | None = None) -> Callable[[Function], click.Command]:
    """Makes a command of a function that takes a client, `as_json`, and its own options."""

    def decorate(function: Function) -> click.Command:
        @wraps(function)
        def connected(address: str | None, **options: Any) -> None:
            # A wrong address shows at once, while a registry that has answered may take its time.
            with Client(address, timeout=_FIRST_ANSWER_SECONDS) as impatient:
                impatient.lookup("-")
            with Client(address, timeout=_CALL_SECONDS) as registry:
                function(registry, **options)

        made = click.command(name)(connected)
        where = f"The registry, or `local`. Default: $SNAPREG_ADDRESS, or {DEFAULT_ADDRESS}."
        made.params += [
            click.Option(["--address"], metavar="HOST:PORT", help=where),
            click.Option(["--json", "as_json"], is_flag=True, help="Print JSON, for scripts."),
        ]
        return made

    return decorate


def _labels(ctx: click.Context, _: object, pairs: Sequence[tuple[str, str]]) -> dict[str, str]:
    if len(set(pairs)) > len(dict(pairs)):
        raise click.BadParameter("a label cannot have two values")
    return dict(pairs)


def filters(function: Function) -> Function:
    """Those of both `Client.list_snapshots` and `Client.watch`, under the same names."""
    states = [state_name(state) for state in SnapshotState.values() if state]
    options = [
        click.option("--name", default="", help="Only this dataset's name."),
        click.option("--hash", "graph_hash", default="", help="Only this whole graph hash."),
        click.option("--run-id", "run_id", default="", help="Only what this run wrote."),
        click.option("--volume", default="", help="Only this volume."),
        click.option("--state", type=click.Choice(states, case_sensitive=False)),
        click.option(
            "--label",
            "labels",
            type=values.label,
            multiple=True,
            callback=_labels,
            metavar="NAME=VALUE",
            help="Only with this label. It can be repeated.",
        ),
    ]
    for option in reversed(options):
        function = option(function)
    return function


snapshot_id = click.argument("snapshot_id", metavar="ID", type=values.snapshot_id)

limit = click.option(
    "--limit",
    "-n",
    type=click.IntRange(0, 2**62),
    default=20,
    metavar="N",
    show_default=True,
    help="Show this many; 0 shows all.",
)


def page_size(limit: int) -> int:
    """One more than the limit, to learn whether there are more."""
    return min(limit + 1, limits.BATCH) if limit else limits.BATCH


def print_list[M: Message](
    noun: str,
    items: Iterator[M],
    limit: int,
    as_json: bool,
    columns: Sequence[output.Column],
    row: Callable[[M], Sequence[str]],
) -> None:
    first: Iterable[M] = islice(items, limit or None)
    printed = _print_array(noun, first) if as_json else output.table(columns, map(row, first))
    more = next(items, None) is not None
    if as_json:
        click.echo(f'], "more": {json.dumps(more)}}}')
    if more:
        output.note(f"There are more {noun} than these {printed:,}; --limit 0 shows all.")
    elif not printed and not as_json:
        output.note(f"No {noun}.")


def _print_array(noun: str, items: Iterable[Message]) -> int:
    """Prints nothing until the registry has answered, and never holds more than a page."""
    opening, printed = f'{{"{noun}": [', 0
    for batch in batched(items, limits.BATCH, strict=False):
        text = ",\n".join(json.dumps(output.as_dict(item)) for item in batch)
        click.echo((",\n" if printed else opening) + text, nl=False)
        printed += len(batch)
    if not printed:
        click.echo(opening, nl=False)
    return printed
