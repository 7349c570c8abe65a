"""A page's work does not grow with the registry. SQLite counts its steps, so nothing is timed."""

from contextlib import closing
from itertools import batched

import pytest

from snapreg.v1.resources_pb2 import Snapshot
from snapreg_server.store.session import Session
from snapreg_server.web.dashboard import overview, runs, snapshots
from snapreg_server.web.dashboard.inputs import Inputs
from tests.support.calls import done, record
from tests.web.dashboard import scenes


def grow(registry, start, stop):
    """The worst case: they share a name, a label, a volume and prefixes, and none is finalized."""
    shared = {"name": "train", "labels": {"a": "b"}, "volume": "dir:1"}
    for first in range(start, stop, 1000):
        registry.register_many(
            Snapshot(id=f"{n:032x}", record=record(f"aaaa{n % 2 * n}", run_id=f"tf{n}"), **shared)
            for n in range(first, first + 1000)
        )
    rare_part = {"part": str(stop)}
    return registry.register(
        record(f"last{stop}", finalized=True), **shared | {"labels": rare_part}
    )


def steps(server, view, query):
    counted = []
    with closing(Session(server.running.registry.database.dialect, server.clock)) as db:
        db.connection.set_progress_handler(lambda: counted.append(10), 10)
        view(db, Inputs(query))
    return sum(counted)


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_twice_the_snapshots_take_no_more_work(server, registry, calls):
    def work(last):
        pages = {
            "overview": (overview.view, {}),
            "snapshot": (snapshots.one, {"id": last.id}),
            "runs": (runs.recent, {}),
            "run": (runs.one, {"id": "job"}),
        }
        for text in ["", "train", "a=b", "job", "0000", "aaaa", "aaaa0", "nothing"]:
            for state in ["", "invalid"]:
                pages[f"search {text} {state}"] = (snapshots.search, {"q": text, "state": state})
        return {name: steps(server, *page) for name, page in pages.items()}

    calls.claim(calls.start("writer"), "claimed")
    small = work(grow(registry, 0, 5000))
    large = work(grow(registry, 5000, 10_000))
    assert large == pytest.approx(small, rel=0.05, abs=100)


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_a_snapshot_takes_no_more_work_for_many_namesakes(server, registry):
    def work(count):
        *_, last = registry.register_many(
            Snapshot(record=done(f"{count}.{n}"), name=str(count)) for n in range(count)
        )
        return steps(server, snapshots.one, {"id": last.id})

    assert work(101) == pytest.approx(work(1000), abs=100)


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_a_hundred_times_the_parts_take_no_more_work(server, registry, calls):
    def work(count):
        """A finished dataset, and another that has just begun. Both are made from one source."""
        run = calls.start(f"run{count}")
        source = registry.register(done(f"source{count}"))
        described = {"labels": {"part_of": run}, "run_id": run, "inputs": [source.id]}
        parts = [
            part.id
            for batch in batched(range(count), 1000, strict=False)
            for part in registry.register_many(
                Snapshot(record=done(f"{count}.{n}"), **described) for n in batch
            )
        ]
        whole = calls.claim(run, f"whole{count}").snapshot
        calls.FinalizeSnapshot(snapshot_id=whole.id, inputs=parts, format="snapreg-parts/1")
        scenes.Team(server, calls).part(run, 0, count, run)
        pages = {
            "overview": (overview.view, {}),
            "list": (snapshots.search, {}),
            "finalized": (snapshots.search, {"state": "finalized"}),
            "search": (snapshots.search, {"q": run}),
            "whole": (snapshots.one, {"id": whole.id}),
            "source": (snapshots.one, {"id": source.id}),
            "run": (runs.one, {"id": run}),
        }
        return {name: steps(server, *page) for name, page in pages.items()}

    few = work(50)
    assert work(5000) == pytest.approx(few, abs=300)  # for the second dataset's own rows
