"""Roots that are copied, moved or shared, and registries that are restored."""

import os
import shutil
import socket
import subprocess
from datetime import timedelta
from pathlib import Path

import pytest

import snapreg
from snapreg._datasets import contents
from snapreg.files import collection
from snapreg.files.importing import import_paths
from snapreg.files.verification import verify
from snapreg_server.testing import Server
from tests.support.calls import done, record
from tests.support.jobs import Jobs, gc, kinds
from tests.support.processes import eventually, server_command


@pytest.fixture
def original(tmp_path):
    return tmp_path / "original"


def copy_of(root, name="copy"):
    return shutil.copytree(root, root.with_name(name), symlinks=True)


def test_verifying_a_copy_costs_the_original_nothing(jobs, operator, original):
    jobs.get("old", original)
    copy = copy_of(original)
    words = {key: jobs.read(key, original) for key in "abc"}
    found = verify(operator, copy)
    assert kinds(gc(operator, original)) == ["kept"] * 4
    assert kinds(found) == ["left", "left", "left", "whole"]
    assert {key: jobs.read(key, original) for key in "abc"} == words


def test_collecting_a_copy_leaves_the_originals_entries_standing(jobs, operator, original):
    source = jobs.get("a", original)
    made = jobs.get("b", original, lambda into: os.symlink(f"{source}/part", f"{into}/part"))
    assert made.snapshot.inputs == [source.snapshot.id]
    copy = copy_of(original)
    assert kinds(gc(operator, copy, max_size=0)) == ["deleted", "deleted"]
    assert not list(copy.glob("*/data"))
    assert [operator.lookup(key).uri for key in "ab"] == [source, made]
    assert kinds(verify(operator, copy)) == ["left", "left"]
    jobs.get("a", copy)
    assert kinds(gc(operator, original)) == ["kept", "kept"]


@pytest.mark.parametrize("limits", [{}, {"max_size": 0}])
def test_collecting_a_copy_brings_back_nothing_that_the_original_collected(
    jobs, operator, original, limits
):
    jobs.get("a", original)
    copy = copy_of(original)
    assert kinds(gc(operator, original, max_size=0)) == ["deleted"]
    watch = operator.watch(state=snapreg.FINALIZED)
    gc(operator, copy, **limits)
    last = operator.register(done("last"))
    assert next(watch).id == last.id


def test_a_second_collection_stops_a_recovery_that_looked_before_it(jobs, operator, original):
    made = jobs.get("a", original).snapshot
    seen = operator._change_state("DeleteSnapshot", snapshot_id=made.id, recoverable=True)
    operator._change_state("DeleteSnapshot", snapshot_id=made.id, recoverable=True)
    with pytest.raises(snapreg.WrongState, match="has changed"):
        operator._change_state("RecoverSnapshot", snapshot_id=made.id, if_revision=seen.revision)


@pytest.mark.parametrize("others", [0, 50], ids=["listed at once", "asked one by one"])
def test_import_and_gc_see_other_volumes_in_a_registry_of_any_size(
    jobs, operator, original, others
):
    source, retired = jobs.get("source", original), jobs.get("retired", original)
    copy = copy_of(original)
    (copy / ".snapreg-volume/id").write_text("another")
    operator.invalidate(retired.snapshot.id)
    operator.register(done("made"), volume="elsewhere", inputs=[source.snapshot.id])
    operator.register_many([snapreg.Snapshot(record=record(str(n))) for n in range(others)])
    assert kinds(import_paths(operator, copy)) == ["imported", "left"]
    planned = collection.plan(operator, original, max_size=0).findings
    assert {f.graph_hash: f.outcome for f in planned} == {"source": "spared", "retired": "delete"}


def test_a_root_collected_by_another_path_is_no_copy(jobs, operator, original):
    made = jobs.get("a", original)
    (link := original.with_name("link")).symlink_to(original)
    assert kinds(gc(operator, link, max_size=0)) == ["deleted"]
    assert operator.get_snapshot(made.snapshot.id).snapshot.state == snapreg.DELETED


@pytest.mark.parametrize("next_to_look", ["gc", "job", "import"])
def test_collecting_a_copy_on_another_host_costs_the_original_nothing(
    jobs, operator, original, next_to_look
):
    word = jobs.read("a", original)
    copy, away = copy_of(original), original.rename(original.with_name("away"))
    assert kinds(gc(operator, copy, max_size=0)) == ["deleted"]
    away.rename(original)
    if next_to_look == "gc":
        assert kinds(gc(operator, original)) == ["recovered"]
    elif next_to_look == "import":
        assert kinds(import_paths(operator, original)) == ["imported"]
    assert jobs.read("a", original) == word
    assert operator.lookup("a").uri.startswith(str(original))


def test_a_root_and_its_copy_each_keep_what_they_hold(jobs, operator, original):
    shared = jobs.read("shared", original)
    roots = [original, copy_of(original)]
    words = [jobs.read("key", root) for root in roots * 3]
    assert jobs.builds == 1 + 2 and words == words[:2] * 3
    for root in roots:
        assert kinds(gc(operator, root)) == ["kept", "kept"]
        assert jobs.read("shared", root) == shared


def test_a_pin_from_before_a_copy_became_a_volume_still_holds(jobs, operator, original):
    jobs.get("shared", original)
    copy = copy_of(original)
    pinned = jobs.server.client().materialize("shared", copy, jobs.build)
    jobs.get("key", original), jobs.get("key", copy)
    assert kinds(gc(operator, copy, max_size=0)) == ["deleted", "spared"]
    assert Path(pinned, "part").exists()


def test_an_invalidation_holds_in_every_copy(jobs, operator, original):
    retired = jobs.read("shared", original)
    copy = copy_of(original)
    jobs.get("key", original), jobs.get("key", copy)
    operator.invalidate(operator.lookup("shared").id)
    assert retired not in {jobs.read("shared", original), jobs.read("shared", copy)}


def test_a_copy_that_lost_the_times_is_read_once(jobs, original, monkeypatch):
    word = jobs.read("a", original)
    copy = copy_of(original)
    (part,) = copy.glob("*/data/part")
    os.utime(part, (1000, 1000))
    assert jobs.read("a", copy) == word
    monkeypatch.setattr(
        "snapreg._storage.checksums.of_file", lambda name: pytest.fail("read again")
    )
    assert jobs.read("a", copy) == word


def test_a_directory_that_was_out_of_sight_comes_back(jobs, operator, original):
    directory = Path(jobs.get("a", original)).parent
    word = jobs.read("a", original)
    hidden = directory.rename(original.with_name("hidden"))
    assert kinds(verify(operator, original)) == ["damaged"]
    hidden.rename(directory)
    assert kinds(gc(operator, original)) == ["recovered"]
    assert jobs.read("a", original) == word


@pytest.mark.parametrize("seen_by", ["another key's job", "import"])
def test_lookup_follows_a_move(jobs, operator, original, seen_by):
    jobs.get("a", original)
    for place in (original.with_name("moved"), original):
        root = Path(operator.lookup("a").uri).parents[1].rename(place)
        jobs.get("b", root) if seen_by != "import" else import_paths(operator, root)
        assert Path(operator.lookup("a").uri, "part").exists()


def test_hosts_that_mount_a_root_at_two_paths_do_not_keep_moving_it(
    jobs, operator, original, monkeypatch
):
    paths, root, seen = [original, original.with_name("mounted")], original, []
    built = jobs.get("a", original)
    monkeypatch.setattr(socket, "gethostname", lambda: root.name.replace("original", host))
    host = os.uname().nodename
    for root_now in (paths[1], paths[0], paths[1], paths[0]):
        root = root.rename(root_now)
        jobs.get("a", root)
        seen.append(operator.lookup("a").uri)
    assert set(seen[1:]) == {built} and jobs.builds == 1


@pytest.mark.parametrize("then", ["import", "nothing", "gc"])
@pytest.mark.parametrize("reachable", [True, False])
def test_a_restore_does_not_revive_what_was_invalidated(tmp_path, original, then, reachable):
    database, backup = tmp_path / "first.db", tmp_path / "backup.db"
    with Server(str(database)) as server:
        jobs, operator = Jobs(server), server.client()
        jobs.get("a", original)
        subprocess.run(server_command("backup", "--database", database, backup), check=True)
        away = original.rename(original if reachable else original.with_name("away"))
        operator.invalidate(operator.lookup("a").id)
        away.rename(original)
        rebuilt = jobs.read("a", original)
    restored = tmp_path / "second.db"
    subprocess.run(server_command("restore", "--database", restored, backup), check=True)
    with Server(str(restored)) as server:
        jobs, operator = Jobs(server), server.client()
        server.advance(3600)  # deleting waits for jobs to pin again
        if then == "gc":
            assert kinds(gc(operator, original)) == ["deleted", "left"]
        if then == "nothing":
            assert jobs.read("a", original) and jobs.builds == 1
            return
        import_paths(operator, original)
        assert jobs.read("a", original) == rebuilt
        gc(operator, original)
        assert [part.read_text() for part in original.glob("*/data/part")] == [rebuilt]


def test_a_second_registry_spares_what_the_first_ones_jobs_use(jobs, original):
    with Server() as second:
        with snapreg.Client(jobs.server.address, run_id="training") as registry:
            directory = registry.materialize("a", original, jobs.build)
            import_paths(second.client(), original)
            (finding,) = gc(second.client(), original, max_size=0)
            assert Path(directory, "part").exists()
            assert finding.outcome == "spared" and "'training'" in finding.detail
        assert kinds(gc(second.client(), original, max_size=0)) == ["deleted"]


def test_a_second_registry_spares_a_job_that_starts_as_it_deletes(jobs, original, monkeypatch):
    word, given, sort = jobs.read("a", original), [], contents.sort

    def start_a_job(*arguments):
        given.append(jobs.server.client().materialize("a", original, jobs.build))
        return sort(*arguments)

    with Server() as second:
        import_paths(second.client(), original)
        monkeypatch.setattr(contents, "sort", start_a_job)
        assert kinds(gc(second.client(), original, max_size=0)) == ["spared"]
        assert second.client().lookup("a")
    assert Path(given[0], "part").read_text() == word


def test_a_job_keeps_what_a_lost_registry_imports_again(tmp_path, original, monkeypatch):
    monkeypatch.setattr("snapreg._datasets.presence._POLL_SECONDS", 0.1)
    database = tmp_path / "snapreg.db"
    with Server(str(database)) as server:
        job, operator = server.client(run_id="job", lease_ttl=600), server.client()
        directory = job.materialize("a", original, Jobs(server).build)
        server.stop()
        database.unlink()
        server.start()

        def heartbeat():
            with job.claim("other"):
                pass

        heartbeat(), heartbeat()  # in vain: the snapshot is unknown
        (execution,) = operator.get_run("job").executions
        eventually(lambda: list(original.glob(f".snapreg-volume/jobs/{execution.id}-*")))
        import_paths(operator, original)
        for detail in ("just imported", "pinned"):
            (finding,) = gc(operator, original, max_size=0)
            assert finding.outcome == "spared" and detail in finding.detail
            heartbeat()
        assert Path(directory, "part").exists()


def test_a_killed_job_of_another_registry_on_this_machine_holds_nothing_up(jobs, job, original):
    code = "import snapreg, sys; snapreg.Client(sys.argv[1]).materialize('a', sys.argv[2], len)"
    killed = job(code + "; print(); input()", jobs.server.address, original)
    killed.hear(), killed.kill(), killed.wait()
    with Server() as second:
        import_paths(second.client(), original)
        assert kinds(gc(second.client(), original, unused_for=timedelta())) == ["deleted"]


def test_a_copy_on_another_host_does_not_keep_the_originals_location(jobs, operator, original):
    home = jobs.get("a", original)
    copy, away = copy_of(original), original.rename(original.with_name("away"))
    (note,) = copy.glob(".snapreg-volume/seen-*")
    note.write_text("another host")
    jobs.get("a", copy)
    away.rename(original)
    jobs.get("a", original)
    assert operator.lookup("a").uri == home
