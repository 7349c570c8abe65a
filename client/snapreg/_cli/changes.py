"""Changes of state: `watch` follows them, and `abort` and `invalidate` make them."""

import time
from typing import Any

import click

from snapreg._cli import options, output
from snapreg._cli.snapshots import title
from snapreg._client import Client
from snapreg._common import display
from snapreg._common.states import state_name
from snapreg.v1.resources_pb2 import Cursor, Snapshot

_reason = click.option(
    "--reason", default="by an operator's command", metavar="TEXT", help="Kept with the snapshot."
)


def _summary(snapshot: Snapshot) -> str:
    state = state_name(snapshot.state)
    reason = snapshot.reason and f": {' '.join(display.lines(snapshot.reason))}"
    who = f"{title(snapshot)} (run {snapshot.run_id})"
    return f"{snapshot.id[: output.SHORT_ID]}  {state:9}  {who}{reason}"


def _report(snapshot: Snapshot, as_json: bool) -> None:
    if as_json:
        output.document(snapshot)
    else:
        output.line(_summary(snapshot))


@options.command()
@options.filters
@click.option(
    "--after",
    type=click.IntRange(0, 2**62),
    metavar="REVISION",
    help="Start after this revision, not from now.",
)
def watch(registry: Client, as_json: bool, after: int | None, **filters: Any) -> None:
    """Print each change of state as it happens."""
    cursor = None if after is None else Cursor(revision=after)
    with registry.watch(cursor=cursor, **filters) as changes:
        output.note(f"Watching {registry.address}. Ctrl-C stops.")
        for snapshot in changes:
            if not as_json:
                click.echo(time.strftime("%H:%M:%S  "), nl=False)
            _report(snapshot, as_json)


@options.command()
@options.snapshot_id
@_reason
def abort(registry: Client, as_json: bool, snapshot_id: str, reason: str) -> None:
    """Stop a write, so that another job can take its key."""
    _report(registry.abort(registry.get_snapshot(snapshot_id).snapshot.id, reason), as_json)


@options.command()
@options.snapshot_id
@_reason
def invalidate(registry: Client, as_json: bool, snapshot_id: str, reason: str) -> None:
    """Retire a snapshot, so that the next job builds it again."""
    _report(registry.invalidate(registry.get_snapshot(snapshot_id).snapshot.id, reason), as_json)


COMMANDS = [watch, abort, invalidate]
