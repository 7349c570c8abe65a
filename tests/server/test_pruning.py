"""`snapreg-server prune`, beside a running server."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
from click.testing import CliRunner

from snapreg import FINALIZED
from snapreg.files import collection, importing
from snapreg_server.cli import main
from snapreg_server.store import pruning
from snapreg_server.store.dialects import dialect_for
from snapreg_server.store.session import SECOND, Clock, Session
from snapreg_server.testing import Server
from tests.support.calls import done
from tests.support.maintenance import fails, rows, sql, succeeds

DAY = 86_400


@pytest.fixture
def server(database):
    """It starts twenty days ago."""
    with Server(database, clock=Clock(offset=-20 * DAY * SECOND, outage=60 * SECOND)) as server:
        yield server


def prune(database, *options):
    return succeeds("prune", database, "--older-than", "10d", *options)


def put(calls, run, *names, execution=""):
    handles = [{"name": name} for name in names]
    calls.PutResourceHandles(run_id=run, execution_id=execution, handles=handles)


def add(calls, name, *inputs, **fields):
    snapshot = {"record": done(name), "name": name, "inputs": inputs, **fields}
    return calls.RegisterSnapshots(snapshots=[snapshot]).snapshots[0].id


def deleted(calls, name, *inputs, recoverable=False, **fields):
    made = add(calls, name, *inputs, **fields)
    return calls.DeleteSnapshot(snapshot_id=made, recoverable=recoverable).snapshot.id


def names(calls):
    return {snapshot.name for snapshot in calls.ListSnapshots().snapshots}


def test_only_handles_of_runs_that_are_long_over_go(server, calls, database):
    for run in ("ended", "resumed", "ended lately"):
        put(calls, run, "a", "b", execution=calls.start(run))
        calls.EndExecution(execution_id=run)
    for run in ("no process", "put again", "sampled", "registers"):
        put(calls, run, "a")
    server.advance(20 * DAY)
    calls.StartExecution(execution_id="again", run_id="resumed")
    calls.StartExecution(execution_id="brief", run_id="ended lately")
    calls.EndExecution(execution_id="brief")
    put(calls, "put again", "b")
    calls.ReportMemory(run_id="sampled", samples=[{"size": 1}])
    add(calls, "new", run_id="registers")

    before = rows(database)
    assert "prune 3 handles and 0 deleted snapshots\nThis is the plan" in prune(database)
    assert {**rows(database), "status": None} == {**before, "status": None}
    assert "prune 3 handles and 0 deleted snapshots\nPruned 3 handles" in prune(database, "--yes")
    left = [handle.run_id for handle in calls.ListResourceHandles().handles]
    assert sorted(left) == sorted(
        ["resumed", "ended lately", "put again"] * 2 + ["sampled", "registers"]
    )


def test_a_deleted_snapshot_goes_unless_something_needs_it(server, calls, database):
    deleted(calls, "its input", deleted(calls, "gone"))
    add(
        calls,
        "kept",
        deleted(calls, "parent", deleted(calls, "grandparent")),
        labels={"part_of": "a"},
    )
    deleted(calls, "collected", deleted(calls, "its source"), recoverable=True, volume="v")
    deleted(calls, "retired", volume="v")
    damaged = add(calls, "damaged", deleted(calls, "source of damaged"), volume="v")
    calls.InvalidateSnapshot(snapshot_id=damaged, recoverable=True)
    deleted(calls, "cycle 1", "2" * 32, id="1" * 32)
    deleted(calls, "cycle 2", "1" * 32, id="2" * 32)
    late = add(calls, "deleted lately")
    server.advance(20 * DAY)
    calls.DeleteSnapshot(snapshot_id=late)
    deleted(calls, "new")

    before = names(calls)
    output = prune(database, "--yes")
    assert before - names(calls) == {"gone", "its input", "cycle 1", "cycle 2"}
    for line in ("prune 0 handles and 4 deleted", "Pruned 0 handles and 4 deleted", "keep 4 del"):
        assert line in output
    before = names(calls)
    prune(database, "--yes", "--collected")
    assert before - names(calls) == {"collected", "its source"}


@pytest.mark.parametrize("label", ["a", "part_of"])
def test_no_row_of_a_pruned_snapshot_is_left(server, calls, database, label):
    described = {"labels": {label: "b"}, "features": {"f": {}}, "files": [{"path": "p"}]}
    made = add(calls, "read", "3" * 32, **described)
    calls.claim(calls.start("reader"), "read")
    calls.EndExecution(execution_id="reader")
    calls.DeleteSnapshot(snapshot_id=made)
    server.advance(20 * DAY)
    tables = ("snapshots", "terms", "readers", "file_lists")
    assert all(rows(database)[table] for table in tables)
    prune(database, "--yes")
    assert not any(rows(database)[table] for table in tables)


def test_what_changes_before_its_turn_is_spared(server, calls, database, monkeypatch):
    put(calls, "returns", "a")
    source = deleted(calls, "source")
    back = deleted(calls, "back", recoverable=True)
    server.advance(20 * DAY)
    revision = calls.GetSnapshot(snapshot_id=back).snapshot.revision
    changes = [
        lambda: calls.start("returns"),
        lambda: (
            calls.RecoverSnapshot(snapshot_id=back, if_revision=revision),
            add(calls, "new", source),
        ),
    ]
    lock = pruning._lock
    monkeypatch.setattr(pruning, "_lock", lambda tx: (changes and changes.pop(0)(), lock(tx)))
    with closing(Session(dialect_for(database), Clock())) as db:
        work = pruning.Pruning(db, 10 * DAY * SECOND, collected=True)
        assert work.plan() == {"handles": 1, "snapshots": 2}
        assert work.carry_out().total() == 0
    assert names(calls) == {"source", "back", "new"} and calls.ListResourceHandles().handles


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_a_copy_gives_back_what_was_collected_and_not_what_was_retired(server, database, tmp_path):
    root, copy = tmp_path / "root", tmp_path / "copy"
    with server.client() as job:
        made = [job.materialize(key, root, lambda d: Path(d, "f").touch()) for key in "ab"]
    shutil.copytree(root, copy)
    registry = server.client()
    registry.invalidate(made[1].snapshot.id)
    collection.collect(registry, collection.plan(registry, root, unused_for=timedelta()))
    server.advance(20 * DAY)
    assert "Pruned 0 handles and 1 deleted snapshot." in prune(database, "--yes", "--collected")
    importing.import_paths(registry, [copy])
    assert [s.record.graph_hash for s in registry.list_snapshots(state=FINALIZED)] == ["a"]


def test_no_write_fails_meanwhile(server, calls, database):
    for run in range(5):
        put(calls, f"run{run}", *map(str, range(900)))
    server.advance(20 * DAY)
    with ThreadPoolExecutor() as pool:
        pruned, written = pool.submit(prune, database, "--yes"), 0
        while not pruned.done():
            put(calls, "live", str(written := written + 1))  # the stub does not retry
    assert "Pruned 4,500 handles" in pruned.result()
    assert sql(database, "SELECT count(*) FROM handles") == [(written,)]


def test_what_is_no_registry_of_this_version_is_left_alone(tmp_path, postgres_url):
    old = shutil.copy(Path(__file__).parents[1] / "released/0.2.0/snapreg.db", tmp_path)
    (tmp_path / "text").write_text("some words")
    for database, cause in [
        (old, "older schema 0002"),
        (tmp_path / "missing", "unable to open"),
        (tmp_path / "text", "not a database"),
        (postgres_url, "holds no registry"),
    ]:
        assert cause in fails("prune", database, "--older-than", "1d", "--yes")
    assert not (tmp_path / "missing").exists()


@pytest.mark.parametrize(("age", "cause"), [("3m", "ambiguous"), ("90", "with a unit")])
def test_an_unclear_age_is_refused(age, cause):
    result = CliRunner().invoke(main, ["prune", "--older-than", age, "--yes"])
    assert result.exit_code == 2 and cause in result.output
