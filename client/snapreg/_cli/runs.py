"""`runs` and `handles`."""

from collections.abc import Iterable
from itertools import chain

import click

from snapreg._cli import lineage, options, output
from snapreg._cli.output import Column
from snapreg._cli.snapshots import listed
from snapreg._client import Client
from snapreg._common import display
from snapreg.errors import NotFound
from snapreg.v1 import resources_pb2 as pb

_HANDLE_COLUMNS = [
    Column("RUN", text=True),
    Column("NAME", text=True),
    Column("STATE", state=True),
    Column("HOLDS", text=True),
    Column("DEVICE", text=True, optional=True),
    Column("CONTAINER", text=True, optional=True),
    Column("TYPE", text=True, optional=True),
]


def print_executions(executions: Iterable[pb.Execution]) -> None:
    output.table(
        [
            Column("RUN", text=True),
            Column("HOST", text=True),
            Column("PID", number=True),
            Column("STATE", state=True),
            Column("LAST HEARD"),
            Column("STARTED", optional=True),
        ],
        (
            [
                e.run_id,
                e.host,
                str(e.pid),
                display.liveness(e),
                *map(output.age, (e.renewed_at, e.started_at)),
            ]
            for e in executions
        ),
    )


@options.command()
@click.argument("run_id", metavar="[RUN]", required=False)
@options.limit
def runs(registry: Client, as_json: bool, run_id: str | None, limit: int) -> None:
    """List runs, newest first, or show one.

    One run comes with the snapshots that it built or reused, and what those were made from.
    """
    if not run_id:
        found = registry.list_runs(page_size=options.page_size(limit))
        columns = [Column("RUN", text=True), Column("STARTED")]
        options.print_list(
            "runs", found, limit, as_json, columns, lambda r: [r.id, output.age(r.started_at)]
        )
        return
    try:
        run = registry.get_run(run_id)
    except NotFound:
        run = registry.get_run(run_id.strip() or run_id)  # it may have been pasted with a space
    used, more = _used_by(registry, run.run.id, limit)
    trees = lineage.ancestry(registry, used)
    if as_json:
        output.document({**output.as_dict(run), "snapshots": lineage.as_json(trees), "more": more})
        return
    memory = ""
    if peak := max(run.memory, key=lambda sample: sample.size, default=None):
        last = display.size(run.memory[-1].size)
        memory = f"{last}, with a peak of {display.size(peak.size)} at step {peak.action_count:,}"
    output.fields({"Run": run.run.id, "Started": output.when(run.run.started_at), "Memory": memory})
    if run.executions:
        output.heading("Executions")
        print_executions(run.executions)
    if trees:
        output.heading("Snapshots that it built or reused, and what those were made from")
        for tree in trees:
            lineage.print_tree(tree)
    if more:
        output.note(f"There are more snapshots than these {limit:,}; --limit 0 shows all.")


def _used_by(registry: Client, run_id: str, limit: int) -> tuple[list[pb.Snapshot], bool]:
    size = options.page_size(limit)
    read = listed(registry, read_by=run_id, page_size=size)
    written = listed(registry, run_id=run_id, page_size=size)
    used: dict[str, pb.Snapshot] = {}
    for snapshot in chain(read, written):
        if snapshot.finalized_at and snapshot.id not in used:
            if len(used) == limit > 0:
                return list(used.values()), True
            used[snapshot.id] = snapshot
    return list(used.values()), False


@options.command()
@click.option("--run-id", "run_id", default="", help="Only this run's.")
@options.limit
def handles(registry: Client, as_json: bool, run_id: str, limit: int) -> None:
    """List resource handles, oldest first."""
    found = registry.list_handles(run_id=run_id, page_size=options.page_size(limit))
    options.print_list("handles", found, limit, as_json, _HANDLE_COLUMNS, _handle_row)


def _handle_row(owned: pb.ResourceHandle) -> list[str]:
    handle = owned.handle
    tensors = (
        display.dtype_name(t.dtype) + display.shape(t.shape) for t in handle.dtypes_and_shapes
    )
    return [
        owned.run_id,
        handle.name,
        "live" if owned.live else "not live",
        ", ".join(tensors),
        handle.device,
        handle.container,
        handle.maybe_type_name,
    ]


COMMANDS = [runs, handles]
