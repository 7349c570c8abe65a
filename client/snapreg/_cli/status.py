"""`status`: the server, who is writing, who is waiting, and how full each volume is."""

import shutil
from collections.abc import Sequence
from contextlib import suppress

from snapreg._cli import activity, options, output
from snapreg._cli.output import Column
from snapreg._client import Client
from snapreg._common import display
from snapreg._common.activity import builds, waits
from snapreg._datasets import volumes
from snapreg._storage.roots import open_root
from snapreg.errors import Error
from snapreg.v1 import resources_pb2 as pb

_ROWS = 10  # of each table, to keep to one screen


@options.command()
def status(registry: Client, as_json: bool) -> None:
    """Show the server, its writers and waiters, and its volumes."""
    found = activity.fetch(registry)
    if as_json:
        output.document(found)
        return
    total, asked = found.total, found.total.hits + found.total.misses
    live = f"{found.live_writers:,}{'+' * found.more_claims}"
    saved = display.duration(total.saved_seconds * 1e6)
    output.fields(
        {
            "Server": f"{registry.address}, snapreg {found.version} on {found.database}",
            "Writers": f"{live} live, {found.lapsed_writers:,} lapsed",
            "Waiting": f"{found.waiters:,}",
            "Reuse": f"{display.percent(total.hits, asked)} of {output.count(asked, 'claim')}, "
            f"which saved {saved}"
            if asked
            else "",
            "Stored": f"{display.size(total.bytes)} in {output.count(total.finalized, 'snapshot')}",
        }
    )
    activity.print_datasets(found.datasets[:_ROWS])
    _say_more(len(found.datasets))
    if writing := builds(found):
        _print_builds(writing[:_ROWS], found.now)
        _say_more(found.live_writers + found.lapsed_writers)
    if waiting := waits(found):
        activity.print_waits(waiting[:_ROWS], found.now)
        _say_more(found.waiters)
    if found.failures:
        _print_failures(found.failures, found.now)
    if found.volumes:
        _print_volumes(found.volumes[:_ROWS])
        _say_more(found.volume_count)


def _say_more(count: int) -> None:
    if count > _ROWS:
        output.line(f"and {count - _ROWS:,} more")


def _print_builds(writing: Sequence[pb.Build], now: int) -> None:
    output.heading("Writing")
    output.table(
        [
            Column("ID"),
            Column("NAME", text=True),
            Column("RUN", text=True),
            Column("LEASE", state=True),
            Column("LAST PROGRESS"),
            Column("PROGRESS", text=True, optional=True),
            Column("PROCESS", text=True, optional=True),
        ],
        (
            [
                build.snapshot.id[: output.SHORT_ID],
                activity.label(build.snapshot),
                build.snapshot.run_id,
                display.liveness(build.execution),
                display.age(build.snapshot.writer.progressed_at, now),
                display.progress(build.snapshot.writer.progress),
                activity.process(build.execution),
            ]
            for build in writing
        ),
    )


def _print_failures(failures: Sequence[pb.Snapshot], now: int) -> None:
    output.heading("Latest failed builds")
    output.table(
        [Column("ID"), Column("NAME", text=True), Column("STARTED"), Column("REASON", text=True)],
        (
            [
                snapshot.id[: output.SHORT_ID],
                activity.label(snapshot),
                display.age(snapshot.created_at, now),
                display.lines(snapshot.reason)[0],
            ]
            for snapshot in failures
        ),
    )


def _print_volumes(found: Sequence[pb.Volume]) -> None:
    output.heading("Volumes")
    output.table(
        [
            Column("VOLUME", text=True),
            Column("STORED", number=True),
            Column("SNAPSHOTS", number=True),
            Column("DISK"),
        ],
        ([v.root or v.id, display.size(v.bytes), f"{v.finalized:,}", _disk(v)] for v in found),
    )


def _disk(volume: pb.Volume) -> str:
    """The server never touches storage, so only a machine that has this very volume can tell."""
    with suppress(OSError, Error):
        if volume.root.startswith("/") and volumes.current(open_root(volume.root)) == volume.id:
            _, used, free = shutil.disk_usage(volume.root)
            return f"{display.percent(used, used + free or 1)} full, {display.size(free)} free"
    return ""
