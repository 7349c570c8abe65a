"""The asyncio client."""

import asyncio
import inspect
import threading
from pathlib import Path

import pytest

import snapreg
import snapreg.aio
from tests.support.calls import done, record


@pytest.fixture
def run(server):
    """Runs `main(client)` to its end."""

    async def with_client(main):
        async with snapreg.aio.Client(server.address, run_id="job") as client:
            await main(client)

    return lambda main: asyncio.run(with_client(main))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("name", ["Client", "Claim", "Watch"])
def test_it_has_all_that_the_blocking_client_has(name):
    def surface(kind):
        return {
            member: inspect.signature(value).parameters if callable(value) else None
            for member, value in inspect.getmembers(kind)
            if not member.startswith("_")
        }

    ours, theirs = surface(getattr(snapreg.aio, name)), surface(getattr(snapreg, name))
    assert ours == theirs and ours


def test_records_lists_and_watch(server, run):
    async def main(registry):
        async with registry.watch(state="finalized") as watch:
            snapshot = await registry.register(record("h"))
            snapshot = await registry.finalize(snapshot.id, num_elements=2)
            assert await registry.lookup("h") == await anext(watch) == snapshot
            await asyncio.to_thread(lambda: (server.stop(), server.start()))
            later = await registry.register(done("later"))
            assert await anext(watch) == later
            asyncio.get_running_loop().call_later(0.05, watch.close)
            assert [change async for change in watch] == []
        assert [s async for s in registry.list_snapshots(page_size=1)] == [later, snapshot]
        with pytest.raises(snapreg.NotFound):
            await registry.finalize("unknown")

    run(main)


def test_closing_a_client_cancels_no_task(run):
    async def main(registry):
        async def follow():
            return [change async for change in watch]

        watch = await registry.watch(state="invalid")
        async with registry.claim("held"):
            calls = [follow(), *(registry.claim("held") for _ in range(2))]
            tasks = [*map(asyncio.ensure_future, calls)]
            await asyncio.sleep(0.1)
            await registry.close()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        assert all(isinstance(each, snapreg.Error) for each in outcomes), outcomes

    run(main)


def test_of_many_tasks_one_writes(run):
    async def main(registry):
        async def get():
            async with registry.claim("h") as claim:
                if claim.granted:
                    with pytest.raises(snapreg.Misuse):
                        await registry.claim("h")
                    await claim.finalize()
                return claim

        claims = await asyncio.gather(*(get() for _ in range(50)))
        assert sum(claim.granted for claim in claims) == 1
        assert len({claim.snapshot.id for claim in claims}) == 1

    run(main)


def test_cancelling_a_task_releases_its_claim_or_its_wait(server, run):
    async def main(registry):
        held = asyncio.Event()

        async def hold():
            async with registry.claim("h"):
                held.set()
                await asyncio.sleep(3600)

        writer = asyncio.create_task(hold())
        await held.wait()
        waiter = asyncio.create_task(hold())
        await until(server.running.registry.signals.waiters)
        for task in (writer, waiter):
            task.cancel()
        await asyncio.wait([writer, waiter])
        assert writer.cancelled() and waiter.cancelled()
        assert (await registry.claim("h", timeout=20)).granted  # well inside the lease

    run(main)


def test_materialize_takes_plain_and_async_builds(run, tmp_path):
    def plain(directory):
        Path(directory, "data").write_text("plain")

    async def awaited(directory):
        await asyncio.sleep(0)
        Path(directory, "data").write_text("awaited")

    async def main(registry):
        paths = await registry.materialize_many({"a": plain, "b": awaited}, tmp_path / "root")
        assert [Path(path, "data").read_text() for path in paths.values()] == ["plain", "awaited"]
        assert await registry.materialize("b", tmp_path / "root", plain) == paths["b"]

    run(main)


def test_a_build_that_raises_stop_iteration_fails_and_frees_the_key(run, tmp_path):
    async def main(registry):
        getting = registry.materialize("key", tmp_path, lambda directory: next(iter([])))
        with pytest.raises(RuntimeError, match="StopIteration"):
            await asyncio.wait_for(getting, 30)
        assert [s.state async for s in registry.list_snapshots()] == [snapreg.ABANDONED]

    run(main)


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_cancelling_a_build_frees_its_key_and_its_waiters_can_be_cancelled(
    server, run, tmp_path, kind
):
    started, stop = threading.Event(), threading.Event()

    def plain(directory):
        started.set(), stop.wait()

    async def awaited(directory):
        snapreg.report_progress(7)
        started.set()
        await asyncio.sleep(3600)

    async def main(registry):
        build = plain if kind == "plain" else awaited
        writer = asyncio.create_task(registry.materialize("key", tmp_path, build))
        await until(started.is_set)
        # More than asyncio's own pool has threads.
        waiters = [
            asyncio.create_task(registry.materialize("key", tmp_path, build)) for _ in range(40)
        ]
        await until(lambda: server.running.registry.signals.waiters().get("key") == 40)
        if kind == "async":
            blocking = server.client()
            await until(lambda: next(blocking.list_snapshots()).writer.progress.elements == 7)
        for task in (*waiters, writer):
            task.cancel()
        await asyncio.wait([writer, *waiters])
        assert all(task.cancelled() for task in (writer, *waiters))
        directory = await registry.materialize("key", tmp_path, lambda _: None, timeout=20)
        assert directory.snapshot.state == snapreg.FINALIZED

    try:
        run(main)
    finally:
        stop.set()


def test_an_async_build_cannot_wait_for_itself(run, tmp_path):
    async def main(registry):
        async def build(directory):
            await registry.materialize("key", tmp_path, build)

        with pytest.raises(snapreg.Misuse, match="itself"):
            await registry.materialize("key", tmp_path, build)

    run(main)


def test_cancelling_leaves_no_pin_and_no_directory(run, tmp_path):
    started, stop = threading.Event(), threading.Event()

    def slow(directory):
        Path(directory, "half").touch()
        started.set(), stop.wait()

    async def main(registry):
        task = asyncio.create_task(registry.materialize_many({"a": len, "b": slow}, tmp_path))
        await until(started.is_set)
        task.cancel()
        await asyncio.wait([task])
        stop.set()
        assert [snapshot async for snapshot in registry.list_snapshots(pinned=True)] == []
        await asyncio.wait_for(until(lambda: not list(tmp_path.glob("b-*"))), 30)

    run(main)


def test_a_client_serves_one_event_loop_after_another(server):
    client = snapreg.aio.Client(server.address)
    claim = asyncio.run(client.claim("h"))
    finalized = asyncio.run(claim.finalize())
    with asyncio.Runner() as still_open:
        assert still_open.run(client.lookup("h")) == finalized
        with pytest.raises(snapreg.Misuse, match="another event loop"):
            asyncio.run(client.lookup("h"))
    asyncio.run(client.close())
