"""`ls` and `lookup`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import click

from snapreg._cli import activity, options, output
from snapreg._cli.output import Column
from snapreg._client import Client
from snapreg._common import display, parts, values
from snapreg._common.states import state_name
from snapreg._rpc import operations
from snapreg.errors import NotFound
from snapreg.v1 import resources_pb2 as pb

_COLUMNS = [
    Column("ID"),
    Column("STATE", state=True),
    Column("NAME", text=True),
    Column("SIZE", number=True),
    Column("LAST USED"),
    Column("RUN", text=True),
    Column("ELEMENTS", number=True, optional=True),
    Column("REUSES", number=True, optional=True),
    Column("CREATED", optional=True),
]


def title(snapshot: pb.Snapshot) -> str:
    return snapshot.name or snapshot.record.graph_hash


def listed(registry: Client, *, with_parts: bool = False, **filters: Any) -> Iterator[pb.Snapshot]:
    """Takes the filters of `Client.list_snapshots`."""
    filters = {"state": None, "since": None, "before": None, **filters}
    pages = operations.list_snapshots(registry._session, without_parts=not with_parts, **filters)
    return registry._items(pages)


@options.command()
@options.filters
@click.option("--read-by", default="", metavar="RUN", help="Only what this run reused.")
@click.option("--feature", default="", help="Only with this variable-length feature.")
@click.option("--made-from", type=values.snapshot_id, metavar="ID", help="Only with this input.")
@click.option("--since", type=values.moment, metavar="WHEN", help="Such as 2027-01-02 or 3d.")
@click.option("--before", type=values.moment, metavar="WHEN", help="Created before this.")
@click.option("--pinned", is_flag=True, help="Only what a job is using.")
@click.option("--parts", "with_parts", is_flag=True, help="The parts of datasets too.")
@options.limit
def ls(registry: Client, as_json: bool, limit: int, with_parts: bool, **filters: Any) -> None:
    """List snapshots, newest first."""
    if prefix := filters["made_from"]:
        filters["made_from"] = registry.get_snapshot(prefix).snapshot.id
    with_parts |= bool(filters["graph_hash"]) or parts.PART_OF_LABEL in filters["labels"]
    found = listed(registry, with_parts=with_parts, page_size=options.page_size(limit), **filters)
    options.print_list("snapshots", found, limit, as_json, _COLUMNS, partial(_row, registry))
    name, state = filters.pop("name"), filters.pop("state")
    if not (as_json or with_parts or any(filters.values())) and state in (None, "writing"):
        datasets = activity.fetch(registry).datasets  # they have no snapshot of their own yet
        activity.print_datasets([dataset for dataset in datasets if name in ("", dataset.name)])


def _row(registry: Client, snapshot: pb.Snapshot) -> list[str]:
    state = state_name(snapshot.state)
    size, elements = parts.size_with_parts(snapshot), snapshot.record.num_elements
    if snapshot.state == pb.SNAPSHOT_STATE_WRITING and snapshot.HasField("writer"):
        size, elements = snapshot.writer.progress.bytes, snapshot.writer.progress.elements
        if registry.get_snapshot(snapshot.id).execution.state == pb.EXECUTION_STATE_LAPSED:
            state = "lapsed"
    return [
        snapshot.id[: output.SHORT_ID],
        state,
        title(snapshot),
        display.size(size) if size or snapshot.file_count else "",
        output.age(snapshot.used_at),
        snapshot.run_id,
        f"{elements:,}" if elements > 0 else "",
        f"{snapshot.reuse_count:,}",
        output.age(snapshot.created_at),
    ]


@options.command()
@click.argument("graph_hash")
@click.option("--volume", default="", help="Look on this volume only, not for the newest on any.")
def lookup(registry: Client, as_json: bool, graph_hash: str, volume: str) -> None:
    """Print where a graph hash's finalized snapshot is.

    A miss exits with 1. Looking does not pin the snapshot, or count as using it.
    """
    snapshot = registry.lookup(graph_hash, volume=volume)
    if as_json:
        output.document(snapshot)
    if snapshot is None:
        raise NotFound(f"no finalized snapshot has the graph hash {graph_hash!r}")
    if not as_json:
        output.line(snapshot.uri or snapshot.id)


COMMANDS = [ls, lookup]
