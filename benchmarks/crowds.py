"""Many jobs at once: waiters on one key, and live executions under load."""

import asyncio
import multiprocessing
import random
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import grpc
import uvloop

import snapreg
import snapreg.aio
from benchmarks.measuring import duration, megabytes, resident, row, table
from benchmarks.systems import common
from snapreg.v1 import registry_pb2 as rpc
from snapreg.v1.registry_pb2_grpc import RegistryServiceStub
from tests.support.processes import ServerProcess

EXECUTIONS = 5000
LEASE = 30
LOAD_SECONDS = 60


async def wake(address, count, rounds):
    """The median time from starting a finalize until the last waiter has its snapshot."""
    writer, *waiters = (snapreg.aio.Client(address) for _ in range(count + 1))
    times = []
    for _ in range(rounds):
        key, waiting = common.new_hash(), asyncio.Semaphore(0)
        async with writer.claim(key) as claim:
            waits = [
                asyncio.ensure_future(each.claim(key, on_wait=lambda _, w=waiting: w.release()))
                for each in waiters
            ]
            for _ in waiters:
                await waiting.acquire()
            await asyncio.sleep(0.1 + count / 1000)
            started = time.perf_counter()
            await claim.finalize()
            assert not any(answer.granted for answer in await asyncio.gather(*waits))
            times.append(time.perf_counter() - started)
    await asyncio.gather(*(each.close() for each in [writer, *waiters]))
    return statistics.median(times)


def hold_leases(address):
    """Each execution has a connection, a stream and a claim. Gives lost claims and latencies."""
    latencies, lost = [], []

    async def job(number):
        await asyncio.sleep(random.uniform(0, LEASE / 3))
        own = [("grpc.use_local_subchannel_pool", 1)]
        async with grpc.aio.insecure_channel(address, own) as channel:
            name = f"held{number}"
            stream = RegistryServiceStub(channel).Exchange(metadata=[("snapreg-process", name)])

            async def call(method, **fields):
                request = getattr(rpc, f"{method}Request")(execution_id=name, **fields)
                wrapped = rpc.ExchangeRequest(method=method, request=request.SerializeToString())
                await stream.write(wrapped)
                answer = await stream.read()
                assert not answer.reason, answer
                return getattr(rpc, f"{method}Response").FromString(answer.response)

            await call("StartExecution", run_id=name)
            await call("ClaimSnapshot", claim_id=name, graph_hash=name)
            for beat in range(LOAD_SECONDS * 3 // LEASE + 1):
                await asyncio.sleep(LEASE / 3)
                held = [{"claim_id": name, "progress": {"elements": beat}}]
                started = time.perf_counter()
                lost.extend((await call("Heartbeat", held=held)).lost_claim_ids)
                latencies.append(time.perf_counter() - started)

    async def everyone():
        await asyncio.gather(*map(job, range(EXECUTIONS)))

    uvloop.run(everyone())
    return lost, latencies


async def load(address):
    """64 callers write, read and try to take the held keys, as fast as they can."""
    deadline = time.monotonic() + LOAD_SECONDS

    async def caller():
        calls = 0
        async with snapreg.aio.Client(address) as client:
            while time.monotonic() < deadline:
                async with client.claim(key := common.new_hash()) as claim:
                    await claim.finalize()
                await client.lookup(key)
                try:
                    await client.claim(f"held{random.randrange(EXECUTIONS)}", timeout=0)
                except snapreg.Busy:
                    calls += 4
        return calls

    return sum(await asyncio.gather(*(caller() for _ in range(64)))) / LOAD_SECONDS


def main(directory, wanted):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    table("Many jobs", "Case", "Result")
    with ServerProcess(directory / "waiters.db") as server:
        for count, rounds in ((1, 21), (1000, 5)):
            seconds = uvloop.run(wake(server.address, count, rounds))
            row(f"Finalize to the last answer, {count:,} waiting", duration(seconds))
    if wanted == ["waiters"]:
        return
    with ServerProcess(directory / "snapreg.db") as server:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            holders = pool.submit(hold_leases, server.address)
            time.sleep(LEASE / 3 + 5)
            rate = uvloop.run(load(server.address))
            memory = resident([server.process.pid])
            lost, latencies = holders.result()
        row(
            f"{EXECUTIONS:,} live executions beside {rate:,.0f} calls/s", f"{len(lost)} claims lost"
        )
        row("Their heartbeats: median", duration(statistics.median(latencies)))
        row("Their heartbeats: slowest", duration(max(latencies)))
        row("Server memory, with a connection and a stream for each", megabytes(memory))
