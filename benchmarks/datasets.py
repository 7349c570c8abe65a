"""`snapreg.tf.snapshot` beside `Dataset.snapshot()`. Reads are page-cached."""

import os
import shutil
import statistics
import time
import timeit
from collections import defaultdict, deque
from contextlib import ExitStack
from functools import partial
from unittest import mock

import numpy as np
import tensorflow as tf

import snapreg
import snapreg.tf
from benchmarks.measuring import duration, row, table
from snapreg.tf import _private as private
from snapreg.tf import _recipes as recipes
from tests.support.processes import Job, ServerProcess

ROUNDS = 3
WORK = 32  # seconds

# 400 elements that sleep, as if each job had a machine of its own.
COLD_JOB = """
    import sys, threading, time, tensorflow as tf, snapreg.tf

    def slow(x):
        computed.append(x)
        with interpreter:  # TensorFlow makes several calls at once, but Python runs only one
            time.sleep(float(work) / 400)
        return x

    interpreter = threading.Lock()
    computed, (way, root, work) = [], sys.argv[1:]
    list(tf.data.Dataset.range(1).map(lambda x: x))
    print("ready"), input()
    started = time.perf_counter()
    dataset = tf.data.Dataset.range(400).map(
        lambda x: tf.numpy_function(slow, [x], tf.int64, stateful=False)
    )
    if way == "Dataset.snapshot()":
        dataset = dataset.snapshot(root)
    else:
        dataset = snapreg.tf.snapshot(dataset, root, stream="stream" in way)
    arrivals = [time.perf_counter() - started for _ in dataset]
    assert len(arrivals) == 400
    print(len(computed), arrivals[0])
"""


def drain(dataset):
    # Both readers produce every skipped element in full; none reaches Python.
    for _ in dataset.skip(1_000_000):
        pass


def shapes(directory):
    random = np.random.default_rng(0)
    slices = tf.data.Dataset.from_tensor_slices

    def tokens(*shape):
        return random.integers(0, 30_000, shape, np.int32)

    def strings(count, least, most):
        return tf.constant([random.bytes(n) for n in random.integers(least, most + 1, count)])

    def ragged(count, longest):
        lengths = random.integers(1, longest + 1, count)
        return tf.RaggedTensor.from_row_lengths(tokens(lengths.sum()), lengths)

    def rows(count, longest):
        padded = tokens(count, longest), random.integers(1, longest + 1, count)
        return slices(padded).map(lambda row, length: row[:length])

    def images_in_a_file(count):
        (directory / "images").write_bytes(random.bytes(count * 128 * 128 * 3))
        records = tf.data.FixedLengthRecordDataset(str(directory / "images"), 128 * 128 * 3)
        return records.map(lambda raw: tf.reshape(tf.io.decode_raw(raw, tf.uint8), [128, 128, 3]))

    def features(count):
        return {
            "id": np.arange(count),
            "label": tokens(count),
            "embedding": random.random((count, 32), np.float32),
            "country": strings(count, 2, 2),
            "title": strings(count, 5, 120),
        }

    return {
        "100,000 of 128 int32 tokens": lambda: slices(tokens(100_000, 128)),
        "100,000 strings of 80 bytes": lambda: slices(strings(100_000, 80, 80)),
        "50,000 variable-length rows": lambda: rows(50_000, 256),
        "2,000 images of 49 kB": lambda: slices(
            random.integers(0, 256, (2_000, 128, 128, 3), np.uint8)
        ),
        "The same images, decoded from a file": lambda: images_in_a_file(2_000),
        "20,000 dicts of 5 mixed features": lambda: slices(features(20_000)),
        "20,000 strings of 1 to 4,000 bytes": lambda: slices(strings(20_000, 1, 4_000)),
        "1,000 encoded images of 20 to 200 kB": lambda: slices(strings(1_000, 20_000, 200_000)),
        "10,000 ragged tensors": lambda: slices(
            tf.RaggedTensor.from_uniform_row_length(ragged(80_000, 30), 8)
        ),
        "10,000 sparse tensors": lambda: slices(ragged(10_000, 40).to_sparse()),
    }


def measure(dataset, directory, registry):
    """All but "read" start at the call, and so include hashing."""
    samples = defaultdict(list)
    ways = {
        "theirs": lambda root: dataset.snapshot(str(root)),
        "ours": lambda root: snapreg.tf.snapshot(dataset, root, registry=registry),
    }
    for _ in range(ROUNDS):
        for way, snapshot in ways.items():
            for work in ("first", "reuse", "read"):
                private._trace.cache_clear()  # as in a new job
                started = time.perf_counter()
                if work != "read":
                    opened = snapshot(directory / way)
                returned = time.perf_counter() - started
                drain(opened)
                samples[way, work].append(drained := time.perf_counter() - started)
                if work == "first":  # theirs writes during the first pass, and ours before it
                    samples[way, "write"].append(returned if way == "ours" else drained)
            shutil.rmtree(directory / way)
            os.sync()
    return {key: statistics.median(seconds) for key, seconds in samples.items()}


def cold_start(directory, address):
    headings = ("First element after", "All have read it after", "Work done")
    table("Four jobs starting cold", "One job's work", "Way", *headings)
    ways = ["Dataset.snapshot()", "snapreg", "snapreg, stream=True"]
    for index, way in enumerate(ways):
        root = directory / f"cold{index}"
        with ExitStack() as stack:
            jobs = [Job(COLD_JOB, way, root, WORK, SNAPREG_ADDRESS=address) for _ in range(4)]
            assert [stack.enter_context(job).hear() for job in jobs] == ["ready"] * 4
            started = time.perf_counter()
            for job in jobs:
                job.say()
            computed, firsts = zip(*(map(float, job.hear().split()) for job in jobs), strict=True)
            seconds = time.perf_counter() - started
        row(f"{WORK} s", way, duration(max(firsts)), duration(seconds), f"{sum(computed) / 400:g}x")


def many_parts(directory, registry, count=1000):
    table(f"A pipeline of {count:,} small files", "Parts", "Write", "Reuse")
    (directory / "lines").mkdir()
    paths = [directory / "lines" / str(n) for n in range(count)]
    for path in paths:
        path.write_text(f"{path.name}\n" * 10)
    lines = tf.data.TextLineDataset(list(map(str, paths)))
    for way, size in (("As snapreg chooses", recipes._BYTES_IN_A_PART), ("One for each file", 1)):
        store = partial(snapreg.tf.snapshot, lines, directory / way, registry=registry)
        with mock.patch.object(recipes, "_BYTES_IN_A_PART", size):
            row(way, *map(duration, timeit.repeat(store, number=1, repeat=2)))


def against_memory(directory, registry):
    table(
        "A pass from Python, in batches of 64", "Elements", "`cache()`", "snapreg", "Of the limit"
    )
    numbers = tf.data.Dataset.range
    datasets = {
        "100,000 of six floats": numbers(100_000).map(lambda n: (tf.cast(n, tf.float32),) * 6),
        "2,000 arrays of 64 kB": numbers(2_000).map(lambda n: tf.fill([8192], n)),
    }
    for name, dataset in datasets.items():
        seconds = []
        for opened in (dataset.cache(), snapreg.tf.snapshot(dataset, directory, registry=registry)):
            passes = timeit.repeat(partial(deque, opened.batch(64), 0), number=1, repeat=1 + ROUNDS)
            seconds.append(statistics.median(passes[1:]))
        row(name, *map(duration, seconds), f"{seconds[0] / seconds[1]:.0%}")


def main(directory, wanted):
    """`wanted` holds parts of the shapes' names, or is empty for all."""
    with (
        ServerProcess(directory / "snapreg.db") as server,
        snapreg.Client(server.address) as client,
    ):
        headings = ("Read", "Write", "First job", "Later job")
        table(f"TensorFlow {tf.__version__} / snapreg", "Elements", *headings)
        for name, make in shapes(directory).items():
            if not wanted or any(part in name for part in wanted):
                medians = measure(make(), directory, client)
                pairs = [
                    (medians["theirs", w], medians["ours", w])
                    for w in ("read", "write", "first", "reuse")
                ]
                row(name, *(f"{duration(a)} / {duration(b)}: **{a / b:.1f}x**" for a, b in pairs))
        if not wanted or "memory" in wanted:
            against_memory(directory / "memory", client)
        if not wanted or "parts" in wanted:
            many_parts(directory, client)
        if not wanted or "cold" in wanted:
            cold_start(directory, server.address)
