"""`rebuild=True` builds again once for each run."""

import asyncio
import secrets
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import snapreg
from snapreg import aio
from snapreg._datasets import rebuilding, retirement
from snapreg.files import collection
from tests.support import needs

RANK = """
    import secrets, sys
    from pathlib import Path
    import snapreg

    @snapreg.cached(sys.argv[1], rebuild=True)
    def draw(directory):
        Path(directory, "word").write_text(secrets.token_hex(8))

    print("ready")
    input()
    print(Path(draw(), "word").read_text())
"""


@pytest.fixture
def database(tmp_path):
    return f"sqlite:///{tmp_path}/snapreg.db"


@pytest.fixture
def ask(jobs, tmp_path):
    """One rank of a run, which then ends. It gives the word that it read."""

    def ask(run, rebuild=True):
        with snapreg.Client(jobs.server.address, run_id=run) as rank:
            found = rank.materialize("key", tmp_path, jobs.build, rebuild=rebuild)
            return Path(found, "part").read_text()

    return ask


@pytest.mark.parametrize("before", [None, "another run", "run"])
def test_ranks_build_once_whether_they_come_together_or_late(jobs, ask, before):
    old = before and ask(before, rebuild=False)
    jobs.builds = 0
    with ThreadPoolExecutor(6) as pool:
        words = {*pool.map(ask, ["run"] * 6), ask("run"), ask("later", rebuild=False)}
    assert (len(words), jobs.builds) == (1, 1) and old not in words
    assert ask("next run") not in words and jobs.builds == 2


def test_each_launch_of_a_cluster_builds_once(server, registry, job, tmp_path):
    cluster = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "WORLD_SIZE": "2"}

    def launch():
        ranks = [job(RANK, tmp_path, SNAPREG_ADDRESS=server.address, **cluster) for _ in range(2)]
        assert [rank.hear() for rank in ranks] == ["ready"] * 2
        return {word for rank in ranks for word in (rank.say(), rank.finish())[1]}  # in turn

    assert len(launch() | launch()) == 2
    assert len(list(registry.list_runs())) == 1
    assert [s.state for s in registry.list_snapshots()] == [snapreg.FINALIZED, snapreg.INVALID]


def test_a_process_that_starts_later_joins_a_run_that_is_still_going(
    jobs, ask, tmp_path, monkeypatch
):
    with snapreg.Client(jobs.server.address, run_id="run") as first:
        first.materialize("key", tmp_path, jobs.build, rebuild=True)
        monkeypatch.setattr(rebuilding, "IMPORTED_AT", time.monotonic())
        ask("run")
    assert jobs.builds == 1


def test_it_counts_when_another_job_does_the_building(jobs, ask, monkeypatch):
    old, invalidate = ask("earlier", rebuild=False), retirement.invalidate
    monkeypatch.setattr(
        retirement, "invalidate", lambda *given: (invalidate(*given), ask("other", rebuild=False))
    )
    assert ask("run") == ask("run") != old and jobs.builds == 2


def test_a_failed_rebuild_leaves_the_old_data_retired(jobs, ask, operator, tmp_path):
    old = ask("earlier", rebuild=False)
    with pytest.raises(ZeroDivisionError):
        operator.materialize("key", tmp_path, lambda directory: 1 / 0, rebuild=True)
    assert ask("later", rebuild=False) != old


@pytest.mark.parametrize("fate", ["collected", "damaged"])
def test_old_data_that_was_out_of_sight_never_comes_back(jobs, ask, operator, tmp_path, fate):
    def collect():
        list(collection.collect(operator, collection.plan(operator, tmp_path, max_size=0)))

    old = ask("earlier", rebuild=False)
    (directory,) = tmp_path.glob("key-*")
    backup = shutil.copytree(directory, tmp_path / "elsewhere" / "backup")
    if fate == "collected":
        collect()
    else:
        shutil.rmtree(directory)
    assert ask("run") == ask("run") != old and jobs.builds == 2
    collect()
    shutil.copytree(backup, directory, dirs_exist_ok=True)
    assert ask("later", rebuild=False) != old


def test_many_keys_and_asyncio(jobs, operator, tmp_path):
    builds = dict.fromkeys("ab", jobs.build)

    async def main():
        async with aio.Client(jobs.server.address) as client:
            await client.materialize("a", tmp_path, jobs.build, rebuild=True)
            assert jobs.builds == 3
            await client.materialize_many(builds, tmp_path, rebuild=True)
            assert jobs.builds == 4

    operator.materialize_many(builds, tmp_path)
    asyncio.run(main())
    operator.materialize_many(builds, tmp_path, rebuild=True)
    assert jobs.builds == 6


def draw(n):
    return {"word": secrets.token_hex(8)}


@pytest.mark.parametrize("before", [0, 3, 4])  # no parts, some of them, and the whole
@pytest.mark.parametrize("how", ["plain", "stream", "executor"])
def test_every_part_is_built_again_once(server, registry, tmp_path, before, how):
    needs.package("pyarrow")

    def words(client, count=4, **options):
        return tuple(
            r["word"]
            for r in snapreg.rows(draw, range(count), tmp_path, registry=client, **options)
        )

    old = words(registry, before)
    ranks = [server.client(run_id="run") for _ in range(4)]
    with ThreadPoolExecutor(3) as pool, ThreadPoolExecutor(2) as workers:
        options = {"plain": {}, "stream": {"stream": True}, "executor": {"executor": workers}}[how]
        seen = set(pool.map(lambda rank: words(rank, rebuild=True, **options), ranks))
    (new,) = seen | {words(registry)}
    assert not {*new} & {*old}
    built = [s for s in registry.list_snapshots(name="draw (part)") if s.finalized_at]
    assert len(built) == before + 4


@pytest.mark.parametrize("caller", ["cached", "rows"])
def test_what_calls_a_rebuilt_function_is_built_again_too(server, tmp_path, caller):
    needs.package("pyarrow")

    def ask(run, rebuild):
        registry = server.client(run_id=run)

        @snapreg.cached(tmp_path, registry=registry, rebuild=rebuild)
        def table(directory):
            Path(directory, "word").write_text(secrets.token_hex(8))

        def read(n):
            return {"word": Path(table(), "word").read_text()}

        @snapreg.cached(tmp_path, registry=registry)
        def copy(directory):
            Path(directory, "word").write_text(read(0)["word"])

        if caller == "rows":
            return {row["word"] for row in snapreg.rows(read, [0, 1], tmp_path, registry=registry)}
        return {Path(copy(), "word").read_text()}

    old, new = ask("earlier", False), ask("run", True)
    assert len(new) == 1 and old != new == ask("run", True) == ask("later", False)
