"""Calls on the Exchange stream, and the leases that it keeps."""

import asyncio
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

import snapreg
import snapreg.aio
from snapreg._datasets import getting
from snapreg._rpc import aio_transport
from snapreg_server.rpc.service import Service
from snapreg_server.testing import Server
from tests.faults.proxy import Proxy
from tests.support.calls import done
from tests.support.clients import Awaited
from tests.support.load import in_background, waiter
from tests.support.processes import ServerProcess, eventually
from tests.support.web import metric

both_clients = pytest.mark.parametrize("kind", [snapreg.Client, Awaited])


@pytest.fixture
def unary(monkeypatch):
    """The methods that were called without the stream."""
    names, handle = [], Service._unary

    async def noting(self, method, data, context):
        names.append(method.name)
        return await handle(self, method, data, context)

    monkeypatch.setattr(Service, "_unary", noting)
    return names


@pytest.fixture
def server(unary):
    with Server() as server:
        yield server


@both_clients
def test_one_stream_carries_calls_and_errors_and_is_reopened_after_a_restart(server, unary, kind):
    with closing(kind(server.address)) as client:
        for _ in range(2):
            snapshot = client.register(done("h"))
            with pytest.raises(snapreg.NotFound, match="no run"):
                client.get_run("none")
            assert client.get_snapshot(snapshot.id).snapshot == snapshot
            assert metric(server, "streams") == 1
            server.stop()
            server.start()
    assert not unary


@both_clients
def test_a_waiting_claim_holds_up_no_other_call(server, registry, kind):
    held = registry.claim("h")
    with closing(kind(server.address)) as client:
        waiting = in_background(client.claim, "h")
        eventually(server.running.registry.signals.waiters)
        assert client.register(done("other")) == client.lookup("other")
        assert not waiting.done()
        assert held.finalize().id == waiting.result(60).snapshot.id


@both_clients
def test_a_late_answer_goes_to_no_other_call(tmp_path, kind):
    with (
        ServerProcess(tmp_path / "snapreg.db") as server,
        closing(kind(server.address, timeout=2)) as client,
    ):
        first, second = client.register(done("first")), client.register(done("second"))
        server.process.send_signal(signal.SIGSTOP)
        with pytest.raises(snapreg.Unavailable, match="Deadline"):
            client.lookup("first")
        server.process.send_signal(signal.SIGCONT)
        assert [client.lookup("second"), client.lookup("first")] == [second, first]


def test_an_answer_that_waited_for_a_blocked_loop_is_not_late(server):
    async def main():
        async with snapreg.aio.Client(server.address, timeout=1) as client:
            snapshot = server.client().register(done("h"))
            lookup = asyncio.create_task(client.lookup("h"))
            await asyncio.sleep(0)
            time.sleep(1.2)
            assert await lookup == snapshot

    asyncio.run(main())


def test_closing_a_client_ends_a_call_whose_stream_was_just_opening(server):
    async def main():
        async with snapreg.aio.Client(server.address) as client:
            lookup = asyncio.create_task(client.lookup("h"))
            closing = asyncio.create_task(client.close())
            _, pending = await asyncio.wait([lookup, closing], timeout=10)
            assert not pending
            assert isinstance(lookup.exception(), snapreg.Misuse)

    asyncio.run(main())


def test_a_task_that_is_cancelled_as_its_time_runs_out_stays_cancelled(server, monkeypatch):
    def expire_and_cancel(exchange):
        exchange._call.cancel()
        asyncio.get_running_loop().call_soon(waiting.cancel)

    async def main():
        nonlocal waiting
        async with snapreg.aio.Client(server.address, timeout=0.2) as client:
            waiting = asyncio.create_task(client.lookup("h"))
            await asyncio.wait([waiting])

    waiting = None
    monkeypatch.setattr(aio_transport._Exchange, "_expire", expire_and_cancel)
    monkeypatch.setattr(server.running.registry, "lookup", lambda request: asyncio.sleep(60))
    asyncio.run(main())
    assert waiting.cancelled()


@pytest.mark.parametrize("grpc_first", [False, True])
def test_forks_beside_a_stream_are_quiet_and_safe(server, job, capfd, monkeypatch, grpc_first):
    code = f"""
        import os, subprocess, sys, grpc
        earlier = {grpc_first} and grpc.insecure_channel(sys.argv[1])
        import snapreg
        client = snapreg.Client(sys.argv[1])
        for _ in range(30):
            client.lookup("h")
            if not earlier:  # this forks without Python's hooks
                subprocess.run(["true"], group=os.getgid(), check=True)
            elif os.fork() == 0:
                os._exit(0)
            else:
                os.wait()
        print("forked"), input()
    """
    monkeypatch.delenv("GRPC_ENABLE_FORK_SUPPORT")
    parent = job(code, server.address)
    assert parent.hear() == "forked"
    eventually(lambda: metric(server, "streams") == 1)
    assert capfd.readouterr().err.count("skipping fork") < 5


HOLDS_THE_LOCK = """
    import asyncio, ctypes, os, sys, snapreg, snapreg.aio
    address, key = sys.argv[1:]

    def build():
        print(os.getpid()), input()
        # Between two calls a heartbeat gets one step further, and so it runs out of time.
        for seconds in [1] * 16 if key == "in turns" else [10]:
            ctypes.PyDLL(None).sleep(seconds)  # unlike CDLL, it keeps the interpreter's lock

    async def awaited():
        async with snapreg.aio.Client(address, lease_ttl=2) as client, client.claim(key) as claim:
            build()
            await claim.finalize()

    if key == "asyncio":
        asyncio.run(awaited())
    elif key != "forked" or os.fork() == 0:
        with snapreg.Client(address, lease_ttl=2) as client, client.claim(key) as claim:
            build()
            claim.finalize()
    else:
        os.wait()
"""


def test_a_build_that_holds_the_interpreters_lock_for_five_leases_keeps_its_claim(server, job):
    kinds = ("blocking", "asyncio", "forked", "in turns")
    writers = {kind: job(HOLDS_THE_LOCK, server.address, kind) for kind in kinds}
    assert all(writer.hear() for writer in writers.values())
    waits = [waiter(server.client(), key) for key in writers]
    for writer in writers.values():
        writer.say()
    assert [wait.result(60).granted for wait in waits] == [False] * len(kinds)


def test_only_a_job_with_a_claim_keeps_an_unused_stream(server, registry, job):
    code = """
        import ctypes, sys, snapreg
        client = snapreg.Client(sys.argv[1], lease_ttl=2)
        client.claim("earlier").finalize()
        print("idle"), input()
        with client.claim("h") as claim:
            print("granted")
            ctypes.PyDLL(None).sleep(4)
            claim.finalize()
    """
    writer = job(code, server.address)
    assert writer.hear() == "idle"
    presence = server.running.registry.presence
    eventually(lambda: metric(server, "streams") == 0 and not presence.watched)
    writer.say()
    assert writer.hear() == "granted"
    assert not registry.claim("h").granted


def test_a_claim_that_is_granted_beside_the_stream_finds_it_open(server, unary):
    writer, client = server.client(), server.client(lease_ttl=1)
    first, second = writer.claim("first"), writer.claim("second")
    waiters = server.running.registry.signals.waiters
    waits = {}
    for key in ("first", "second"):
        waits[key] = in_background(client.claim, key)
        eventually(lambda key=key: key in waiters())
    first.finalize()
    waits["first"].result(60)
    time.sleep(2)  # long enough for a heartbeat to close an unused stream
    assert "ClaimSnapshot" in unary and metric(server, "streams") == 2
    second.abort()
    assert waits["second"].result(60).granted


def test_a_large_claim_opens_the_stream(registry, unary):
    assert registry.claim("h", ingredients={f"{n}": "x" * 500 for n in range(500)}).granted
    assert not unary


def test_a_paused_child_is_taken_over_though_its_relay_runs(server, registry, job):
    child = int(job(HOLDS_THE_LOCK, server.address, "forked").hear())
    os.kill(child, signal.SIGSTOP)
    try:
        assert registry.claim("forked", timeout=30).granted  # its stream would count for 40 s
    finally:
        os.kill(child, signal.SIGKILL)


def test_cutting_a_connection_takes_no_claim_away(server, registry):
    with closing(Proxy()) as proxy:
        proxy.upstream = server.running.address.port
        with snapreg.Client(proxy.address) as client, client.claim("h") as claim:
            wait = waiter(registry, "h")
            proxy.cut()
            eventually(lambda: metric(server, "streams") == 1)  # the waiter's
            with pytest.raises(snapreg.Busy):
                server.client().claim("h", timeout=0)
            assert claim.finalize().id == wait.result(60).snapshot.id


def test_a_build_that_always_raises_is_run_three_times(server, registry):
    def get(client):
        try:
            with client.claim("h"):
                raise KeyError("tokens")
        except (KeyError, snapreg.BuildFailed) as error:
            return error

    with ThreadPoolExecutor(19) as pool, pytest.raises(KeyError), registry.claim("h"):
        outcomes = pool.map(get, [server.client() for _ in range(19)])
        eventually(lambda: server.running.registry.signals.waiters().get("h") == 19)
        raise KeyError("tokens")
    told = [str(error) for error in outcomes if isinstance(error, snapreg.BuildFailed)]
    assert len(told) == 17 and told[0].count("KeyError: 'tokens'") == 3
    assert len(list(registry.list_snapshots())) == 3
    assert registry.claim("h").granted


def test_failures_count_while_a_job_waits_for_another_key(server, registry, tmp_path, monkeypatch):
    def fail():
        with suppress(KeyError), claim:
            raise KeyError("tokens")

    registry.materialize("first", tmp_path, lambda directory: None)
    volume = registry.lookup("first").volume
    slow, claim = (registry.claim(key, volume=volume) for key in ("slow", "h"))
    monkeypatch.setattr(getting, "POLL_SECONDS", 600)
    builds = dict.fromkeys(["slow", "h"], lambda directory: None)
    waiting = in_background(server.client().materialize_many, builds, tmp_path)
    eventually(server.running.registry.signals.waiters)
    for _ in range(2):
        fail()
        claim = registry.claim("h", volume=volume)
    fail()
    slow.abort()
    assert isinstance(waiting.exception(60), snapreg.BuildFailed)


def test_interrupted_builds_do_not_count_as_failures(server, registry):
    with pytest.raises(KeyboardInterrupt), registry.claim("h") as claim:
        raise KeyboardInterrupt
    assert not registry.get_snapshot(claim.snapshot.id).snapshot.writer.failed


def test_a_waiter_with_a_stall_timeout_takes_over_from_a_hung_build(server, registry, monkeypatch):
    hung = registry.claim("h")
    hung.report_progress(5)
    eventually(lambda: registry.get_snapshot(hung.snapshot.id).snapshot.writer.progressed_at)
    monkeypatch.setenv("SNAPREG_STALL_TIMEOUT", "2")
    with pytest.raises(snapreg.Busy):
        server.client(stall_timeout=600).claim("h", timeout=0.1)
    assert server.client().claim("h", timeout=60).granted
    with pytest.raises(snapreg.LeaseLost, match="progress stopped for 2 s"):
        hung.finalize()
    monkeypatch.setenv("SNAPREG_STALL_TIMEOUT", "soon")
    with pytest.raises(snapreg.InvalidArgument, match="SNAPREG_STALL_TIMEOUT: must be"):
        server.client()
