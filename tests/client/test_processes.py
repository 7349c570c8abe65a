"""Jobs as real processes: racing, killed, paused, interrupted and forked."""

import signal
import time
from collections import Counter

import pytest

import snapreg
from tests.support import needs
from tests.support.processes import eventually

sqlite_only = pytest.mark.parametrize("database", ["sqlite"], indirect=True)

# Says when it has the key, then finalizes when told to.
WRITER = """
    import sys, snapreg
    with snapreg.Client(sys.argv[1], lease_ttl=2).claim("h") as claim:
        print("granted" if claim.granted else "reused")
        if claim.granted:
            input()
            try:
                claim.finalize()
                print("finalized")
            except snapreg.LeaseLost:
                print("lease lost")
"""


def waiting(server):
    return server.running.registry.signals.waiters().get("h", 0)


def test_of_64_claimants_in_four_processes_one_writes(server, job):
    code = """
        import sys, time, snapreg
        from concurrent.futures import ThreadPoolExecutor

        def get(client):
            with client.claim("h") as claim:
                if claim.granted:
                    time.sleep(0.3)
                    claim.finalize()
                return f"{claim.granted} {claim.snapshot.id}"

        clients = [snapreg.Client(sys.argv[1]) for _ in range(16)]
        print("ready"), input()
        print("\\n".join(ThreadPoolExecutor(16).map(get, clients)))
    """
    jobs = [job(code, server.address) for _ in range(4)]
    assert [each.hear() for each in jobs] == ["ready"] * 4
    for each in jobs:
        each.say()
    answers = Counter(line for each in jobs for line in each.finish())
    (snapshot,) = server.client().list_snapshots()
    assert answers == {f"True {snapshot.id}": 1, f"False {snapshot.id}": 63}


def test_when_the_writer_is_killed_exactly_one_waiter_takes_over(server, registry, job):
    writer = job(WRITER, server.address)
    assert writer.hear() == "granted"
    waiters = [job(WRITER, server.address) for _ in range(3)]
    eventually(lambda: waiting(server) == 3)
    writer.kill()
    for each in waiters:
        each.say()
    assert sorted(each.finish() for each in waiters) == [
        ["granted", "finalized"],
        ["reused"],
        ["reused"],
    ]
    second, first = registry.list_snapshots()
    assert (first.state, second.state) == (snapreg.ABANDONED, snapreg.FINALIZED)
    last_sign_of_life = registry.get_snapshot(first.id).execution.renewed_at
    assert second.created_at - last_sign_of_life >= 2_000_000  # never before the lease is out


def test_a_paused_writer_that_was_taken_over_cannot_finalize(server, registry, job):
    writer = job(WRITER, server.address)
    assert writer.hear() == "granted"
    writer.send_signal(signal.SIGSTOP)
    with registry.claim("h") as claim:
        writer.send_signal(signal.SIGCONT)
        writer.say()
        assert writer.finish() == ["lease lost"]
        assert claim.finalize().state == snapreg.FINALIZED


@sqlite_only
def test_heartbeats_keep_a_claim_past_its_lease(server, registry, job):
    writer = job(WRITER, server.address)
    assert writer.hear() == "granted"
    with pytest.raises(snapreg.Busy):
        registry.claim("h", timeout=4.5)


@sqlite_only
def test_ctrl_c_interrupts_a_wait(server, registry, job):
    code = """
        import signal, sys, snapreg
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            snapreg.Client(sys.argv[1]).claim("h")
        except KeyboardInterrupt:
            print("interrupted"), input()
    """
    with registry.claim("h"):
        waiter = job(code, server.address)
        eventually(lambda: waiting(server))
        waiter.send_signal(signal.SIGINT)
        assert waiter.hear() == "interrupted"
    assert registry.claim("h", timeout=20).granted  # the live process holds nothing


@sqlite_only
@pytest.mark.parametrize("ending", ["pass", "sys.exit(3)", "raise ValueError"])
def test_an_exit_releases_claims_at_once(server, registry, job, ending):
    job(
        f"import sys, snapreg; snapreg.Client(sys.argv[1]).claim('h'); {ending}", server.address
    ).wait()
    assert [s.reason for s in registry.list_snapshots()] == ["its process ended"]


@sqlite_only
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_use_a_client_that_was_sent_to_them(server, registry, job, method):
    code = """
        import multiprocessing, sys, snapreg
        client = snapreg.Client(sys.argv[1], run_id="pool")
        context = multiprocessing.get_context(sys.argv[2])
        handles = [snapreg.ResourceHandleProto(name="w")]
        workers = [context.Process(target=client.put_handles, args=(handles,)) for _ in range(2)]
        [worker.start() for worker in workers], [worker.join() for worker in workers]
    """
    job(code, server.address, method).finish()
    states = [execution.state for execution in registry.get_run("pool").executions]
    assert states == [snapreg.ExecutionState.EXECUTION_STATE_ENDED] * 2


@sqlite_only
@pytest.mark.skipif(not needs.FULL_SUITE, reason="idles for 85 s")
def test_a_long_idle_wait_survives_the_keepalive_settings(server, calls, capfd):
    """gRPC hangs up on the third ping that it finds too eager; the client sends one every 20 s."""
    calls.claim(calls.start("writer", lease=3600), "h")
    idle = server.client(timeout=0.5, lease_ttl=3600)
    request = snapreg.v1.registry_pb2.ClaimSnapshotRequest(
        execution_id=calls.start("waiter", lease=3600),
        claim_id="c",
        graph_hash="h",
        wait_seconds=85,
    )
    started = time.monotonic()
    answer = idle._run(idle._session.call("ClaimSnapshot", request, timeout=85.5))
    assert answer.snapshot.run_id == "writer" and time.monotonic() - started >= 84
    assert "too_many_pings" not in capfd.readouterr().err
