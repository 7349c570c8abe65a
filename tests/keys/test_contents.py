"""Files are read once, and the memo that allows it never hides a change."""

import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from snapreg import Unhashable, make_key
from snapreg._keys import contents, files


@pytest.fixture
def read(monkeypatch):
    """The names of the files that were read."""
    names, original = [], contents._read

    def counted(path, *arguments):
        names.append(os.path.basename(path))
        return original(path, *arguments)

    monkeypatch.setattr(contents, "_read", counted)
    return names


def settled(name, text="abc"):
    Path(name).write_text(text)
    time.sleep(0.03)
    return Path(name)


def key_in_a_new_process(*values):
    contents._memos.clear()
    return make_key(values)


def test_a_file_is_read_once_and_again_when_it_is_touched(read):
    paths = settled("a"), settled("b")
    key = key_in_a_new_process(*paths)
    assert (key_in_a_new_process(*paths), sorted(read)) == (key, ["a", "b"])
    paths[1].touch()
    assert (key_in_a_new_process(*paths), read[2:]) == (key, ["b"])


def test_a_file_that_could_change_within_one_tick_is_not_remembered(monkeypatch):
    # A file system on which two writes get the same times.
    now = time.time_ns() // 10**9 * 10**9
    monkeypatch.setattr(contents.Signature, "of", lambda info: contents.Signature(1, 3, now, now))
    assert make_key(settled("a", "abc")) != make_key(settled("a", "abd"))


def test_a_damaged_or_unwritable_memo_changes_no_key(tmp_path, monkeypatch):
    key = make_key((settled("a"),))
    (memo,) = (tmp_path / "cache").rglob("contents/*")
    line = memo.read_bytes()
    for damaged in (line[:20] + b"0000" + line[24:], line[:30], b"\xff\x00\n" * 9):
        memo.write_bytes(damaged)
        assert key_in_a_new_process(Path("a")) == key
    monkeypatch.setenv("SNAPREG_CACHE_DIR", str(memo))
    assert key_in_a_new_process(Path("a")) == key


def test_the_memo_forgets_what_it_has_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "tick", lambda then: -1)
    paths = [Path(str(number)) for number in range(300)]
    for _ in range(12):
        for path in paths:
            path.touch()
        make_key(paths)
    (memo,) = (tmp_path / "cache").rglob("contents/*")
    assert len(memo.read_bytes().splitlines()) < 2500


def test_jobs_on_other_machines_read_nothing_that_one_has_read(cached, read, tmp_path, monkeypatch):
    size = cached()(lambda directory, path: Path(directory, "n").write_text(path.read_text()))
    first = size(settled("a"))
    monkeypatch.setenv("SNAPREG_CACHE_DIR", str(tmp_path / "another machine"))
    contents._memos.clear()
    assert (size(Path("a")), read) == (first, ["a"])


def test_jobs_that_start_together_read_a_large_file_once(read):
    os.truncate(settled("large"), 2**27)
    time.sleep(0.03)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(make_key, [Path("large")] * 4))) == 1
    assert read == ["large"]


def test_a_long_read_says_what_it_reads_and_how_to_skip_it(monkeypatch, caplog):
    monkeypatch.setattr(contents, "_REPORT_SECONDS", 0)
    with caplog.at_level(logging.INFO):
        make_key(settled("corpus"))
    assert "corpus'" in caplog.text and "ignore=" in caplog.text


def test_a_directory_counts_without_roots_caches_and_pipes(cached):
    os.makedirs("d/cats")
    settled("d/a")
    key = make_key(Path("d"))
    for name in ("__pycache__/a.pyc", ".git/index", "root/.snapreg-volume/id", "env/pyvenv.cfg"):
        Path("d", name).parent.mkdir(parents=True)
        Path("d", name).touch()
    os.mkfifo("d/pipe")
    assert make_key(Path("d")) == key
    os.mkdir("d/dogs")
    assert make_key(Path("d")) != key


def test_a_directory_counts_without_the_memo_that_lies_in_it(tmp_path):
    settled("a")
    key = make_key(tmp_path)
    key.check_inputs()
    assert make_key(tmp_path) == key


def test_more_files_than_are_read_at_once_all_count(monkeypatch):
    paths = [settled(name) for name in "abc"]
    key = make_key(paths)
    monkeypatch.setattr(files, "_AT_ONCE", 2)
    assert make_key(paths) == key
    for path in paths:
        path.write_text("other")
        assert key != (key := make_key(paths))


def test_a_directory_that_cannot_be_listed_is_refused(monkeypatch):
    os.makedirs("d/closed")
    listdir = os.listdir

    def denying(path):
        if path.endswith("closed"):
            raise PermissionError(13, "Permission denied", path)
        return listdir(path)

    monkeypatch.setattr(os, "listdir", denying)
    with pytest.raises(Unhashable, match=r"Permission denied.*closed"):
        make_key({}, sources="d")
    with pytest.raises(Unhashable, match=r"params\['corpus'\] names.*closed.*ignore="):
        make_key({"corpus": "d"})
