"""A million snapshots beside ten thousand."""

import os
import re
import subprocess
import sys
import urllib.request
from contextlib import ExitStack
from functools import partial
from itertools import islice
from urllib.parse import quote

import snapreg
from benchmarks.measuring import compare, duration, megabytes, resident, row, table
from benchmarks.systems import common, ours
from tests.support.processes import ServerProcess

SIZES = (10_000, 1_000_000)


def varied_snapshots(start, stop):
    """Each filter below matches at least a page, spread over the whole table."""
    for number, snapshot in enumerate(common.stored_snapshots(start, stop), start):
        snapshot.name = f"dataset{number % 50}"
        snapshot.labels["team"] = f"team{number % 20}"
        snapshot.volume = f"s3://bucket{number % 10}"
        if number % 40 == 0:
            snapshot.features["tags"].dtype = 7
        if number % 90 == 89:
            snapshot.record.finalized = False
        yield snapshot


def works(server, client, size):
    def page(**filters):
        assert len(list(islice(client.list_snapshots(page_size=100, **filters), 100))) == 100

    def write():
        with client.claim(common.new_hash()) as claim:
            claim.finalize()

    def visit(path):
        site = re.search(r"http://[\d.:]+", server.banner)[0]
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(site + path).read()

    def ls():
        command = [sys.executable, "-m", "snapreg", "ls", "--address", server.address]
        subprocess.run(command, check=True, capture_output=True)

    middle = client.lookup(common.stored_hash(size // 2))
    for number in range(0, size, size // 200):
        if client.lookup(common.stored_hash(number)):
            client.reuse(common.stored_hash(number), volume=f"s3://bucket{number % 10}")
    return {
        "Lookup": lambda: client.lookup(common.some_hash(size)),
        "Page of 100: no filter": page,
        "by run": lambda: page(run_id=common.some_run(size)),
        "by reader": partial(page, read_by=client.run_id),
        "by name": partial(page, name="dataset7"),
        "by label": partial(page, labels={"team": "team3"}),
        "by feature": partial(page, feature="tags"),
        "by volume": partial(page, volume="s3://bucket2"),
        "by state": partial(page, state="writing"),
        "by time, half-way down": partial(page, before=middle.created_at),
        "`snapreg ls`": ls,
        "Dashboard: overview": partial(visit, "/"),
        "snapshot list": partial(visit, "/snapshots"),
        "search": partial(visit, "/snapshots?q=dataset7"),
        "snapshot page": partial(visit, f"/snapshot?id={middle.id}"),
        "run list": partial(visit, "/runs"),
        "run page": partial(visit, f"/run?id={quote(middle.run_id)}"),
        "Claim + finalize": write,
    }


def cache(path):
    """Some systems drop idle pages within seconds."""
    with open(path, "rb") as file:
        while file.read(1 << 20):
            pass


def evict(path):
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(directory, wanted):
    with ExitStack() as stack:
        servers, all_works = [], []
        for size in SIZES:
            server = stack.enter_context(ServerProcess(directory / f"{size}.db"))
            client = stack.enter_context(snapreg.Client(server.address))
            ours.fill(client, varied_snapshots, size)
            servers.append(server)
            all_works.append(works(server, client, size))
        table("Size of the registry", "Work", *(f"{size:,} snapshots" for size in SIZES), "Ratio")

        def report(title, work, prepare, rounds):
            for server in servers:
                prepare(server.database)
            small, large = compare([each[work] for each in all_works], rounds)
            row(title, duration(small), duration(large), f"{large / small:.2f}x")

        for work in all_works[0]:
            report(work, work, cache, rounds=5)
        # One round, since reading soon caches the file again.
        report("From disk: lookup", "Lookup", evict, rounds=1)
        report("page by run", "by run", evict, rounds=1)
        row("Server memory", *(megabytes(resident([s.process.pid])) for s in servers), "")
        row("Database file", *(megabytes(s.database.stat().st_size) for s in servers), "")
