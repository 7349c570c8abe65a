"""Building rows in parts: dividing the work, losing a writer, streaming, and what a part costs."""

import logging
import shutil
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

import snapreg
from benchmarks.measuring import duration, row, table, timed
from tests.support.processes import Job, ServerProcess

INPUTS, WORK = 80, 16  # seconds for one job

# The work is sleep, as if each job had a machine of its own.
JOB = f"""
    import logging, sys, time
    way, root = sys.argv[1:]

    def slow(n):
        time.sleep({WORK / INPUTS})
        print("built")
        return n

    if way == "datasets.map":
        import datasets
        datasets.disable_progress_bars()
        source = datasets.load_from_disk(root)
        get = lambda: source.map(lambda each: {{"n": slow(each["n"])}})
    elif way == "Dataset.snapshot()":
        import tensorflow as tf
        list(tf.data.Dataset.range(1).map(lambda x: x))
        source = tf.data.Dataset.range({INPUTS})
        get = lambda: source.map(lambda x: tf.numpy_function(slow, [x], tf.int64)).snapshot(root)
    else:
        import snapreg, snapreg._rows.batching, snapreg._rows.recipes  # start-up is not counted
        logging.getLogger("snapreg.progress").setLevel(logging.WARNING)
        registry = snapreg.Client(lease_ttl=2)
        get = lambda: snapreg.rows(
            lambda n: {{"n": slow(n)}}, range({INPUTS}), root, registry=registry
        )
    print("ready"), input()
    assert sum(1 for _ in get()) == {INPUTS}
    print("done")
"""


def run_jobs(count, way, root, address, kill_after=None):
    """Returns the seconds until all have read it, and how many inputs they built."""
    with ExitStack() as stack:
        jobs = [Job(JOB, way, root, SNAPREG_ADDRESS=address) for _ in range(count)]
        assert [stack.enter_context(job).hear() for job in jobs] == ["ready"] * count
        started, built = time.perf_counter(), 0
        for job in jobs:
            job.say()
        for job in jobs:
            while (line := job.hear()) == "built":
                if (built := built + 1) == kill_after:
                    time.sleep(WORK / INPUTS / 2)  # half-way through the next
                    job.kill()
                    return None, built + 0.5
            assert line == "done"
        return time.perf_counter() - started, built


def cold_start(directory, address):
    import datasets

    datasets.disable_progress_bars()
    datasets.Dataset.from_dict({"n": range(INPUTS)}).save_to_disk(directory / "datasets.map")
    title = f"Four jobs starting cold on {WORK} s of work"
    table(title, "Way", "All have read it after", "Against snapreg", "Work done")
    ways = ("snapreg.rows", "datasets.map", "Dataset.snapshot()")
    results = {way: run_jobs(4, way, directory / way, address) for way in ways}
    for way, (seconds, built) in results.items():
        ratio = seconds / results[ways[0]][0]
        row(f"`{way}`", duration(seconds), f"{ratio:.1f}x", f"{built / INPUTS:g}x")


def interruptions(directory, registry):
    def slow(n):
        time.sleep(WORK / INPUTS)
        return {"n": n}

    table(f"{INPUTS} parts of {duration(WORK / INPUTS)} each", "Case", "Result")
    arguments = 1, "snapreg.rows", directory / "killed", registry.address
    built = run_jobs(*arguments, kill_after=INPUTS * 9 // 10)[1] + run_jobs(*arguments)[1]
    row("Work lost when the writer is killed at 90%", f"{built - INPUTS:g} parts")
    snapreg.rows(slow, [0], directory / "warm-up", registry=registry)
    started = time.perf_counter()
    rows = snapreg.rows(slow, range(INPUTS), directory / "stream", registry=registry, stream=True)
    assert next(iter(rows)) == {"n": 0}
    row("First row of a cold dataset, with `stream=True`", duration(time.perf_counter() - started))
    rows.release()


def read_number(path):
    return {"n": int(path.read_text())}


def many_parts(directory, registry, count=1000):
    (directory / "inputs").mkdir()
    files = [directory / "inputs" / str(n) for n in range(count)]
    for n, file in enumerate(files):
        file.write_text(str(n))

    def rows(inputs=files):
        assert len(snapreg.rows(read_number, inputs, directory / "rows", registry=registry))

    def plain():
        builds = {f"key{n}": lambda to: Path(to, "n").write_text("1") for n in range(count)}
        registry.materialize_many(builds, directory / "plain")

    table(f"{count:,} parts", "Work", "Time")
    row("`materialize_many`, for each key", duration(timed(plain) / count))
    row("`rows` of as many files, for each part", duration(timed(rows) / count))
    row("Reusing the rows", duration(statistics.median(timed(rows) for _ in range(5))))
    files[count // 2].write_text("-1")
    row("The same after one file has changed", duration(timed(rows)))
    shutil.rmtree(directory / "rows")


def main(directory, wanted):
    """`wanted` holds "cold", "interruptions" or "parts", or is empty for all."""
    logging.getLogger("snapreg.progress").setLevel(logging.WARNING)
    with (
        ServerProcess(directory / "snapreg.db") as server,
        snapreg.Client(server.address) as registry,
    ):
        if not wanted or "cold" in wanted:
            cold_start(directory, server.address)
        if not wanted or "interruptions" in wanted:
            interruptions(directory, registry)
        if not wanted or "parts" in wanted:
            many_parts(directory, registry)
