"""`show`: all that is known of one snapshot, and why its job missed."""

from collections.abc import Mapping
from typing import Any

import click

from snapreg._cli import activity, lineage, options, output, runs
from snapreg._cli.output import Column
from snapreg._client import Client
from snapreg._common import display, misses, parts, values
from snapreg._common.states import state_name
from snapreg.v1 import resources_pb2 as pb
from snapreg.v1.registry_pb2 import GetSnapshotResponse


@options.command()
@options.snapshot_id
@click.argument("earlier_id", metavar="[EARLIER_ID]", type=values.snapshot_id, required=False)
@click.option("--files", is_flag=True, help="List its files too.")
def show(
    registry: Client, as_json: bool, snapshot_id: str, earlier_id: str | None, files: bool
) -> None:
    """Show a snapshot, and why its job missed.

    It is compared with EARLIER_ID, or else with the closest earlier snapshot of its name.
    Four or more digits of an id are enough.
    """
    found = registry.get_snapshot(snapshot_id, files=files)
    snapshot = found.snapshot
    miss = _miss(registry, snapshot, earlier_id)
    (made_from,) = lineage.ancestry(registry, [snapshot])
    used_for = lineage.descendants(registry, snapshot)
    if as_json:
        trees = {
            "made_from": lineage.as_json(made_from.branches),
            "used_to_make": lineage.as_json(used_for.branches),
        }
        output.document({**output.as_dict(found), "miss": miss, **trees})
        return
    output.fields(_facts(found))
    if snapshot.reason:
        output.heading("Why its build failed" if snapshot.writer.failed else "Reason")
        for line in display.lines(snapshot.reason):
            output.line(line)
    if miss:
        output.heading(f"Why {miss['earlier_id'][: output.SHORT_ID]} was not reused")
        output.line(miss["explanation"])
        for name in miss["differences"]:
            output.line(f"  differs: {name}")
    if found.waiters:
        activity.print_waits(((snapshot, waiter) for waiter in found.waiters), output.now())
    lineage.print_branches("Made from", made_from)
    lineage.print_branches("Used to make", used_for)
    if found.pinned_by:
        output.heading("Pinned by")
        runs.print_executions(found.pinned_by)
    if found.readers:
        output.heading("Readers")
        output.table(
            [Column("RUN", text=True), Column("FIRST READ")],
            ([reader.run_id, output.age(reader.first_read_at)] for reader in found.readers),
        )
    if snapshot.files:
        output.heading("Files")
        output.table(
            [Column("SIZE", number=True), Column("CHECKSUM"), Column("PATH")],
            ([display.size(file.size), file.checksum, file.path] for file in snapshot.files),
        )


def _miss(registry: Client, snapshot: pb.Snapshot, earlier_id: str | None) -> dict[str, Any] | None:
    earlier: pb.Snapshot | None
    if earlier_id:
        earlier = registry.get_snapshot(earlier_id).snapshot
    else:
        namesakes = registry.list_snapshots(
            name=snapshot.name,
            labels=misses.part_labels(snapshot),
            before=snapshot.created_at,
            page_size=misses.LOOK_BACK,
        )
        earlier = misses.previous(snapshot, namesakes)
    if earlier is None:
        return None
    return {
        "earlier_id": earlier.id,
        "differences": misses.differences(snapshot, earlier),
        "explanation": misses.explain(snapshot, earlier),
    }


def _facts(found: GetSnapshotResponse) -> dict[str, str]:
    snapshot, record = found.snapshot, found.snapshot.record
    size = f"{display.size(snapshot.total_bytes)} in {output.count(snapshot.file_count, 'file')}"
    if snapshot.format == parts.WHOLE_FORMAT:
        count = output.count(len(snapshot.inputs), "part")
        size = f"{display.size(parts.size_with_parts(snapshot))} in {count}"
    features = {name: display.dtype_name(f.dtype) for name, f in snapshot.features.items()}
    writing = snapshot.state == pb.SNAPSHOT_STATE_WRITING
    return {
        "Id": snapshot.id,
        "Name": snapshot.name,
        "State": state_name(snapshot.state),
        "Graph hash": record.graph_hash,
        "Labels": _pairs(snapshot.labels, "="),
        "Location": snapshot.uri,
        "Volume": snapshot.volume,
        "Format": snapshot.format,
        "Size": size if snapshot.file_count else "",
        "Elements": f"{record.num_elements:,}" if record.num_elements > 0 else "",
        "Dtypes": ", ".join(map(display.dtype_name, record.dtype)),
        "Features": _pairs(features, ": "),
        "Run": snapshot.run_id,
        "Record's run": record.run_id if record.run_id != snapshot.run_id else "",
        "Writer": _writer(found),
        "Progress": display.progress(snapshot.writer.progress) if writing else "",
        "Last progress": output.when(snapshot.writer.progressed_at) if writing else "",
        "Created": output.when(record.creation_timestamp),
        "Finalized": output.when(snapshot.finalized_at),
        "Last used": output.when(snapshot.used_at),
        "Reused": output.count(snapshot.reuse_count, "time") if snapshot.finalized_at else "",
    }


def _pairs(pairs: Mapping[str, str], between: str) -> str:
    return ", ".join(between.join(pair) for pair in sorted(pairs.items()))


def _writer(found: GetSnapshotResponse) -> str:
    writer, execution = found.snapshot.writer, found.execution
    if not writer.execution_id:
        return ""
    who = activity.process(writer)
    if not execution.id:
        return who
    return f"{who}, {display.liveness(execution)}, last heard {output.age(execution.renewed_at)}"
