"""Everything else that people wait for, each at a tenth of its size and in full."""

import logging
import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

import snapreg
from benchmarks.measuring import compare, duration, row, table, timed
from benchmarks.systems import common, ours
from tests.support.processes import ServerProcess
from tests.support.s3 import moto_bucket


def python(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def start_up(registry):
    registry.register(common.record("h"))
    lookup = Path(sys.executable).with_name("snapreg"), "lookup", "h", "--address", registry.address
    commands = {
        '`python -c "import grpc"`': ("-c", "import grpc"),
        '`python -c "import snapreg"`': ("-c", "import snapreg"),
        "`snapreg lookup`": lookup,
    }
    times = compare([partial(python, *command) for command in commands.values()], rounds=7)
    table("Start-up", "Command", "Time", "Ratio")
    for title, seconds in zip(commands, times, strict=True):
        row(title, duration(seconds), f"{seconds / times[0]:.2f}x")


def write_files(count, directory):
    for number in range(count):
        Path(directory, str(number)).write_bytes(b"0123456789")


def hashing(directory, registry, tenths):
    import tensorflow as tf

    import snapreg.tf

    write_files(10_000 * tenths, directory)
    files = tf.data.TFRecordDataset([str(path) for path in directory.iterdir()])
    yield "Hash a pipeline of 100,000 input files", timed(lambda: snapreg.tf.graph_hash(files))
    constant = tf.data.Dataset.from_tensor_slices(tf.random.normal([25_000 * tenths, 1000]))
    yield "Hash a 1 GB constant", timed(lambda: snapreg.tf.graph_hash(constant))
    parts = [tf.data.Dataset.range(n, n + 10) for n in range(100 * tenths)]
    snapshot = partial(snapreg.tf.snapshot, parts, directory / "root", registry=registry)
    yield "Write a TensorFlow dataset of 1,000 parts", timed(snapshot)
    yield "Reuse it", timed(snapshot)


def many_files(directory, registry, tenths):
    get = partial(registry.materialize, "key", directory, partial(write_files, 5000 * tenths))
    yield "Materialize 50,000 files", timed(get)
    yield "Reuse them", timed(get)


def upkeep(directory, registry, tenths):
    def command(*arguments):
        return timed(lambda: python("-m", "snapreg", *arguments, "--address", address))

    builds = dict.fromkeys(map(str, range(1000 * tenths)), partial(write_files, 2))
    with snapreg.Client(registry.address) as writer:
        get = partial(writer.materialize_many, builds, directory / "root")
        yield "`materialize_many`, 10,000 keys", timed(get)
    with ServerProcess(directory / "empty.db") as server:
        address = server.address
        yield "`snapreg import` of them", command("import", directory / "root")
        yield "`snapreg verify`", command("verify", directory / "root")
        yield "`snapreg verify --deep`", command("verify", directory / "root", "--deep")
        collect = ("gc", directory / "root", "--max-size", "0B")
        yield "`snapreg gc`, the plan", command(*collect)
        yield "`snapreg gc --yes`", command(*collect, "--yes")


def watching(directory, registry, tenths):
    with registry.watch() as watch:
        ours.fill(registry, common.stored_snapshots, 10_000 * tenths)
        yield "Watch 100,000 changes", timed(lambda: list(islice(watch, 10_000 * tenths)))
    yield "List 100,000 snapshots", timed(lambda: list(registry.list_snapshots()))


TRANSFER = """
import os, pathlib, re, sys, snapreg

def build(directory):
    with open(f"{directory}/data", "wb") as file:
        for _ in range(int(sys.argv[3])):
            file.write(os.urandom(10**6))

directory = snapreg.Client(sys.argv[1]).materialize(sys.argv[3], sys.argv[2], build)
if sys.argv[4] == "Download":
    directory.local()
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def transfers(directory, registry):
    def peak(work, megabytes):
        job = [sys.executable, "-c", TRANSFER, registry.address, root, str(megabytes), work]
        variables = {**os.environ, "SNAPREG_CACHE_DIR": str(directory)}
        return f"{int(subprocess.check_output(job, env=variables)) * 1024 / 1e6:.0f} MB"

    table("A job's peak memory with one file on S3", "Work", "100 MB", "1 GB")
    with moto_bucket() as root:
        for work in ("Upload", "Download"):
            row(work, peak(work, 100), peak(work, 1000))


@contextmanager
def fresh(directory):
    (directory / "files").mkdir(parents=True)
    with (
        ServerProcess(directory / "snapreg.db") as server,
        snapreg.Client(server.address) as client,
    ):
        yield directory / "files", client


def main(directory, wanted):
    logging.getLogger("snapreg.progress").setLevel(logging.WARNING)
    with fresh(directory / "start") as (_, registry):
        start_up(registry)
    if "transfers" in wanted or not wanted:
        with fresh(directory / "transfers") as place:
            transfers(*place)
    table("Tools", "Work", "A tenth of it", "All of it")
    for case in (many_files, upkeep, watching, hashing):
        if wanted and case.__name__ not in wanted:
            continue
        results = []
        for tenths in (1, 10):
            with fresh(directory / f"{case.__name__}{tenths}") as place:
                results.append(dict(case(*place, tenths)))
        for title in results[0]:
            row(title, *(duration(result[title]) for result in results))
