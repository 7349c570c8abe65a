import asyncio
import gc
import resource
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import grpc
import psutil
import pytest

import snapreg
import snapreg.aio
from snapreg._common import limits
from snapreg._rpc.statuses import translated
from snapreg.errors import InvalidArgument, Overloaded
from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1.registry_pb2_grpc import RegistryServiceStub
from snapreg_server import admission
from snapreg_server.registry import changes, runs
from snapreg_server.rpc import outbox
from snapreg_server.store import snapshots
from snapreg_server.testing import Server
from snapreg_server.web import site
from tests.support.calls import done, record, refused
from tests.support.exchange import both_transports
from tests.support.processes import ServerProcess, eventually
from tests.support.web import get, metric


@pytest.fixture
def release(monkeypatch):
    """Until it is set, every ListRuns stays in hand, as on a stalled disk."""
    event = threading.Event()
    list_runs = runs.list_runs
    monkeypatch.setattr(runs, "list_runs", lambda *given: event.wait(60) and list_runs(*given))
    return event


@pytest.fixture
def server(release):
    with Server(max_calls=3, max_waiting=2) as server:
        yield server
        release.set()


@contextmanager
def in_hand(server, calls, count, padding=0):
    request = rpc.ListRunsRequest()
    request.MergeFromString(b"\xf8\x07\x00" * (padding // 3))  # an unknown field
    stuck = [calls.stub.ListRuns.future(request) for _ in range(count)]
    eventually(lambda: metric(server, "calls_running", method="ListRuns") == count)
    yield stuck


@both_transports
def test_too_many_calls_are_refused_while_leases_and_claims_go_on(server, calls, release, caplog):
    execution = calls.start("job")
    with in_hand(server, calls, 3) as stuck, ThreadPoolExecutor() as pool:
        with refused("OVERLOADED", "3 calls in hand") as caught:
            calls.LookupByGraphHash(graph_hash="key")
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        with pytest.raises(Overloaded):
            server.client(timeout=0.3).lookup("key")
        patient = pool.submit(server.client().register, done("key"))

        assert calls.claim(execution, "other").outcome == rpc.CLAIM_OUTCOME_GRANTED
        calls.Heartbeat(execution_id=execution)
        calls.EndExecution(execution_id=execution)
        assert not patient.done()
        release.set()
        assert patient.result().record.graph_hash == "key"
        assert all(call.result().runs for call in stuck)
    assert metric(server, "calls_total", code="RESOURCE_EXHAUSTED") >= 3
    assert len([line for line in caplog.messages if line.startswith("refused")]) == 1


@both_transports
def test_too_many_bytes_are_refused_while_small_calls_go_on(server, calls, monkeypatch):
    monkeypatch.setattr(admission, "MAX_BYTES", 100_000)
    large = {"graph_hashes": ["k" * 200] * 200}
    with in_hand(server, calls, 1, padding=90_000) as (stuck,):
        with refused("OVERLOADED", "90,000 bytes"):
            calls.BatchLookupByGraphHash(**large)
        calls.LookupByGraphHash(graph_hash="key")
        stuck.cancel()
    eventually(lambda: metric(server, "calls_running") == 0)
    for _ in range(5):  # each gives its room back
        calls.BatchLookupByGraphHash(**large)


@both_transports
def test_waiting_has_a_bound_of_its_own(server, calls):
    held = calls.claim(calls.start("writer"), "key").snapshot
    watch = calls.Watch()
    next(watch)
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(calls.claim, calls.start("waiter"), "key", wait_seconds=50)
        eventually(lambda: metric(server, "waiters") == 1)
        with refused("OVERLOADED", "2 claims and watches"):
            calls.claim("waiter", "key", wait_seconds=50)
        with refused("OVERLOADED"):
            next(calls.Watch())
        calls.Heartbeat(execution_id="writer")
        calls.FinalizeSnapshot(snapshot_id=held.id, uri="/data")
        assert waiter.result().outcome == rpc.CLAIM_OUTCOME_REUSE
    watch.cancel()
    eventually(lambda: metric(server, "calls_running") == 0)


def test_pages_are_bounded_while_health_and_metrics_answer(monkeypatch):
    monkeypatch.setattr(site, "_MAX_PAGES", 0)
    with Server() as server:
        statuses = [get(server, path).status for path in ("/", "/healthz", "/metrics")]
    assert statuses == [503, 200, 200]


@both_transports
def test_a_request_too_large_for_grpc_is_not_taken_for_overload(calls):
    call = calls.channel.unary_unary("/snapreg.v1.RegistryService/RegisterSnapshots")
    with pytest.raises(grpc.RpcError) as caught:
        call(bytes(limits.REQUEST_BYTES + 1))
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert type(translated(caught.value)) is InvalidArgument


@both_transports
def test_large_answers_wait_for_room_while_small_ones_go_on(server, calls, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_BYTES", 1)
    files = [{"path": f"{n:01000}", "size": n} for n in range(2000)]
    labels = {f"label{n}": "x" * 1000 for n in range(60)}
    new = [{"record": done(f"key{n}"), "labels": labels} for n in range(9)]
    calls.RegisterSnapshots(snapshots=new)
    (many,) = calls.RegisterSnapshots(snapshots=[{"record": done("h"), "files": files}]).snapshots
    get = rpc.GetSnapshotRequest(snapshot_id=many.id, include_files=True)

    def fits():
        with suppress(grpc.RpcError):
            return calls.ListSnapshots()

    with grpc.insecure_channel(server.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        never_read = channel.unary_stream("/snapreg.v1.RegistryService/GetSnapshot")
        stuck = never_read(get.SerializeToString())
        eventually(lambda: metric(server, "calls_total", method="GetSnapshot") == 1)
        waiting = calls.stub.GetSnapshot.future(get)
        eventually(lambda: metric(server, "calls_running", method="GetSnapshot") == 1)
        with refused("OVERLOADED", "answers to send"):
            calls.ListSnapshots()
        assert calls.ListSnapshots(page_size=2).snapshots
        calls.Heartbeat(execution_id=calls.start("job"))
        assert metric(server, "calls_running", method="GetSnapshot") == 1
        stuck.cancel()
        assert list(waiting.result().snapshot.files) == [snapreg.File(**file) for file in files]
    for _ in range(3):  # each gives its room back
        eventually(fits)


def test_a_caller_that_does_not_read_holds_up_large_answers_only_briefly(
    server, calls, monkeypatch
):
    monkeypatch.setattr(outbox, "MAX_BYTES", 2**20)
    monkeypatch.setattr(outbox, "_SLOW_SECONDS", 0.1)
    files = [{"path": f"{n:01000}"} for n in range(2000)]
    (many,) = calls.RegisterSnapshots(snapshots=[{"record": done("h"), "files": files}]).snapshots
    get = rpc.GetSnapshotRequest(snapshot_id=many.id, include_files=True)
    with grpc.insecure_channel(server.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        never_read = channel.unary_stream("/snapreg.v1.RegistryService/GetSnapshot")
        stuck = [never_read(get.SerializeToString())]
        eventually(lambda: metric(server, "calls_total", method="GetSnapshot") == 1)
        assert len(calls.stub.GetSnapshot(get, timeout=10).snapshot.files) == 2000

        for _ in range(4):  # in turn, since this server admits only three calls at once
            stuck.append(never_read(get.SerializeToString()))
            eventually(lambda: metric(server, "calls_total", method="GetSnapshot") > len(stuck))
        waiting = calls.stub.GetSnapshot.future(get)
        with pytest.raises(grpc.FutureTimeoutError):  # their memory is still bounded
            waiting.result(0.5)
        stuck[0].cancel()
        assert waiting.result(60).snapshot.files


def test_callers_that_never_read_are_cut_off_once_they_are_in_the_way(server, calls, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_BYTES", 2**19)
    monkeypatch.setattr(outbox, "_SLOW_SECONDS", 0.05)
    monkeypatch.setattr(outbox, "_STUCK_SECONDS", 0.05)
    files = [{"path": f"{n:01000}"} for n in range(2000)]
    (many,) = calls.RegisterSnapshots(snapshots=[{"record": done("h"), "files": files}]).snapshots
    get = rpc.GetSnapshotRequest(snapshot_id=many.id, include_files=True)
    wrapped = rpc.ExchangeRequest(method="GetSnapshot", request=get.SerializeToString())
    options = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
    with ExitStack() as stack:
        stuck = []
        for count in range(1, 7):  # the allowance holds two of their answers
            channel = stack.enter_context(grpc.insecure_channel(server.address, options))
            stuck.append(RegistryServiceStub(channel).Exchange(iter([wrapped])))
            eventually(lambda n=count: metric(server, "calls_total", method="GetSnapshot") == n)
        assert len(calls.stub.GetSnapshot(get, timeout=10).snapshot.files) == 2000
        eventually(lambda: metric(server, "streams") <= 2)
        with pytest.raises(grpc.RpcError):
            next(stuck[0])
        assert next(stuck[-1]).response  # it was in nobody's way


def test_heartbeats_go_on_while_a_long_file_list_is_packed(server, calls, monkeypatch):
    def pack_beside_a_heartbeat(files):
        beats.append(calls.stub.Heartbeat(rpc.HeartbeatRequest(execution_id="job"), timeout=10))
        return pack(files)

    beats, pack = [], snapshots.pack_files
    monkeypatch.setattr(snapshots, "pack_files", pack_beside_a_heartbeat)
    calls.start("job")
    files = [snapreg.File(path=f"part{n}", size=n) for n in range(2500)]
    new = [{"record": record("bare")}, {"record": record("h"), "files": files[:1500]}]
    _, snapshot = calls.RegisterSnapshots(snapshots=new).snapshots
    for request_id in ("first", "first", "second"):
        final = calls.FinalizeSnapshot(snapshot_id=snapshot.id, files=files, request_id=request_id)
        assert (final.snapshot.file_count, final.snapshot.total_bytes) == (2500, sum(range(2500)))
    assert len(beats) == 4
    assert calls.GetSnapshot(snapshot_id=snapshot.id, include_files=True).snapshot.files == files
    files[-1].path = "other"
    with refused("INVALID_ARGUMENT", "a different request"):
        calls.FinalizeSnapshot(snapshot_id=snapshot.id, files=files, request_id="first")
    with refused("WRONG_STATE", "other values"):
        calls.FinalizeSnapshot(snapshot_id=snapshot.id, files=files)


def test_writes_that_were_given_up_do_not_pile_up_behind_a_hung_database(server):
    async def give_up_behind_a_hung_write():
        database = server.running.registry.database
        hung = asyncio.create_task(database.write(lambda tx: thawed.wait(60), heavy=True))
        await asyncio.sleep(0)
        kept = weakref.WeakSet()
        for urgent in (False, True) * 5:
            kept.add(mutation := lambda tx: None)
            with suppress(TimeoutError):
                await asyncio.wait_for(database.write(mutation, urgent=urgent), 0.02)
        gc.collect()
        count = len(kept)
        thawed.set()
        await hung
        return count

    thawed = threading.Event()
    assert server._run(give_up_behind_a_hung_write()) <= 1  # the last is still in a variable


def test_a_slow_watcher_is_served_no_faster_than_it_reads(server, monkeypatch):
    read = []
    after = changes.after

    def noting(*given, **named):
        step = after(*given, **named)
        read.append(len(step.response))
        return step

    monkeypatch.setattr(changes, "after", noting)
    registry = server.client()
    # Left to probe the bandwidth, the watcher's own gRPC would buffer tens of megabytes for it.
    options = [("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(server.address, options) as channel:
        path = "/snapreg.v1.RegistryService/Watch"
        watch = channel.unary_stream(path, None, rpc.WatchResponse.FromString)(b"")
        next(watch)
        labels = {f"label{n}": "x" * 1000 for n in range(60)}
        for n in range(400):
            registry.register(done(f"key{n}"), labels=labels)
        assert sum(read) < 2**20 and max(read) < 2**17

        seen = []
        while len(seen) < 400:
            seen += [snapshot.record.graph_hash for snapshot in next(watch).snapshots]
        assert seen == [f"key{n}" for n in range(400)]
        assert sum(read) > 7 * limits.PAGE_BYTES


def test_a_burst_gets_through_by_retrying(tmp_path, capfd):
    async def burst(address):
        async with snapreg.aio.Client(address, timeout=120) as client:
            return await asyncio.gather(*(client.register(done(f"key{n}")) for n in range(5000)))

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, 1024), hard))
    try:
        with ServerProcess(tmp_path / "snapreg.db", "--max-calls", 10) as server:
            if psutil.LINUX:  # it has raised its limit, so that each job can have a connection
                limit = psutil.Process(server.process.pid).rlimit(resource.RLIMIT_NOFILE)
                assert limit == (hard, hard)
            registered = asyncio.run(burst(server.address))
            with snapreg.Client(server.address) as client:
                stored = [snapshot.id for snapshot in client.list_snapshots()]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert "refused 'RegisterSnapshots'" in capfd.readouterr().err
    assert len(stored) == 5000
    assert set(stored) == {snapshot.id for snapshot in registered}
