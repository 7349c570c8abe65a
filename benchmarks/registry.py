"""The same calls on each system, interleaved."""

import asyncio
import random
import time
from collections import defaultdict
from contextlib import AsyncExitStack, ExitStack
from functools import partial

import uvloop

from benchmarks import chart, measuring
from benchmarks.measuring import Samples, duration, megabytes, row, table
from benchmarks.systems import common, etcd, floor, ours, trackers

ROUNDS = 7
SECONDS = 0.3
CALLERS = 64

SYSTEMS = {
    "snapreg": ours.start,
    "snapreg, asyncio": partial(ours.start, client="asyncio"),
    "snapreg, raw stub": partial(ours.start, client="stub"),
    "snapreg, TLS + token": partial(ours.start, secure=True),
    "snapreg, PostgreSQL": partial(ours.start, postgres=True),
    "snapreg, PostgreSQL, TLS + token": partial(ours.start, postgres=True, secure=True),
    "gRPC alone": floor.start,
    "etcd": etcd.start,
    "Optuna": trackers.start_optuna,
    "MLflow": trackers.start_mlflow,
}


def one_caller(method, arguments=tuple):
    def run(system):
        if not hasattr(system, method):
            return None
        latencies = []
        while sum(latencies) < SECONDS or len(latencies) < 3:
            latencies.append(measuring.timed(partial(getattr(system, method), *arguments())))
        return latencies, sum(latencies)

    return run


def many_callers(method, loop, stack):
    """Each caller has a connection of its own, as each job would."""
    callers = {}

    async def keep_calling(call, deadline, latencies):
        while (started := time.perf_counter()) < deadline:
            await call()
            latencies.append(time.perf_counter() - started)

    async def run(system):
        if system not in callers:
            opened = [await stack.enter_async_context(system.caller()) for _ in range(CALLERS)]
            callers[system] = [getattr(caller, method) for caller in opened]
            await asyncio.gather(*(call() for call in callers[system]))
        latencies, started = [], time.perf_counter()
        deadline = started + 3 * SECONDS
        await asyncio.gather(*(keep_calling(call, deadline, latencies) for call in callers[system]))
        return latencies, time.perf_counter() - started

    return lambda system: (
        loop.run_until_complete(run(system)) if hasattr(system, "caller") else None
    )


def measure(systems, work):
    results = defaultdict(Samples)
    for round_number in range(ROUNDS + 1):
        for name, system in systems.items():
            cpu = measuring.cpu_seconds(system.pids)
            if (outcome := work(system)) and round_number:  # the first round warms up
                results[name].latencies += outcome[0]
                results[name].seconds += outcome[1]
                results[name].server_cpu += measuring.cpu_seconds(system.pids) - cpu
    return results


def main(directory, wanted):
    """`wanted` names the systems to run, or is empty for all, which also redraws the chart."""

    def hashes():
        return [[common.stored_hash(n) for n in random.sample(range(common.STORED), 1000)]]

    def records():
        return [[common.record(common.new_hash()) for _ in range(500)]]

    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    callers = AsyncExitStack()
    works = {
        "One lookup": one_caller("lookup"),
        "List a run's 100": one_caller("list_run"),
        f"Lookups, {CALLERS} callers": many_callers("lookup", loop, callers),
        "Claim + finalize": one_caller("write"),
        f"Claim + finalize, {CALLERS} callers": many_callers("write", loop, callers),
        # Last, since etcd takes these as large transactions, which slow its later calls.
        "Look up 1,000": one_caller("lookup_many", hashes),
        "Register 500": one_caller("register_many", records),
    }
    speedups = {}
    with ExitStack() as stack:
        systems = {}
        for index, (name, start) in enumerate(SYSTEMS.items()):
            if not wanted or name in wanted:
                (directory / str(index)).mkdir()
                systems[name] = stack.enter_context(start(directory / str(index)))
        for title, work in works.items():
            results = measure(systems, work)
            loop.run_until_complete(callers.aclose())
            speedups[title] = report(title, results)
        table("Memory after all of the above", "System", "Resident")
        for name, system in systems.items():
            row(name, megabytes(measuring.resident(system.pids)))
    if not wanted:
        chart.draw(speedups)


def report(title, results):
    """Prints a table, and returns how many times faster snapreg is than each other system."""

    def speed(samples):
        return samples.rate if "callers" in title else 1 / samples.median

    table(title, "System", "Median", "p99", "Per second", "Server CPU", "Speed against etcd")
    for name, samples in results.items():
        ratio = f"{speed(samples) / speed(results['etcd']):.2f}x" if "etcd" in results else ""
        times = map(duration, (samples.median, samples.p99))
        row(name, *times, f"{samples.rate:,.0f}", duration(samples.cpu_per_call), ratio)
    if "snapreg" not in results:
        return {}
    return {name: speed(results["snapreg"]) / speed(other) for name, other in results.items()}
