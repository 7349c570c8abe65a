import asyncio
import os
import pickle
import shutil
from pathlib import Path

import pytest

import snapreg
import snapreg.aio
from snapreg._common import misses


def text(directory):
    return Path(directory, "text").read_text()


def write(directory, value):
    Path(directory, "text").write_text(str(value))


@snapreg.cached("snapshots")
def by_name(directory):
    write(directory, 1)


def test_a_call_is_built_once_under_the_key_that_it_announces(root, registry):
    @snapreg.cached(root, registry=registry, labels={"team": "a"})
    def power(directory, base, exponent=2):
        """A power."""
        write(directory, base**exponent)

    key = power.key(3)
    assert list(registry.list_snapshots()) == []
    first, again, other = power(3), power(exponent=2, base=3), power(3, 3)
    assert (text(first), again, text(other)) == ("9", first, "27")
    assert isinstance(first, snapreg.Directory) and power.__doc__ == "A power."
    snapshot = first.snapshot
    assert (snapshot.record.graph_hash, snapshot.name, snapshot.labels) == (
        key,
        "power",
        {"team": "a"},
    )
    assert misses.explain(other.snapshot, snapshot) == 'The argument "exponent" changed.'


def test_make_key_with_the_build_sees_what_cached_sees(registry):
    Path("list").write_text("a")

    def get(suffix, contents):
        def build(directory):
            write(directory, Path(Path("list").read_text() + ".txt").read_text() + suffix)

        Path("a.txt").write_text(contents)
        return text(registry.materialize(snapreg.make_key(build), "root", build))

    assert [get("1", "x"), get("2", "x"), get("2", "y")] == ["x1", "x2", "y2"]


@pytest.mark.parametrize("client", ["blocking", "asyncio"])
def test_an_async_function_is_awaited_once_for_all_tasks(server, registry, client):
    loops = []

    async def main():
        async with snapreg.aio.Client(server.address) as own:

            @snapreg.cached(
                "root", registry=own if client == "asyncio" else registry, ignore="loops"
            )
            async def fetch(directory, value):
                loops.append(asyncio.get_running_loop())
                await asyncio.sleep(0.05)
                write(directory, value)

            directories = await asyncio.gather(fetch("a"), fetch("a"))
            assert loops == [asyncio.get_running_loop()]
            assert [text(directory) for directory in directories] == ["a", "a"]
            assert (await own.get_snapshot(directories[0].snapshot.id)).pinned_by

    asyncio.run(main())


def test_a_function_that_returns_its_result_and_writes_nothing_is_refused(cached, registry):
    with pytest.raises(snapreg.Misuse, match="returned a list and wrote no file"):
        cached()(lambda directory: [1])()
    assert list(registry.list_snapshots(state=snapreg.FINALIZED)) == []
    assert os.listdir(cached()(lambda directory: None)()) == []
    with pytest.raises(TypeError, match="takes a root"):
        snapreg.cached(write)


def test_a_method_counts_the_attributes_that_it_reads(cached):
    class Job:
        def __init__(self, size, rate):
            self.size, self.rate = size, rate

        @cached()
        def prepare(self, directory, offset):
            write(directory, self.size + offset)

    assert Job(1, 0.1).prepare(5) == Job(1, 0.2).prepare(5)
    assert text(Job(2, 0.1).prepare(5)) == "7"


def test_it_can_be_pickled():
    assert pickle.loads(pickle.dumps(by_name)) is by_name
    wrapped = snapreg.cached("snapshots", version=2)(write)
    assert pickle.loads(pickle.dumps(wrapped)).key(1) == wrapped.key(1)


def test_a_function_may_call_itself(cached):
    @cached()
    def factorial(directory, n):
        write(directory, n * int(text(factorial(n - 1))) if n else 1)

    assert text(factorial(3)) == "6"


def test_parts_named_after_a_key_keep_its_check(registry):
    Path("a.txt").write_text("old")
    key = snapreg.make_key({}, sources="a.txt")

    def build(directory):
        write(directory, Path("a.txt").read_text())
        Path("a.txt").write_text("new")

    with pytest.raises(snapreg.InputsChanged, match=r"a\.txt"):
        registry.materialize_many({f"{key}/{n}": build for n in range(2)}, "root")
    assert list(registry.list_snapshots(state=snapreg.FINALIZED)) == []


@pytest.mark.parametrize("how", ["directory", "path inside", "source", "called", "computed"])
def test_a_stage_follows_the_data_of_the_stage_before(cached, registry, monkeypatch, how):
    def draw():  # as a download or a random sample may differ
        return os.environb[b"DRAW"].decode()

    @cached(ignore="draw")
    def first(directory):
        write(directory, draw())

    def second():
        before = first()
        backwards = before[::-1]
        if how == "directory":
            return cached()(lambda directory, up: write(directory, text(up)))(before)
        if how == "path inside":
            return cached()(lambda to, up: write(to, up.read_text()))(Path(before, "text"))
        if how == "called":
            return cached()(lambda directory: write(directory, text(first())))()
        options = {"sources": before} if how == "source" else {}
        return cached(ignore="backwards", **options)(lambda to: write(to, text(backwards[::-1])))()

    monkeypatch.setenv("DRAW", "a")
    built = second()
    assert (text(built), built.snapshot.inputs) == ("a", [first().snapshot.id])
    assert second() == built
    registry.invalidate(first().snapshot.id)
    monkeypatch.setenv("DRAW", "b")
    assert text(second()) == "b"


def test_a_snapshot_counts_by_its_data_wherever_it_lies(registry):
    here, there = (snapreg.cached(root, registry=registry)(write) for root in ("here", "there"))
    key = snapreg.make_key(here("a"))
    assert key == snapreg.make_key(there("a")) == snapreg.make_key(str(here("a")))
    assert key not in {snapreg.make_key(here("b")), snapreg.make_key(f"{here('a')}/text")}
    shutil.copytree("here", "copy")
    assert key == snapreg.make_key(here("a").replace("/here/here/", "/here/copy/"))
