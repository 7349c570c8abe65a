"""A million snapshots beside ten thousand, and 5,000 parts beside fifty."""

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
from snapreg._common.parts import WHOLE_FORMAT
from tests.support.processes import ServerProcess

SIZES = (10_000, 1_000_000)
PART_COUNTS = (50, 5000)
# Made once, since making one loads the system's certificates, which takes longer than any page.
BROWSER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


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


def visit(server, path):
    site = re.search(r"http://[\d.:]+", server.banner)[0]
    BROWSER.open(site + path).read()


def works(server, client, size):
    def page(**filters):
        assert len(list(islice(client.list_snapshots(page_size=100, **filters), 100))) == 100

    def write():
        with client.claim(common.new_hash()) as claim:
            claim.finalize()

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
        "Dashboard: overview": partial(visit, server, "/"),
        "snapshot list": partial(visit, server, "/snapshots"),
        "search": partial(visit, server, "/snapshots?q=dataset7"),
        "snapshot page": partial(visit, server, f"/snapshot?id={middle.id}"),
        "run list": partial(visit, server, "/runs"),
        "run page": partial(visit, server, f"/run?id={quote(middle.run_id)}"),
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


def pages_with_parts(server, client, count):
    """One dataset is finished. Of another, half the parts are done and one is being built."""
    source = client.register(snapreg.SnapshotMetadataRecord(graph_hash="source", finalized=True))

    def labels(name, number):
        return {"part_of": name, "part": str(number), "part_plan": f"{name}/{count}"}

    def build(key, *, labels=None, **fields):
        with client.claim(key, labels=labels) as claim:
            return claim.finalize(**fields).id

    ids = [build(f"a{n}", labels=labels("a", n), inputs=[source.id]) for n in range(count)]
    whole = build("whole", inputs=ids, format=WHOLE_FORMAT)
    for number in range(count // 2):
        build(f"b{number}", labels=labels("b", number))
    client.claim("being built", labels=labels("b", count // 2))
    paths = {
        "Overview": "/",
        "Snapshot list": "/snapshots",
        "The dataset's page": f"/snapshot?id={whole}",
        "Its source's page": f"/snapshot?id={source.id}",
        "Run page": f"/run?id={quote(client.run_id)}",
    }
    return {title: partial(visit, server, path) for title, path in paths.items()}


def main(directory, wanted):
    for measure in (snapshots, parts):
        if not wanted or measure.__name__ in wanted:
            measure(directory)


def parts(directory):
    with ExitStack() as stack:
        all_pages = []
        for count in PART_COUNTS:
            server = stack.enter_context(ServerProcess(directory / f"parts{count}.db"))
            client = stack.enter_context(snapreg.Client(server.address))
            all_pages.append(pages_with_parts(server, client, count))
        table("Parts of a dataset", "Page", *(f"{n:,} parts" for n in PART_COUNTS), "Ratio")
        for title in all_pages[0]:
            few, many = compare([pages[title] for pages in all_pages], seconds=0.1)
            row(title, duration(few), duration(many), f"{many / few:.2f}x")


def snapshots(directory):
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
