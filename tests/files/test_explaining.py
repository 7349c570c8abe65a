"""The line in which a job says why it has to build."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import snapreg
from snapreg._common import misses
from snapreg._datasets import explaining
from snapreg_server.store import search
from tests.support import needs


@pytest.fixture
def database(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return f"sqlite:///{tmp_path}/snapreg.db"


def write(directory):
    Path(directory, "file").touch()


def test_only_a_build_with_an_earlier_namesake_is_explained(registry, reasons):
    def get(size, name="name"):
        return registry.materialize(snapreg.make_key(size), "root", write, name=name)

    get(1), get(1), get(2, ""), get(3, "")
    for plain in "ab":  # keys with no ingredients
        registry.materialize(plain, "root", write, name="plain")
    assert reasons() == []
    made = get(4)
    assert reasons() == ["The parameters changed."]
    registry.invalidate(made.snapshot.id)
    get(4)
    assert reasons() == ["Nothing changed, but the earlier snapshot was invalidated."]
    registry.invalidate(get(4).snapshot.id, "bad labels.\nSee the ticket")
    Path(get(4), "file").unlink()
    assert reasons() == ["Nothing changed, but the earlier snapshot was invalidated: bad labels."]
    get(4)
    assert reasons() == [
        "Nothing changed, but the earlier snapshot was found damaged: 'file' is missing."
    ]


@pytest.mark.parametrize("name", ["words", "é" * 128], ids=["short", "longest"])
def test_a_download_is_called_one_and_is_no_miss(registry, tmp_path, monkeypatch, caplog, name):
    for machine in "ab":
        directory = registry.materialize("key", f"memory://{tmp_path}", write, name=name)
        monkeypatch.setenv("SNAPREG_CACHE_DIR", str(tmp_path / machine))
        caplog.clear()
        assert directory.local().snapshot.name == f"copy of {name[:124]}"
        assert caplog.messages == [f"snapreg: downloading {name!r}"]


def test_the_copies_of_parts_get_one_line_and_are_parts_too(
    registry, tmp_path, monkeypatch, caplog
):
    needs.package("pyarrow")
    monkeypatch.setenv("SNAPREG_CACHE_DIR", str(tmp_path / "cache"))
    root, name = f"memory://{tmp_path}", str(tmp_path)
    rows = snapreg.rows(lambda n: {"n": n}, range(3), root, registry=registry, name=name)
    caplog.clear()
    assert [row["n"] for row in rows] == [0, 1, 2]
    assert caplog.messages == [f"snapreg: downloading {name!r}"]
    copies = registry.list_snapshots(name=f"copy of {name}", labels={"part_of": name})
    assert len(list(copies)) == 3


def test_many_keys_get_one_line(registry, reasons):
    for version in (1, 2):
        builds = {snapreg.make_key(n, version=version): write for n in range(3)}
        registry.materialize_many(builds, "root", name="name")
    assert reasons() == ["The version changed."]


def test_a_name_cannot_act_on_the_terminal(registry, reasons):
    for text in "12":
        Path("a\x1b[2J\n").write_text(text)
        registry.materialize(snapreg.make_key(Path("a\x1b[2J\n")), "root", write, name="name")
    assert reasons() == [r'The file "a\x1b[2J\n" changed.']


@pytest.mark.parametrize("trouble", ["error", "silence"])
def test_a_job_goes_on_when_it_cannot_explain(registry, reasons, monkeypatch, trouble):
    registry.materialize(snapreg.make_key(1), "root", write, name="name")
    building, page = threading.Event(), search.page
    if trouble == "error":
        monkeypatch.setattr(misses, "explain", lambda *given: 1 / 0)
    else:
        monkeypatch.setattr(explaining, "_SECONDS", 0.1)
        monkeypatch.setattr(search, "page", lambda *given: building.wait(20) and page(*given))
    made = registry.materialize(snapreg.make_key(2), "root", lambda _: building.set(), name="name")
    assert made.snapshot.finalized_at and reasons() == []


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_in_parts_gets_one_line(registry, reasons, workers):
    needs.package("pyarrow")

    def get(names, suffix=""):
        def read(path):
            return {"text": path.read_text() + suffix}

        with ThreadPoolExecutor(2) as pool:
            options = {"registry": registry, "name": "name", "executor": pool if workers else None}
            whole = snapreg.rows(read, map(Path, names), "root", **options).snapshot
        earlier = misses.previous(whole, registry.list_snapshots(name="name"))
        shown = [misses.explain(whole, earlier)] if earlier else []
        assert reasons() == shown
        return shown

    for name in "abcde":
        Path(name).write_text(name)
    assert get("bcd") == []
    Path("c").write_text("edited")
    assert get("bcd") == ['The file "c" changed.']
    for names in ("bcde", "abcde", "abce"):
        assert get(names) == ["The inputs changed."]
        Path(names[-1]).write_text(names)  # its part may have moved since it was built
        assert get(names) == [f'The file "{names[-1]}" changed.']
    (sentence,) = get("abce", "!")
    assert sentence.endswith('.suffix" changed.') and " and " not in sentence
