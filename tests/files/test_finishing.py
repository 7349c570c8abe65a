"""Among many builds, one is sealed and finalized while the next runs."""

import asyncio
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

import snapreg
import snapreg.aio
from snapreg._datasets import building, getting, recorded
from snapreg._storage import sealing
from snapreg._storage.roots import open_root
from tests.support import needs


@pytest.fixture
def database(tmp_path):
    return f"sqlite:///{tmp_path}/snapreg.db"


@pytest.fixture
def before_first_seal(monkeypatch):
    """Takes a function, to call where the first build's files are about to be checksummed."""
    describe, pending = sealing.describe, []

    def delayed(top):
        if pending:
            pending.pop()()
        return describe(top)

    monkeypatch.setattr(sealing, "describe", delayed)
    return pending.append


def writing(text):
    return lambda directory: Path(directory, "file").write_text(text)


def texts(directories):
    return [Path(directory, "file").read_text() for directory in directories.values()]


def test_the_next_build_does_not_wait_for_the_flush(registry, root, before_first_seal):
    started, overlapped = threading.Event(), []
    before_first_seal(lambda: overlapped.append(started.wait(20)))
    made = registry.materialize_many({"a": writing("a"), "b": lambda _: started.set()}, root)
    assert overlapped == [True] and all(each.snapshot.finalized_at for each in made.values())


def test_a_build_finds_the_one_before_it(registry, tmp_path, before_first_seal):
    def second(directory):
        assert registry.lookup("a")
        first = registry.materialize("a", tmp_path / "root", writing("again"))
        writing(Path(first, "file").read_text() + "b")(directory)

    before_first_seal(lambda: time.sleep(0.2))
    made = registry.materialize_many({"a": writing("a"), "b": second}, tmp_path / "root")
    assert texts(made) == ["a", "ab"]


def test_an_awaited_build_finds_the_one_before_it(server, tmp_path):
    async def main():
        async def second(directory):
            writing((await registry.lookup("a")).record.graph_hash + "b")(directory)

        async with snapreg.aio.Client(server.address) as registry:
            builds = {"a": writing("a"), "b": second}
            return await registry.materialize_many(builds, tmp_path / "root")

    assert texts(asyncio.run(main())) == ["a", "ab"]


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_the_next_build_may_overwrite_what_one_linked_to(
    registry, root, tmp_path, link, before_first_seal
):
    def linking(text):
        def build(directory):
            (tmp_path / "scratch").write_text(text)
            link(tmp_path / "scratch", f"{directory}/file")

        return build

    before_first_seal(lambda: time.sleep(0.2))
    made = registry.materialize_many({text: linking(text) for text in "ab"}, root)
    assert texts({key: each.local() for key, each in made.items()}) == ["a", "b"]


def test_a_file_that_is_left_open_is_stored_whole(registry, root):
    def build(directory):
        stack.enter_context(open(f"{directory}/file", "w")).write("all of it")  # noqa: SIM115

    with ExitStack() as stack:
        assert texts({"a": registry.materialize("a", root, build).local()}) == ["all of it"]


def test_an_error_in_the_next_build_keeps_the_first_unpinned(registry, root, before_first_seal):
    before_first_seal(lambda: time.sleep(0.2))
    with pytest.raises(ZeroDivisionError):
        registry.materialize_many({"a": writing("a"), "b": lambda _: 1 / 0}, root)
    assert registry.delete(registry.lookup("a").id).state == snapreg.DELETED


def test_an_error_in_sealing_frees_the_key_and_is_raised(registry, root):
    builds = {"a": lambda to: os.mkfifo(f"{to}/pipe"), "b": writing("b"), "c": writing("c")}
    with pytest.raises(snapreg.Unstorable, match="pipe"):
        registry.materialize_many(builds, root)
    assert not list(registry.list_snapshots(state=snapreg.WRITING))
    assert not registry.lookup("a") and registry.lookup("b")


def test_a_claim_lost_while_sealing_is_claimed_again(server, registry, root, before_first_seal):
    def take_away():
        (claim,) = server.client().list_snapshots(graph_hash="a")
        registry.abort(claim.id)

    before_first_seal(take_away)
    made = registry.materialize_many({"a": writing("a"), "b": writing("b")}, root)
    assert texts({key: each.local() for key, each in made.items()}) == ["a", "b"]
    attempts = registry.list_snapshots(graph_hash="a")
    assert [each.state for each in attempts] == [snapreg.FINALIZED, snapreg.ABANDONED]


def test_ctrl_c_does_not_wait_for_the_flush(registry, tmp_path, before_first_seal):
    def interrupted(directory):
        raise KeyboardInterrupt

    go_on = threading.Event()
    before_first_seal(lambda: go_on.wait(20))
    with pytest.raises(KeyboardInterrupt):
        registry.materialize_many({"a": writing("a"), "b": interrupted}, tmp_path / "root")
    assert [each.state for each in registry.list_snapshots()] == [snapreg.ABANDONED] * 2
    go_on.set()


def test_ctrl_c_leaves_nothing_pinned(registry, root):
    def interrupted(directory):
        assert registry.lookup("a")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        registry.materialize_many({"a": writing("a"), "b": interrupted}, root)
    assert list(registry.list_snapshots(pinned=True)) == []


def test_an_exit_in_the_next_build_keeps_the_first(
    registry, tmp_path, before_first_seal, monkeypatch
):
    monkeypatch.setattr(getting, "BRIEF_SECONDS", 20)
    before_first_seal(lambda: time.sleep(0.2))
    with pytest.raises(SystemExit):
        registry.materialize_many({"a": writing("a"), "b": sys.exit}, tmp_path / "root")
    assert registry.lookup("a")


def test_an_upload_is_no_input_of_the_next_part(
    registry, s3_bucket, before_first_seal, monkeypatch
):
    needs.package("pyarrow")

    def slow(number):
        time.sleep(number / 2)
        return {"number": number}

    # A file as new as the build itself would pass for a temporary one.
    monkeypatch.setattr(building, "has_links", lambda top: time.sleep(0.05))
    before_first_seal(lambda: time.sleep(0.2))
    root = f"{s3_bucket}/overlap"
    rows = snapreg.rows(slow, range(2), root, registry=registry)
    parts = [registry.get_snapshot(each).snapshot for each in rows.snapshot.inputs]
    assert [recorded.read(open_root(root), part) for part in parts] == [[], []]


def test_an_upload_is_no_input_of_another_threads_build(registry, s3_bucket, before_first_seal):
    started, uploaded = threading.Event(), threading.Event()

    @snapreg.cached(f"{s3_bucket}/threads", registry=registry, ignore=["started", "uploaded"])
    def slow(directory):
        started.set()
        uploaded.wait(20)

    def start_the_other():
        time.sleep(0.05)
        others.append(pool.submit(slow))
        started.wait(20)

    others = []
    before_first_seal(start_the_other)
    with ThreadPoolExecutor() as pool:
        registry.materialize("a", f"{s3_bucket}/threads", writing("a"))
        uploaded.set()
    assert recorded.read(open_root(f"{s3_bucket}/threads"), others[0].result().snapshot) == []
