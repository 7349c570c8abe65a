"""Tables of what is going on now, which several commands print."""

from collections.abc import Iterable, Sequence

from snapreg._cli import output
from snapreg._cli.output import Column
from snapreg._client import Client
from snapreg._common import display, parts
from snapreg.v1 import resources_pb2 as pb
from snapreg.v1.registry_pb2 import GetStatusRequest, GetStatusResponse

_CELLS = 40
_MARKS = {"done": "#", "partly done": "+", "building": ">", "free": "."}


def fetch(registry: Client) -> GetStatusResponse:
    status: GetStatusResponse = registry._run(
        registry._session.call("GetStatus", GetStatusRequest())
    )
    return status


def label(snapshot: pb.Snapshot) -> str:
    if place := parts.place(snapshot.labels):
        return f"{snapshot.labels[parts.PART_OF_LABEL]} part {place.number}"
    return snapshot.name or display.short_hash(snapshot.record.graph_hash)


def process(of: pb.Execution | pb.Writer) -> str:
    return f"pid {of.pid} on {of.host}"


def print_datasets(datasets: Sequence[pb.UnfinishedDataset]) -> None:
    if not datasets:
        return
    output.heading("Unfinished datasets")
    for dataset in datasets:
        picture = "".join(_MARKS[cell.state] for cell in parts.picture(dataset, _CELLS))
        output.line(f"{dataset.name or 'unnamed'}  [{picture}]  {parts.tally(dataset)}")


def print_waits(waits: Iterable[tuple[pb.Snapshot, pb.Waiter]], now: int) -> None:
    output.heading("Waiting")
    output.table(
        [
            Column("RUN", text=True),
            Column("PROCESS", text=True),
            Column("WAITS FOR", text=True),
            Column("WAITED", number=True),
        ],
        (
            [
                waiter.execution.run_id,
                process(waiter.execution),
                label(claim),
                display.duration(now - waiter.began_at),
            ]
            for claim, waiter in waits
        ),
    )
