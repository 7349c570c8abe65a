"""`materialize`: whole data or an error, built once."""

import logging
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest

import snapreg
from snapreg._datasets import inspection, layout, volumes
from snapreg._storage.roots import open_root
from tests.support.processes import eventually, free_port
from tests.support.storage import write

pytestmark = pytest.mark.parametrize("database", ["sqlite"], indirect=True)
on_disk = pytest.mark.parametrize("root", ["disk"], indirect=True)


class Build:
    """Writes two files, and counts its runs."""

    runs = 0

    def __call__(self, directory):
        self.runs += 1
        for name in ("a", "deep/b"):
            with fsspec.open(f"{directory}/{name}", "w") as file:
                file.write(f"content of {name}")


def is_whole(directory):
    filesystem, path = fsspec.core.url_to_fs(directory)
    filesystem.invalidate_cache()
    return all(filesystem.read_text(f"{path}/{n}") == f"content of {n}" for n in ("a", "deep/b"))


@pytest.fixture
def build():
    return Build()


@pytest.fixture
def no_grace(monkeypatch):
    monkeypatch.setattr(inspection, "SAME_HOST_GRACE_SECONDS", 0)


def states(registry):
    return [snapshot.state for snapshot in registry.list_snapshots()][::-1]


def test_it_is_built_once_and_describes_itself(server, registry, root, build):
    path = registry.materialize("key", root, build, name="words", labels={"split": "train"})
    assert server.client(run_id="other").materialize("key", root + "/", build) == path
    assert build.runs == 1 and is_whole(path)

    (snapshot,) = registry.list_snapshots(read_by="other", name="words", labels={"split": "train"})
    files = registry.get_snapshot(snapshot.id, files=True).snapshot.files
    assert snapshot.uri == path and [(f.path, f.size) for f in files] == [("a", 12), ("deep/b", 17)]
    where, directory = open_root(root), layout.directory_of(snapshot)
    assert layout.description(where, directory).files == files
    assert [where.matches(f"{snapshot.path}/a", f.checksum) for f in files] == [True, False]
    assert layout.COMPLETE in where.children(directory)
    registry.invalidate(snapshot.id)
    assert set(where.children(directory)) == {layout.DATA, layout.DESCRIPTION, layout.RETIRED}


@on_disk
def test_any_string_is_a_safe_key(registry, root, build):
    keys = ["", "../../up", "/abs", "a/b", "a_b", "A_B", "nul\0", "\udc80", "é" * 5000, "."]
    keys.append(layout.graph_hash_of(""))
    paths = registry.materialize_many(dict.fromkeys(keys, build), root)
    assert build.runs == len(set(paths.values())) == len(keys)
    assert {Path(path).parents[1] for path in paths.values()} == {Path(root)}


@pytest.mark.parametrize("harm", ["delete", "empty", "grow", "delete all"])
def test_damaged_files_are_rebuilt(registry, root, build, no_grace, harm):
    first = registry.materialize("key", root, build)
    filesystem, path = fsspec.core.url_to_fs(first)
    if harm.startswith("delete"):
        filesystem.rm(
            os.path.dirname(path) if harm == "delete all" else f"{path}/a", recursive=True
        )
    else:
        write(f"{first}/a", b"" if harm == "empty" else bytes(99))
    second = registry.materialize("key", root, build)
    assert second != first and is_whole(second)
    new, old = registry.list_snapshots()
    assert (old.state, new.state, old.reason[:3]) == (snapreg.INVALID, snapreg.FINALIZED, "'a'")
    assert old.recoverable


@on_disk
def test_of_many_jobs_that_find_damage_one_rebuilds(server, registry, root, build, no_grace):
    os.remove(registry.materialize("key", root, build) + "/a")
    with ThreadPoolExecutor(8) as pool:
        paths = set(pool.map(lambda _: server.client().materialize("key", root, build), range(8)))
    assert (build.runs, len(paths)) == (2, 1)


@on_disk
def test_files_that_are_slow_to_appear_are_waited_for(registry, root, build, monkeypatch):
    monkeypatch.setattr(inspection, "SAME_HOST_GRACE_SECONDS", 60)
    path = registry.materialize("key", root, build)
    os.rename(path, path + ".hidden")
    threading.Timer(0.4, os.rename, [path + ".hidden", path]).start()
    assert registry.materialize("key", root, build) == path


@pytest.mark.parametrize("trouble", [PermissionError, TimeoutError])
def test_trouble_in_looking_invalidates_nothing(registry, root, build, no_grace, trouble):
    path = registry.materialize("key", root, build)

    def refuse(real):
        def call(name, *arguments, **options):
            if "/data" in str(name):
                raise trouble
            return real(name, *arguments, **options)

        return call

    # Permissions do not bind root, who runs CI, so the file system's answer is simulated.
    with pytest.MonkeyPatch.context() as patch, pytest.raises(trouble):
        if "://" in root:
            filesystem = open_root(root)._store.do(lambda filesystem: filesystem)
            patch.setattr(filesystem, "find", lambda *arguments, **options: {})
            patch.setattr(filesystem, "info", refuse(filesystem.info))
        else:
            patch.setattr(os, "open", refuse(os.open))
        registry.materialize("key", root, build)
    assert registry.materialize("key", root, build) == path


@pytest.mark.parametrize("error", [OSError(28, "No space"), snapreg.Busy("its own"), SystemExit()])
def test_a_failing_build_frees_the_key_and_raises_its_own_error(registry, root, build, error):
    def failing(directory):
        build(directory)
        raise error

    with pytest.raises(type(error)) as caught:
        registry.materialize("key", root, failing, on_unavailable="compute")
    assert caught.value is error
    (failed,) = registry.list_snapshots(state="abandoned")
    if isinstance(error, Exception):
        assert not open_root(root).exists(f"{layout.data_of(failed)}/a")
    assert is_whole(registry.materialize("key", root, build, timeout=0))


@on_disk
def test_an_async_build_is_refused_by_the_blocking_client(registry, root):
    async def never_run(directory):
        pass

    with pytest.raises(TypeError, match=r"snapreg\.aio"):
        registry.materialize("key", root, never_run)
    assert registry.lookup("key") is None


@on_disk
def test_inputs_that_change_during_the_build_stop_the_finalize(registry, root, tmp_path):
    source = tmp_path / "input"
    source.write_text("before")
    key = snapreg.make_key({"n": 1}, sources=[source])
    with pytest.raises(snapreg.InputsChanged, match="input"):
        registry.materialize(key, root, lambda directory: source.write_text("and after"))
    (snapshot,) = registry.list_snapshots(state="abandoned")
    assert dict(snapshot.ingredients) == key.ingredients


@on_disk
def test_a_writer_that_was_taken_over_uses_the_winners_files(server, registry, root, build):
    def stalled(directory):
        (mine,) = registry.list_snapshots()
        registry.abort(mine.id)
        winners.append(server.client().materialize("key", root, build))
        Path(directory, "a").write_text("late")

    winners = []
    assert registry.materialize("key", root, stalled) == winners[0]
    assert len([entry for entry in os.listdir(root) if entry.startswith("key")]) == 1


def test_volumes(registry, build, tmp_path):
    shared = tmp_path / "shared"
    registry.materialize("key", shared, build)
    (tmp_path / "link").symlink_to(shared)
    assert is_whole(registry.materialize("key", f"file://{tmp_path}/link", build))
    moved = shutil.move(shared, tmp_path / "mounted elsewhere")
    assert registry.materialize("key", moved, build).startswith(str(moved))
    assert build.runs == 1
    registry.materialize("key", tmp_path / "another disk", build)
    assert build.runs == 2 and states(registry) == [snapreg.FINALIZED] * 2


def test_jobs_that_start_together_agree_on_the_volume(database, tmp_path):
    with ThreadPoolExecutor(16) as pool:
        found = set(
            pool.map(lambda _: volumes.current(open_root(tmp_path), create=True), range(64))
        )
    assert len(found) == 1 and os.listdir(tmp_path) == [".snapreg-volume"]


@on_disk
def test_jobs_build_what_is_free_before_they_wait(server, root):
    together = threading.Barrier(4, timeout=60)  # passes only if four parts are built at once

    def get(_):
        builds = {f"part{n}": lambda directory: together.wait() for n in range(8)}
        return server.client().materialize_many(builds, root)

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(get, range(4))
    assert others == [first] * 3 and list(first) == [f"part{n}" for n in range(8)]
    assert states(server.client()) == [snapreg.FINALIZED] * 8


@on_disk
def test_a_wait_is_shown_and_bounded(server, registry, root, build, caplog):
    def slow(directory):
        snapreg.report_progress(30, total=100)
        (mine,) = registry.list_snapshots()
        eventually(lambda: registry.get_snapshot(mine.id).snapshot.writer.progress.elements)
        with pytest.raises(snapreg.Busy, match="'job'"):
            server.client().materialize("key", root, build, timeout=0.2)

    with caplog.at_level(logging.INFO):
        registry.materialize("key", root, slow, name="\x1b[2Jwords")
    assert r"building '\x1b[2Jwords'" in caplog.text
    assert "waiting for run 'job'" in caplog.text and "30 of 100" in caplog.text


@on_disk
def test_a_long_upload_is_not_taken_for_a_stall(server, registry, root, monkeypatch):
    def progress():
        return next(registry.list_snapshots()).writer.progress.elements

    def build(directory):
        Path(directory, "a").touch()
        snapreg.report_progress(30)
        eventually(progress)

    def slowly(place, *arguments):
        eventually(lambda: not progress())
        with pytest.raises(snapreg.Busy):
            server.client(stall_timeout=2).materialize("key", root, build, timeout=2.5)
        return seal(place, *arguments)

    kind = type(open_root(root))
    seal = kind.seal
    monkeypatch.setattr(kind, "seal", slowly)
    assert registry.materialize("key", root, build).snapshot.record.run_id == registry.run_id


@on_disk
def test_many_keys_make_one_line_of_progress(registry, root, build, caplog):
    for _ in range(2):
        registry.materialize_many(dict.fromkeys("abc", build), root, name="words")
    assert caplog.messages == ["snapreg: building 3 datasets named 'words'"]


@on_disk
def test_all_is_on_stable_storage_before_it_is_finalized(registry, root, build, monkeypatch):
    flushed, fsync = {}, os.fsync  # by inode: the names that a directory held then

    def noting(descriptor):
        fsync(descriptor)
        if not registry.lookup(key):
            names = os.listdir(descriptor) if os.path.isdir(descriptor) else []
            flushed[os.fstat(descriptor).st_ino] = names

    key = snapreg.make_key(lambda: 1)  # it holds code, so its reads are recorded
    monkeypatch.setattr(os, "fsync", noting)
    top = Path(registry.materialize(key, root, build)).parent
    stored = [path for path in (top, *top.rglob("*")) if path.name != layout.COMPLETE]
    assert top / layout.READS in stored
    for path in stored:
        assert path.stat().st_ino in flushed and path.name in flushed[path.parent.stat().st_ino]


@on_disk
def test_without_a_registry_it_raises_unless_told_to_compute(database, root, build, job):
    address = f"127.0.0.1:{free_port()}"
    with snapreg.Client(address, timeout=0.2) as client, pytest.raises(snapreg.Unavailable):
        client.materialize("key", root, build)
    code = """
        import os, sys, snapreg
        client = snapreg.Client(sys.argv[1], timeout=0.2)
        build = lambda directory: open(directory + "/a", "w").close()
        print(os.listdir(client.materialize("key", sys.argv[2], build, on_unavailable="compute")))
    """
    assert job(code, address, root).finish() == ["['a']"]
    assert build.runs == 0 and os.listdir(root) == [".snapreg-volume"]


@on_disk
def test_work_is_kept_when_the_registry_goes_during_the_build(server, root, build):
    registry = server.client(timeout=0.5, lease_ttl=3)
    path = registry.materialize(
        "key", root, lambda directory: (build(directory), server.stop()), on_unavailable="compute"
    )
    assert is_whole(path) and build.runs == 1
    server.start()
    (kept,) = eventually(lambda: list(server.client().list_snapshots(pinned=True)))
    assert kept.state == snapreg.ABANDONED and kept.id in path
