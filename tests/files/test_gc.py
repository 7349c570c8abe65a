import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest

import snapreg
from snapreg._datasets import deleting, layout, volumes
from snapreg._storage.roots import open_root
from snapreg.files import collection
from snapreg.files.importing import import_paths
from snapreg_server.testing import Server
from tests.support.storage import begin, contents, copy_tree, make, never, outcomes, state, write

EVERYTHING = {"max_size": 0}


@pytest.fixture
def server():
    with Server() as server:
        yield server


def gc(registry, root, **limits):
    return collection.collect(registry, collection.plan(registry, root, **limits))


def directories(root):
    return {name for name in open_root(root).children() if not name.startswith(".")}


def abandoned(server, root, key):
    with snapreg.Client(server.address) as job:
        claim, directory = begin(job, root, key)
    return claim.snapshot, directory


def test_by_default_only_what_answers_nobody_goes(server, registry, root):
    good, bad = make(server, root, "good"), make(server, root, "bad")
    registry.invalidate(bad.id)
    abandoned(server, root, "crashed")
    _, live = begin(registry, root, "live")
    with snapreg.Client(server.address) as late:
        claim, _ = begin(late, root, "twice")
        first = snapreg.SnapshotMetadataRecord(graph_hash="twice", finalized=True)
        registry.register(first, volume=good.volume)
        claim.finalize(path=layout.data_of(claim.snapshot), files={"part": 4})

    before = contents(root)
    plan = collection.plan(registry, root)
    assert contents(root) == before
    assert outcomes(collection.collect(registry, plan)) == {
        "good": "kept",
        "live": "spared",
        **dict.fromkeys(["bad", "crashed", "twice"], "deleted"),
    }
    assert directories(root) == {layout.directory_of(good), live}
    assert state(registry, bad) == snapreg.DELETED


def test_max_size_takes_the_least_recently_used(server, registry, tmp_path):
    make(server, tmp_path, "precious", labels={"Keep": ""})
    for key in "abca":
        make(server, tmp_path, key)
    found = outcomes(gc(registry, tmp_path, max_size=300))
    assert found == {"precious": "spared", "a": "kept", "b": "deleted", "c": "kept"}


def test_unused_for_counts_from_the_last_use(server, registry, tmp_path):
    make(server, tmp_path, "a")
    assert outcomes(gc(registry, tmp_path, unused_for=timedelta(hours=1))) == {"a": "kept"}
    assert outcomes(gc(registry, tmp_path, unused_for=timedelta())) == {"a": "deleted"}


def test_unused_for_goes_by_the_registrys_clock(server, registry, tmp_path):
    server.advance(-7200)
    make(server, tmp_path, "a")
    assert outcomes(gc(registry, tmp_path, unused_for=timedelta(hours=1))) == {"a": "kept"}
    server.advance(3700)
    assert outcomes(gc(registry, tmp_path, unused_for=timedelta(hours=1))) == {"a": "deleted"}


def test_use_after_the_plan_spares_a_snapshot(server, registry, tmp_path):
    make(server, tmp_path, "pinned"), make(server, tmp_path, "used")
    plan = collection.plan(registry, tmp_path, **EVERYTHING)
    registry.materialize("pinned", tmp_path, never)
    make(server, tmp_path, "used")
    before = contents(tmp_path)
    assert outcomes(collection.collect(registry, plan)) == {"pinned": "spared", "used": "spared"}
    assert contents(tmp_path) == before


def test_an_empty_registry_deletes_nothing(server, root):
    make(server, root, "a")
    abandoned(server, root, "b")
    before = contents(root)
    with Server() as empty:
        assert [f.outcome for f in gc(empty.client(), root, **EVERYTHING)] == ["left", "left"]
    assert contents(root) == before


def test_what_snapreg_did_not_write_survives(server, registry, tmp_path):
    volume = volumes.current(open_root(tmp_path), create=True)
    copy_tree("save_twice", tmp_path / "saved")
    assert import_paths(registry, tmp_path)[0].outcome == "imported"
    for name in ("notes.txt", "unregistered-0123/part", "registered/part"):
        write(tmp_path / name)
    record = snapreg.SnapshotMetadataRecord(graph_hash="r", finalized=True)
    registered = registry.register(record, volume=volume, path="registered", files={"part": 5})
    registry.invalidate(registered.id)
    before = contents(tmp_path)
    make(server, tmp_path, "ours")
    assert outcomes(gc(registry, tmp_path, **EVERYTHING)) == {
        "ours": "deleted",
        **dict.fromkeys(["saved", "registered", "unregistered-0123"], "left"),
    }
    assert contents(tmp_path) == before


def test_strays_inside_a_snapshot_survive(server, registry, root):
    finished = layout.directory_of(make(server, root, "a"))
    _, unfinished = abandoned(server, root, "b")
    strays = {f"{finished}/data/index", f"{finished}/README", f"{unfinished}/README"}
    for name in strays:
        write(f"{root}/{name}")
    assert outcomes(gc(registry, root, **EVERYTHING)) == {"a": "deleted", "b": "deleted"}
    assert outcomes(gc(registry, root)) == {"a": "left", "b": "left"}
    assert {name for name in contents(root) if not name.startswith(".")} == strays


def test_a_name_that_looks_like_a_pattern_takes_no_other_file(server, registry, root):
    def build(directory):
        open_root(directory).create("a*", b"ours")

    with snapreg.Client(server.address) as job:
        data = job.materialize("a", root, build)
    write(f"{data}/about")
    gc(registry, root, **EVERYTHING)
    assert contents(data) == {"about": b"stray"}


def test_no_link_is_followed(server, registry, tmp_path):
    root, outside = tmp_path / "root", tmp_path / "outside"
    write(outside / "inputs/part")
    with snapreg.Client(server.address) as job:
        job.materialize("links", root, lambda into: os.symlink(outside / "inputs", f"{into}/in"))
    for key, suffix in [("directory", ""), ("data", "/data")]:
        moved = root / (layout.directory_of(make(server, root, key)) + suffix)
        moved.rename(outside / key)
        moved.symlink_to(outside / key)
    before = contents(outside)
    found = gc(registry, root, **EVERYTHING)
    assert sorted(f.outcome for f in found) == ["deleted", "deleted", "left"]
    assert contents(outside) == before
    assert len(directories(root)) == 1


def test_a_recorded_location_is_not_followed(server, registry, tmp_path):
    make(server, tmp_path / "first", "a")
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    before = contents(tmp_path / "first")
    assert outcomes(gc(registry, tmp_path / "second", **EVERYTHING)) == {"a": "deleted"}
    assert contents(tmp_path / "first") == before


def test_an_interrupted_collection_is_finished_by_the_next(server, registry, tmp_path, monkeypatch):
    with snapreg.Client(server.address) as job:
        data = job.materialize("a", tmp_path, lambda into: [write(f"{into}/{n}") for n in "xy"])
    directory, unlink = Path(data).parent, os.unlink

    def until_a_file_has_gone(*arguments, **options):
        if len(os.listdir(data)) < 2:
            raise OSError("the mount has gone")
        unlink(*arguments, **options)

    monkeypatch.setattr(os, "unlink", until_a_file_has_gone)
    assert outcomes(gc(registry, tmp_path, **EVERYTHING)) == {"a": "failed"}
    monkeypatch.undo()
    assert sorted(os.listdir(directory)) == ["DELETING", "data", "snapshot.json"]  # not COMPLETE
    assert registry.lookup("a") is None
    assert outcomes(gc(registry, tmp_path)) == {"a": "deleted"}
    assert not directory.exists()


def test_a_directory_that_a_fenced_writer_made_again_is_swept(server, registry, root):
    _, directory = abandoned(server, root, "a")
    gc(registry, root)
    write(f"{root}/{directory}/data/late")
    assert outcomes(gc(registry, root)) == {"a": "deleted"}
    assert gc(registry, root) == []


def test_an_aborted_attempt_stays_while_its_writer_runs(server, registry, tmp_path):
    job = server.client()
    claim, _ = begin(job, tmp_path, "a")
    registry.abort(claim.snapshot.id)
    assert outcomes(gc(registry, tmp_path)) == {"a": "spared"}
    job.close()
    assert outcomes(gc(registry, tmp_path)) == {"a": "deleted"}


def test_a_marked_directory_that_the_registry_believes_unfinished_stays(server, registry, root):
    _, directory = abandoned(server, root, "a")
    write(f"{root}/{directory}/{layout.COMPLETE}", b"")
    (finding,) = gc(registry, root, **EVERYTHING)
    assert (finding.outcome, "snapreg import" in finding.detail) == ("spared", True)
    assert f"{directory}/data/part" in contents(root)


def test_a_directory_that_is_no_root_is_refused(registry, tmp_path):
    with pytest.raises(snapreg.NotFound, match="not a snapreg root"):
        collection.plan(registry, tmp_path)


def test_racing_jobs_never_lose_their_files(server, registry, tmp_path):
    volumes.current(open_root(tmp_path), create=True)
    swept = threading.Condition()
    names = [f"part{n}" for n in range(5)]

    def sit_out_a_collection():
        with swept:
            assert swept.wait(30) and swept.wait(30)

    def work(seed):
        rng = random.Random(seed)
        for _ in range(12):
            key = rng.choice("abcd")

            def build(directory, key=key):
                for name in names:
                    Path(directory, name).write_text(key)
                if rng.random() < 0.3:
                    sit_out_a_collection()

            with snapreg.Client(server.address) as job:
                directory = job.materialize(key, tmp_path, build)
                if rng.random() < 0.5:
                    sit_out_a_collection()
                assert [Path(directory, name).read_text() for name in names] == [key] * 5

    seen = []
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(work, seed) for seed in range(4)]
        while not all(job.done() for job in jobs):
            seen += gc(registry, tmp_path, **EVERYTHING)
            with swept:
                swept.notify_all()
    for job in jobs:
        job.result()
    assert {f.outcome for f in seen} == {"deleted", "spared"}
    assert {"being written", "pinned by a job"} <= {f.detail for f in seen}


@pytest.mark.parametrize("moment", ["before", "after"])
def test_another_registrys_job_that_starts_during_a_deletion_keeps_its_files(
    server, registry, root, monkeypatch, moment
):
    """It starts just before or just after the collection's last look for such jobs."""
    make(server, root, "a")
    look, looks, got = deleting._Collector._check_unused, [], []

    def interleaved(collector, entry):
        looks.append(entry)
        if len(looks) == 1 or moment == "after":
            look(collector, entry)
        if len(looks) == 2:
            got.append(job.materialize("a", root, lambda into: write(f"{into}/part")))
            got.append(contents(got[0]))
            if moment == "before":
                look(collector, entry)

    monkeypatch.setattr(deleting._Collector, "_check_unused", interleaved)
    with Server() as other, other.client() as job:
        import_paths(job, root)
        (finding,) = gc(registry, root, **EVERYTHING)
        assert finding.outcome == {"before": "spared", "after": "deleted"}[moment]
        assert contents(got[0]) == got[1] != {}
    assert not open_root(root).exists(f"{finding.uri.rpartition('/')[2]}/{layout.DELETING}")
