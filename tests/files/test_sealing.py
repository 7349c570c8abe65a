"""A snapshot stays what it was, whatever its readers and its inputs do afterwards."""

import errno
import mmap
import os
import shutil
from pathlib import Path

import pytest

import snapreg
from snapreg.files.verification import verify
from tests.support.jobs import gc, kinds, overwrite

CACHE = "cache-0123456789abcdef.arrow"  # as `datasets` names the result of a map


def test_a_readers_files_are_not_shown_to_the_next(jobs, operator, tmp_path):
    first = jobs.get("a", tmp_path)
    given = [first]
    for _ in range(3):
        Path(given[-1], CACHE).write_bytes(bytes(10_000))
        given.append(jobs.get("a", tmp_path))
        assert os.listdir(given[-1]) == ["part"]
        assert Path(given[-1], "part").read_text() == Path(first, "part").read_text()
    assert jobs.get("a", tmp_path) == given[-1] and jobs.builds == 1

    (kept,) = gc(operator, tmp_path, max_size=40_000)
    assert kept.outcome == "kept" and kept.bytes > 30_000
    assert [os.path.exists(directory) for directory in given] == [True, False, False, True]
    assert kinds(gc(operator, tmp_path, max_size=5_000)) == ["deleted"]
    assert not Path(first).parent.exists()


def test_a_view_whose_file_was_replaced_is_not_given_again(jobs, tmp_path):
    word = jobs.read("a", tmp_path)
    Path(jobs.get("a", tmp_path), "index").touch()
    view = jobs.get("a", tmp_path)
    Path(view, "new").write_text("x" * len(word))
    os.replace(f"{view}/new", f"{view}/part")
    assert jobs.read("a", tmp_path) == word


def test_an_edit_in_place_is_refused_or_noticed(jobs, tmp_path):
    part = Path(jobs.get("a", tmp_path), "part")
    if os.geteuid():
        assert not os.access(part, os.W_OK)
        part.chmod(0o644)
    with part.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:6] = b"edited"
    assert not jobs.read("a", tmp_path).startswith("edited")


def test_a_touched_file_is_still_reused(jobs, tmp_path):
    directory = jobs.get("a", tmp_path)
    os.utime(f"{directory}/part")
    assert jobs.get("a", tmp_path) == directory


def test_reuse_reads_no_contents(jobs, tmp_path, monkeypatch):
    directory = jobs.get("a", tmp_path)
    monkeypatch.setattr("snapreg._storage.checksums.of_file", lambda name: pytest.fail("it read"))
    assert jobs.get("a", tmp_path) == directory


@pytest.mark.parametrize("kind", ["file", "directory", "hard"])
def test_a_link_to_outside_becomes_a_copy(jobs, tmp_path, kind):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "part").write_text("before")

    def build(directory):
        if kind == "directory":
            return os.symlink(outside, f"{directory}/in")
        os.mkdir(f"{directory}/in")
        return (os.link if kind == "hard" else os.symlink)(outside / "part", f"{directory}/in/part")

    directory = jobs.get("a", tmp_path / "root", build)
    assert (outside / "part").stat().st_mode & 0o200  # the user's own file is not sealed
    (outside / "part").write_text("after!")
    assert Path(directory, "in/part").read_text() == "before"


@pytest.mark.parametrize("target", ["", "/part"], ids=["directory", "file"])
def test_a_link_into_another_snapshot_keeps_it(jobs, operator, tmp_path, target):
    root = tmp_path / "root"
    first, word = jobs.get("first", root), jobs.read("first", root)
    with snapreg.Client(jobs.server.address) as reader:
        second = reader.materialize("second", root, lambda d: os.symlink(first + target, f"{d}/in"))
        assert kinds(gc(operator, root, max_size=0)) == ["spared", "spared"]
        assert list(second.snapshot.inputs) == [first.snapshot.id]
    root = root.rename(tmp_path / "moved")
    moved = jobs.get("second", root, pytest.fail)
    assert Path(moved, "in", "" if target else "part").read_text() == word
    assert kinds(gc(operator, root, max_size=0)) == ["deleted", "deleted"]


def test_what_links_to_an_invalidated_snapshot_is_built_again(jobs, operator, tmp_path):
    def link(directory):
        os.symlink(jobs.get("first", tmp_path) + "/part", f"{directory}/part")

    before = Path(jobs.get("second", tmp_path, link), "part").read_text()
    operator.invalidate(operator.lookup("first").id)
    assert Path(jobs.get("second", tmp_path, link), "part").read_text() != before


def test_a_link_within_survives_a_move_and_one_to_nowhere_is_refused(jobs, tmp_path):
    def build(directory):
        jobs.build(directory)
        os.symlink(f"{directory}/part", f"{directory}/latest")

    jobs.get("a", tmp_path / "root", build)
    moved = jobs.get("a", (tmp_path / "root").rename(tmp_path / "moved"), pytest.fail)
    assert Path(moved, "latest").read_text() == Path(moved, "part").read_text()
    for target in (tmp_path / "nowhere", tmp_path):
        with pytest.raises(snapreg.Unstorable, match="link"):
            jobs.get("b", tmp_path / "moved", lambda d, target=target: os.symlink(target, f"{d}/l"))


def test_equal_files_have_one_content_digest(jobs, tmp_path):
    def writing(text):
        return lambda directory: Path(directory, "part").write_text(text)

    made = [jobs.get(str(n), tmp_path / str(n), writing(t)) for n, t in enumerate(["x", "x", "y"])]
    first, second, third = (directory.snapshot.content_digest for directory in made)
    assert first == second != third


def test_a_mount_that_can_only_create_read_and_delete_will_do(
    jobs, operator, tmp_path, monkeypatch
):
    def unsupported(*arguments, **options):
        raise OSError(errno.ENOSYS, "Function not implemented")

    for name in ("rename", "replace", "link", "chmod", "chown", "utime"):
        monkeypatch.setattr(os, name, unsupported)
    assert jobs.read("a", tmp_path) == jobs.read("a", tmp_path)
    assert kinds(verify(operator, tmp_path, deep=True)) == ["whole"]
    operator.invalidate(operator.lookup("a").id)
    assert kinds(gc(operator, tmp_path)) == ["deleted"]


def test_an_edit_to_a_snapshot_from_an_earlier_release_is_noticed(jobs, operator, tmp_path):
    from snapreg.files.importing import import_paths

    root = shutil.copytree(Path(__file__).parents[1] / "released/0.2.0/root", tmp_path / "root")
    import_paths(operator, root)
    words = Path(jobs.get("words", root), "words.txt")
    assert jobs.builds == 0
    overwrite(words, words.read_text().upper())
    assert os.listdir(jobs.get("words", root)) == ["part"]
    assert kinds(gc(operator, root, max_size=0)) == ["deleted"] * 3
    assert os.listdir(root) == [".snapreg-volume"]


def test_a_copy_does_not_hide_an_edit_to_a_snapshot_from_an_earlier_release(jobs, tmp_path):
    from snapreg_server.testing import Server

    release = shutil.copytree(Path(__file__).parents[1] / "released/0.2.0", tmp_path / "release")
    (words,) = release.glob("root/*/data/words.txt")
    overwrite(words, words.read_text().upper())
    for file in (words, words.parents[1] / "snapshot.json"):
        os.utime(file, (2**32, 2**32))  # as `cp -r` leaves them: both new
    with Server(str(release / "snapreg.db")) as server:
        assert os.listdir(server.client().materialize("words", release / "root", jobs.build)) == [
            "part"
        ]


def test_a_view_can_be_copied_like_any_directory(jobs, tmp_path):
    word = jobs.read("a", tmp_path / "root")
    Path(jobs.get("a", tmp_path / "root"), CACHE).touch()
    shutil.copytree(jobs.get("a", tmp_path / "root"), tmp_path / "staged", symlinks=True)
    assert (tmp_path / "staged/part").read_text() == word


def test_a_generator_is_no_build(jobs, operator, tmp_path):
    def plain(directory):
        yield

    async def awaited(directory):
        yield

    for build in (plain, awaited):
        with pytest.raises(TypeError, match="generator"):
            jobs.get("a", tmp_path, build)
    assert operator.lookup("a") is None


def test_a_thread_that_outlives_the_main_one_can_build(jobs, operator, job, tmp_path):
    code = """
        import pathlib, sys, threading, snapreg

        def build(directory):
            started.set(), threading.main_thread().join()
            [pathlib.Path(directory, name).touch() for name in "abcdef"]

        registry, started = snapreg.Client(sys.argv[1]), threading.Event()
        threading.Thread(target=registry.materialize, args=["a", sys.argv[2], build]).start()
        started.wait()
    """
    job(code, jobs.server.address, tmp_path).finish()
    assert operator.lookup("a").file_count == 6


def test_a_call_that_fails_keeps_no_pins(jobs, operator, tmp_path):
    with pytest.raises(ZeroDivisionError):
        operator.materialize_many({"a": jobs.build, "b": lambda directory: 1 / 0}, tmp_path)
    assert operator.lookup("a") and not list(operator.list_snapshots(pinned=True))
