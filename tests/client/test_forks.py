"""A forked child has a client that works, and leaves alone all that is its parent's."""

import os

import psutil
import pytest

import snapreg
from tests.client import forks
from tests.support.processes import eventually, free_port

pytestmark = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_children_make_calls_beside_a_busy_parent(database, tls, capfd):
    forks.main(6, tls)
    assert "6 forks" in capfd.readouterr().out


def test_a_pool_of_forked_workers_builds_each_key_once(server, registry, job, tmp_path):
    code = """
        import multiprocessing, pathlib, sys, snapreg
        registry = snapreg.Client(sys.argv[1], run_id="pool")
        registry.claim("parent")

        def get(number):
            build = lambda directory: pathlib.Path(directory, "n").write_text(str(number % 4))
            directory = registry.materialize(str(number % 4), sys.argv[2], build)
            return pathlib.Path(directory, "n").read_text()

        pool = multiprocessing.get_context("fork").Pool(3)
        print("".join(pool.map(get, range(12), 1)))
        pool.close(), pool.join()
        print([s.record.graph_hash for s in registry.list_snapshots(state="writing")])
        print(list(registry.list_snapshots(pinned=True)))
    """
    assert job(code, server.address, tmp_path).finish() == ["012301230123", "['parent']", "[]"]
    assert len(list(registry.list_snapshots(state="finalized"))) == 4


def test_a_child_has_watches_asyncio_errors_and_children_of_its_own(server, job):
    code = """
        import asyncio, os, sys, snapreg, snapreg.aio
        registry = snapreg.Client(sys.argv[1])
        watch, claim = registry.watch(state="finalized"), registry.claim("parent")

        async def main():
            async with snapreg.aio.Client(sys.argv[1]) as client, client.watch() as changes:
                async with client.claim("awaited") as claim:
                    await claim.finalize()
                print((await anext(changes)).record.graph_hash)

        if os.fork() == 0:
            asyncio.run(main())
            print(next(watch).record.graph_hash)
            for call in (claim.finalize, lambda: registry.get_snapshot("ffff")):
                try:
                    call()
                except snapreg.Error as error:
                    print(type(error).__name__)
            if os.fork() == 0:
                print(registry.lookup("awaited").record.graph_hash)
            else:
                os.wait()
            claim.abort(), watch.close(), registry.close()
            sys.exit()
        os.wait()
        print(next(watch).record.graph_hash, claim.finalize().state == snapreg.FINALIZED)
    """
    lines = ["awaited", "awaited", "Misuse", "NotFound", "awaited", "awaited True"]
    assert job(code, server.address).finish() == lines


def test_a_killed_child_loses_its_claim_and_leaves_no_process(server, registry, job):
    code = """
        import os, sys, time, snapreg
        registry = snapreg.Client(sys.argv[1], lease_ttl=1)
        if os.fork() == 0:
            registry.claim("h")
            print(os.getpid()), time.sleep(600)
        input()
    """
    mark = f"forked-{os.getpid()}"
    parent = job(code, server.address, SNAPREG_TEST_MARK=mark)
    child = psutil.Process(int(parent.hear()))

    def marked():
        found = psutil.process_iter(["environ"])
        return {p.pid for p in found if (p.info["environ"] or {}).get("SNAPREG_TEST_MARK") == mark}

    assert len(marked()) == 3  # with the relay
    child.kill()
    assert registry.claim("h", timeout=30).granted
    eventually(lambda: marked() == {parent.pid})


def test_a_childs_exit_leaves_its_parents_private_copy(database, job, tmp_path):
    code = """
        import os, sys, snapreg
        client = snapreg.Client(sys.argv[1], timeout=0.2)
        build = lambda directory: open(directory + "/a", "w").close()
        directory = client.materialize("key", sys.argv[2], build, on_unavailable="compute")
        if os.fork() == 0:
            sys.exit()
        os.wait()
        print(os.listdir(directory))
    """
    assert job(code, f"127.0.0.1:{free_port()}", tmp_path).finish() == ["['a']"]
    assert not list(tmp_path.glob("unregistered-*"))


@pytest.mark.parametrize("ending", ["sys.exit()", "raise ValueError", "return"])
def test_a_child_forked_by_a_build_cannot_end_it(server, registry, job, tmp_path, ending):
    code = f"""
        import os, sys, snapreg

        def build(directory):
            open(directory + "/a", "w").close()
            if os.fork() == 0:
                {ending}
            os.wait()
            open(directory + "/b", "w").close()

        print(sorted(os.listdir(snapreg.Client(sys.argv[1]).materialize("k", sys.argv[2], build))))
    """
    assert job(code, server.address, tmp_path).finish() == ["['a', 'b']"]
    assert [(s.state, s.file_count) for s in registry.list_snapshots()] == [(snapreg.FINALIZED, 2)]
