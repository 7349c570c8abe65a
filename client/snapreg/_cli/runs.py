"""`runs` and `handles`."""

from collections.abc import Iterable

import click

from snapreg._cli import options, output
from snapreg._cli.output import Column
from snapreg._client import Client
from snapreg._common import display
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


def liveness(execution: pb.Execution) -> str:
    return pb.ExecutionState.Name(execution.state).removeprefix("EXECUTION_STATE_").lower()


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
                liveness(e),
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

    `snapreg ls --run-id RUN` lists what a run wrote, and `--read-by RUN` what it reused.
    """
    if not run_id:
        found = registry.list_runs(page_size=options.page_size(limit))
        columns = [Column("RUN", text=True), Column("STARTED")]
        options.print_list(
            "runs", found, limit, as_json, columns, lambda r: [r.id, output.age(r.started_at)]
        )
        return
    run = registry.get_run(run_id)
    if as_json:
        output.document(run)
        return
    memory = ""
    if peak := max(run.memory, key=lambda sample: sample.size, default=None):
        last = display.size(run.memory[-1].size)
        memory = f"{last}, with a peak of {display.size(peak.size)} at step {peak.action_count:,}"
    output.fields({"Run": run.run.id, "Started": output.when(run.run.started_at), "Memory": memory})
    if run.executions:
        output.heading("Executions")
        print_executions(run.executions)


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
