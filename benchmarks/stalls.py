"""What one job's size or slowness costs the others, and how soon a dead writer is replaced."""

import asyncio
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

import grpc
import uvloop

import snapreg
from benchmarks.measuring import duration, megabytes, row, table
from benchmarks.systems import common
from snapreg.v1 import registry_pb2 as rpc
from tests.support.calls import Calls, done
from tests.support.postgres import Postgres
from tests.support.processes import Job, ServerProcess

JOBS = 200
LEASE = 5
LABELS = {f"label{n}": "x" * 1000 for n in range(60)}


def path_of(method):
    return f"/snapreg.v1.RegistryService/{method}"


def files(count):
    return [
        snapreg.File(path=f"train/{n:08}.jpg", size=n, checksum=f"xxh3:{n:016x}")
        for n in range(count)
    ]


def fill(calls, count):
    """With snapshots of 60 kB."""
    for first in range(0, count, 50):
        new = [{"record": done(f"h{n}"), "labels": LABELS} for n in range(first, first + 50)]
        calls.RegisterSnapshots(snapshots=new)


def reuse_one_large_snapshot(address):
    calls = Calls(address)
    calls.RegisterSnapshots(snapshots=[{"record": done("large"), "files": files(100_000)}])

    async def job(name):
        request = rpc.ClaimSnapshotRequest(
            execution_id=name, claim_id=name, graph_hash="large", include_files=True
        )
        options = [*common.OWN_CONNECTION, ("grpc.max_receive_message_length", -1)]
        async with grpc.aio.insecure_channel(address, options) as channel:
            answer = await channel.unary_unary(path_of("ClaimSnapshot"))(
                request.SerializeToString()
            )
            assert len(answer) > 4_000_000

    async def everyone(names):
        await asyncio.gather(*map(job, names))

    uvloop.run(everyone([calls.start(f"reader{n}") for n in range(JOBS)]))


def register_huge_snapshots(address):
    calls, listed = Calls(address), files(500_000)
    requests = [
        rpc.RegisterSnapshotsRequest(snapshots=[{"record": done(f"huge{n}"), "files": listed}])
        for n in range(4)
    ]
    for call in [calls.stub.RegisterSnapshots.future(request) for request in requests]:
        call.result()


def watch_without_reading(address):
    fill(Calls(address), 400)
    request = rpc.WatchRequest(cursor={"revision": 0}).SerializeToString()
    options = [*common.OWN_CONNECTION, ("grpc.http2.bdp_probe", 0)]  # or the clients would buffer
    channels = [grpc.insecure_channel(address, options) for _ in range(JOBS)]
    watches = [channel.unary_stream(path_of("Watch"))(request) for channel in channels]
    for watch in watches:
        next(watch)
    time.sleep(8)


def list_large_snapshots(address):
    calls = Calls(address)
    fill(calls, 1000)
    assert calls.ListSnapshots().next_page_token


CASES = {
    f"{JOBS} jobs reuse a snapshot of 100,000 files": reuse_one_large_snapshot,
    "4 jobs each register 500,000 files": register_huge_snapshots,
    f"{JOBS} watchers never read a 24 MB backlog": watch_without_reading,
    "A page of 3 MB from 60 MB, on PostgreSQL": list_large_snapshots,
}


@contextmanager
def bystander(address):
    """Gives a list of the times that a heartbeat and a lookup took together."""
    calls, times, stop = Calls(address), [], threading.Event()

    def keep_calling():
        while not stop.wait(0.02):
            started = time.perf_counter()
            calls.Heartbeat(execution_id="bystander")
            calls.LookupByGraphHash(graph_hash="none")
            times.append(time.perf_counter() - started)

    calls.start("bystander")
    thread = threading.Thread(target=keep_calling)
    thread.start()
    try:
        yield times
    finally:
        stop.set()
        thread.join()


def peak_memory(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def takeover(address, number):
    """Seconds from the signal until a waiter is granted the key."""
    code = f"""
        import snapreg
        claim = snapreg.Client({address!r}, lease_ttl={LEASE}).claim("key{number}")
        print("granted"), input()
    """
    with Job(code) as writer, snapreg.Client(address) as waiter:
        writer.hear()
        time.sleep(LEASE / 3 + 0.1)  # just after a heartbeat, which is the worst moment
        writer.send_signal(number)
        started = time.perf_counter()
        assert waiter.claim(f"key{number}").granted
        writer.kill()
        return time.perf_counter() - started


def main(directory, wanted):
    table("One job beside another", "Case", "Slowest heartbeat and lookup", "Server's peak memory")
    with Postgres() as postgres:
        for index, (title, work) in enumerate(CASES.items()):
            on_postgres = "PostgreSQL" in title
            database = postgres.new_database() if on_postgres else directory / f"{index}.db"
            with (
                ServerProcess(database) as server,
                ProcessPoolExecutor(1, get_context("spawn")) as pool,
            ):
                with bystander(server.address) as times:
                    pool.submit(work, server.address).result()
                row(title, duration(max(times)), megabytes(peak_memory(server.process.pid)))
    table(f"Taking over from a writer with a lease of {LEASE} s", "The writer is", "After")
    with ServerProcess(directory / "leases.db") as server:
        for title, number in (("killed", signal.SIGKILL), ("paused", signal.SIGSTOP)):
            row(title, duration(takeover(server.address, int(number))))
